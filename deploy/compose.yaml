# Start one service: MODEL=owner/repo:Q4_K_M docker compose -f deploy/compose.yaml up cuda
name: pyllmtp

x-build: &build
  context: ..
  dockerfile: Containerfile

x-server: &server
  command: ["${MODEL:?Set MODEL to a repository, or to a file in the volume}"]
  environment: [LLAMA_API_KEY, HF_TOKEN]
  ports: ["127.0.0.1:8080:8080"] # set LLAMA_API_KEY before you open it to other machines
  volumes: ["models:/models"]
  restart: unless-stopped # the server exits when its GPU fails
  stop_grace_period: 15s

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: { <<: *build, target: cpu }

  cuda:
    <<: *server
    profiles: [cuda]
    build: { <<: *build, target: cuda }
    gpus: all

  rocm:
    <<: *server
    profiles: [rocm]
    build: { <<: *build, target: rocm }
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:-video}"]

  vulkan:
    <<: *server
    profiles: [vulkan]
    build: { <<: *build, target: vulkan }
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:-video}"]

volumes:
  models:
