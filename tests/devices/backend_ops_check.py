"""llama.cpp's test-backend-ops on our attention. It takes minutes on a software device."""

import re
import subprocess

import pytest

from pyllmtp.llama.library import BACKEND_FOLDER
from pyllmtp.llama.native import VARIANTS
from tests.devices.conftest import GPUS
from tests.makers import ROOT, llama_cpp
from tests.programs import program

# Marks each attention node, and says at the end for how many of them the device ran our kernel.
MARKS = """
#include "variant.h"
#include <cstdio>
#include <cstdlib>
#include <string>
inline struct Count { int ours = 0; ~Count() { std::printf("ours ran %d times\\n", ours); } } count;
inline void mark(ggml_tensor *node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) return;
    pyllmtp::set_variant(node, pyllmtp::Variant(std::atoi(std::getenv("VARIANT"))));
    ggml_backend_dev_t device = ggml_backend_dev_by_name(std::getenv("DEVICE"));
    count.ours += pyllmtp::RunsVariant(ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), pyllmtp::RUNS_VARIANT))(device, node);
}
#define ggml_prec_set_acc(node, precision) (mark(node), ggml_prec_set_acc(node, precision))
"""
# The others would only test ggml's kernels.
SHAPES = (
    r"^hsk=(128|256|512),hsv=\1,.*kv=(128|256|512|1024|2048|4096),nb=([1-9]|1[0-6]),mask=1,"
    r".*max_bias=0\.0.*type_K=(f16|q8_0|q4_0),type_V=(f16|q8_0|q4_0),.*mask_heads=1$"
)


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    folder, tree = tmp_path_factory.mktemp("backend-ops"), llama_cpp()
    (folder / "marks.h").write_text(MARKS)
    includes = [f"-I{tree / 'ggml/include'}", f"-I{ROOT / 'pyllmtp/native/gpu'}"]
    libraries = [f"-L{BACKEND_FOLDER}", "-lpyllmtp-ggml", "-lpyllmtp-ggml-base"]
    command = [program("g++"), "-std=c++17", *includes, "-include", "marks.h"]
    command += [tree / "tests/test-backend-ops.cpp", *libraries, f"-Wl,-rpath,{BACKEND_FOLDER}"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "a.out"


@pytest.mark.parametrize("variant", ["one read", "one read, scalar"])
@pytest.mark.parametrize("gpu", GPUS)
def test_attention(binary, monkeypatch, gpu, variant):
    if variant == "one read, scalar" and "Vulkan" not in gpu:
        pytest.skip("only Vulkan has this variant")
    monkeypatch.setenv("VARIANT", str(VARIANTS.index(variant)))
    monkeypatch.setenv("DEVICE", gpu)
    command = [binary, "test", "-b", gpu, "-o", "FLASH_ATTN_EXT", "-p", SHAPES]
    # ggml looks for its back ends in the working folder.
    run = subprocess.run(command, cwd=BACKEND_FOLDER, stdout=subprocess.PIPE, text=True)
    print(run.stdout)
    passed = re.search(r"(\d+)/\1 tests passed", run.stdout)
    assert not run.returncode and passed
    assert int(re.search(r"ours ran (\d+)", run.stdout)[1]) >= int(passed[1]) > 0
