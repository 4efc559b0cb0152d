"""Our attention on each GPU of this machine."""

import ctypes
import subprocess
import sys

import pytest

from pyllmtp.llama.devices import choose_devices
from pyllmtp.llama.graphs import Backend, Tensors
from tests.devices.conftest import GPUS
from tests.gpu.cases import TYPES, assert_close, random_case
from tests.makers import ROOT

pytestmark = pytest.mark.parametrize("gpu", GPUS)
each_variant = pytest.mark.parametrize("variant", ["one read", "one read, scalar"])


def attend(backend, case, variant):
    node = case.node(tensors := Tensors(backend))
    if not tensors.set_variant(node, variant):
        return None
    tensors.allocate()
    tensors.graph([node])()
    return tensors.read(node)


@each_variant
def test_against_float64_and_against_a_token_alone(gpu, variant):
    backend = Backend(*choose_devices([gpu], None))
    name = backend.device.backend  # ggml's Vulkan has no f8 cache, and only CUDA has lists of cells
    cases = [random_case(i, TYPES[: 3 + (name != "Vulkan")], name == "CUDA") for i in range(12)]
    if variant == "one read, scalar" and name != "Vulkan":
        pytest.skip("only Vulkan has this variant")
    for i, case in enumerate(cases):
        got, token = attend(backend, case, variant), i % case.q.shape[1]
        assert got is not None, f"{gpu} cannot run it. It may lack matrix instructions."
        assert_close(got, case.expected())
        assert got[0, token].tobytes() == attend(backend, case.alone(token), variant).tobytes()


@each_variant
def test_a_verify_moves_little_more_than_the_cache(gpu, variant):
    if not hasattr(ctypes.CDLL(None), "rewrite_shader"):
        pytest.skip("this counts on Vulkan's software device, under `make test-vulkan`")
    command = [sys.executable, "-m", "tests.devices.count_bytes", gpu, variant]
    ratio = float(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    print(f"{ratio} times the cache's bytes")
    assert 1 < ratio <= 1.15
