"""Each image that `make images` has built answers on the demo model, on a machine with no GPU."""

import json
import os
import signal
import subprocess

import pytest

from pyllmtp.bench.peer import free_port
from pyllmtp.models.demo import demo_model
from tests.deploy.test_files import TARGETS
from tests.server.running import client_for, wait_until

MODEL = "/demo.gguf"
# The last library that each module needs must be found, and only the driver or the card be missing.
MISSING = {
    "cuda": "CUDA needs libcuda.so.1",
    "rocm": "There is no /dev/kfd",
    "vulkan": "There is no /dev/dri/renderD",
}


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


class Container:
    def __init__(self, target):
        self.target, image = target, f"localhost/pyllmtp:{target}"
        self.config = json.loads(buildah("inspect", "--type", "image", image))["Docker"]["config"]
        self.name = buildah("from", image)

    def command(self, *arguments, **variables):
        flags = [f"--env={name}={value}" for name, value in variables.items()]
        flags += ["--isolation=chroot", f"--volume={demo_model()}:{MODEL}:ro"]
        return ["buildah", "run", *flags, self.name, "--", *arguments]

    def run(self, *arguments, **variables):
        return subprocess.run(self.command(*arguments, **variables), capture_output=True, text=True)


@pytest.fixture(scope="module", params=sorted(TARGETS))
def container(request):
    yield (container := Container(request.param))
    buildah("rm", container.name)


def test_its_user_is_not_root_and_can_write_to_the_volume(container):
    assert container.run("id", "-u").stdout == "1000\n"
    assert container.config["Volumes"].keys() == {"/models"}
    assert not container.run("touch", "/models/a").returncode


def test_demo(container):
    run = container.run("pyllmtp", "demo", "--model", MODEL)
    assert not run.returncode and "and the same text" in run.stdout, run.stderr
    assert ("No GPU can be used" in run.stderr) == (container.target in MISSING), run.stderr
    assert MISSING.get(container.target, "") in run.stderr


def test_check(container):
    """The Vulkan image holds Mesa's software device, which ggml uses only when it is named.

    tests/devices/subgroup_barriers.c says why its cooperative matrices are turned off.
    """
    software_device = {"GGML_VK_VISIBLE_DEVICES": 0, "GGML_VK_DISABLE_COOPMAT": 1}
    run = container.run("pyllmtp", "check", MODEL, **software_device)
    print(run.stdout)
    assert not run.returncode and "| Rollback at depth 3 | ok" in run.stdout, run.stderr
    assert ("| Against the CPU | ok" in run.stdout) == (container.target == "vulkan")


def test_it_serves_and_its_health_check_tells(container):
    port = free_port()
    variables = {"LLAMA_ARG_PORT": port, "LLAMA_ARG_HOST": "127.0.0.1"}

    def is_healthy():
        return not container.run(
            *container.config["Healthcheck"]["Test"][1:], **variables
        ).returncode

    assert not is_healthy()
    command = container.command(*container.config["Entrypoint"], MODEL, **variables)
    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            wait_until(is_healthy)
            with client_for(f"http://127.0.0.1:{port}") as http:
                question = {"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
                assert "Paris" in http.post("/completion", json=question).json()["content"]
                warnings = " ".join(http.get("/props").json()["warnings"])
        finally:
            os.killpg(server.pid, signal.SIGTERM)
    assert MISSING[container.target] in warnings if container.target in MISSING else not warnings
