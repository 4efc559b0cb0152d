# Images that run `pyllmtp serve`. The targets are cpu, cuda, rocm and vulkan: see docs/guides/deploy.md.

# Debian 13's ROCm is too old for llama.cpp, so the base is its successor.
ARG BASE=debian:forky-slim
ARG MICROMAMBA=mambaorg/micromamba:2

FROM $MICROMAMBA AS micromamba

FROM $BASE AS python
COPY deploy/apt-install /usr/local/sbin/
RUN apt-install ca-certificates python3


# Each back end is built as a portable install in /opt/pyllmtp, so an image runs on any x86-64 CPU.
FROM python AS compiler
RUN apt-install ccache cmake g++ ninja-build python3-dev python3-venv && python3 -m venv /opt/pyllmtp
# The build folder has a fixed name so that ccache, in the cache mount, finds earlier results.
ENV PATH=/opt/pyllmtp/bin:$PATH \
    SKBUILD_BUILD_DIR=/tmp/build \
    SKBUILD_CMAKE_DEFINE=PYLLMTP_PORTABLE=ON \
    CCACHE_MAXSIZE=10G
WORKDIR /src

FROM compiler AS cpu-build
COPY . .
RUN --mount=type=cache,target=/root/.cache pip install --verbose ".[server]"

FROM compiler AS vulkan-build
RUN apt-install glslc libvulkan-dev spirv-headers
COPY . .
RUN --mount=type=cache,target=/root/.cache \
    CMAKE_ARGS="-DGGML_VULKAN=ON" pip install --verbose ".[server]"

FROM compiler AS rocm-build
RUN apt-install hipcc libhipblas-dev librocblas-dev
COPY . .
ARG GPU_TARGETS="gfx1030;gfx1100;gfx1101;gfx1102;gfx1151;gfx1200;gfx1201"
RUN --mount=type=cache,target=/root/.cache \
    CMAKE_ARGS="-DGGML_HIP=ON -DGPU_TARGETS=$GPU_TARGETS" pip install --verbose ".[server]"

FROM python AS cuda-libraries
COPY --from=micromamba /bin/micromamba /usr/local/bin/
RUN --mount=type=cache,target=/root/.cache \
    micromamba create --quiet --yes --root-prefix /root/.cache/mamba --prefix /opt/cuda \
    --channel conda-forge cuda-version=13.2 cuda-cudart libcublas

FROM compiler AS cuda-build
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY --from=cuda-libraries /opt/cuda /opt/cuda
# nvcc refuses a host compiler that is newer than itself.
RUN --mount=type=cache,target=/root/.cache apt-install g++-15 && \
    micromamba install --quiet --yes --root-prefix /root/.cache/mamba --prefix /opt/cuda \
    --channel conda-forge --freeze-installed cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev \
    cuda-cudart-static libcublas-dev cuda-driver-dev cuda-nvml-dev cuda-cccl
COPY . .
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90;120-real"
RUN --mount=type=cache,target=/root/.cache CUDAHOSTCXX=g++-15 \
    CMAKE_ARGS="-DGGML_CUDA=ON -DCUDAToolkit_ROOT=/opt/cuda -DCMAKE_CUDA_ARCHITECTURES=$CUDA_ARCHITECTURES" \
    pip install --verbose ".[server]"


FROM python AS server
RUN apt-install ffmpeg && useradd --uid 1000 --home-dir /models --create-home --skel /dev/null pyllmtp
# Downloads, tuning profiles and learnt costs all go to the volume, under .cache.
ENV PATH=/opt/pyllmtp/bin:$PATH \
    HOME=/models \
    LLAMA_ARG_HOST=0.0.0.0 \
    LLAMA_ARG_PORT=8080
VOLUME /models
WORKDIR /models
EXPOSE 8080
# The start period covers the download of a large model.
HEALTHCHECK --start-period=1h CMD ["python3", "-c", "import os, urllib.request as web; web.build_opener(web.ProxyHandler({})).open(f'http://127.0.0.1:{os.environ[\"LLAMA_ARG_PORT\"]}/health')"]
ENTRYPOINT ["pyllmtp", "serve"]

FROM server AS cuda
COPY --from=cuda-libraries /opt/cuda /opt/cuda
COPY --from=cuda-build /opt/pyllmtp /opt/pyllmtp
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER pyllmtp

FROM server AS rocm
RUN apt-install libhipblas2
COPY --from=rocm-build /opt/pyllmtp /opt/pyllmtp
USER pyllmtp

FROM server AS vulkan
RUN apt-install libvulkan1 mesa-vulkan-drivers
COPY --from=vulkan-build /opt/pyllmtp /opt/pyllmtp
USER pyllmtp

# The last stage is the default target.
FROM server AS cpu
COPY --from=cpu-build /opt/pyllmtp /opt/pyllmtp
USER pyllmtp
