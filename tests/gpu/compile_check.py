"""The attention kernel compiles for each card with no spills. It needs nvcc or hipcc."""

import re
import subprocess

import pytest

from tests.makers import ROOT, llama_cpp
from tests.programs import program

SOURCE = """#include "attention_launch.h"
void run(const pyllmtp::Gpu &gpu, const ggml_tensor *node, float *scratch) {
    pyllmtp::attention::run(gpu, *pyllmtp::attention::plan(gpu, node), node, scratch);
}
"""
N_KERNELS = 7  # three head sizes with two numbers of rows, and the one that adds up the splits


def report_of(folder, compiler, *flags):
    (folder / "attention.cu").write_text(SOURCE)
    includes = [f"-I{ROOT / 'pyllmtp/native/gpu'}", f"-I{llama_cpp() / 'ggml/include'}"]
    command = [program(compiler), "-std=c++17", "-O3", *includes, *flags, "attention.cu"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(run.stderr)
    assert not run.returncode
    return run.stderr


@pytest.mark.parametrize("card", ["sm_75", "sm_86", "sm_89", "sm_90", "sm_120"])
def test_cuda(tmp_path, card):
    report = report_of(tmp_path, "nvcc", "-cubin", f"-arch={card}", "-use_fast_math", "-Xptxas=-v")
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0"] * N_KERNELS


@pytest.mark.parametrize("card", ["gfx906", "gfx1030", "gfx1100", "gfx1151", "gfx1201"])
def test_hip(tmp_path, card):
    flags = "--offload-device-only", "-Rpass-analysis=kernel-resource-usage"
    report = report_of(tmp_path, "hipcc", "-c", f"--offload-arch={card}", *flags)
    assert re.findall(r"ScratchSize \[bytes/lane\]: (\d+)", report) == ["0"] * N_KERNELS
