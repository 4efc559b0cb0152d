"""The configure step refuses a back end whose toolkit is missing or too old, and says why."""

import re
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata

import pytest

from tests.makers import ROOT, llama_cpp


def configure(tmp_path, monkeypatch, *flags):
    """CMake's output on a machine with no toolkit but those under `tmp_path`."""
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    hidden = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    hidden += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("CUDAToolkit", "Vulkan")]
    hidden += [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPython_INCLUDE_DIR={sysconfig.get_path('include')}",
    ]
    # A tree that does not exist stops the run just after the toolkit checks.
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DPYLLMTP_LLAMA_DIR=/absent"]
    run = subprocess.run([*command, *hidden, *flags], capture_output=True, text=True)
    assert run.returncode
    return " ".join(run.stderr.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-DGGML_CUDA=ON"], "there is no CUDA toolkit. Install it"),
        (["-DGGML_HIP=ON"], "there is no ROCm. Install ROCm 6.3"),
        (["-DGGML_VULKAN=ON"], "Install the Vulkan SDK"),
        (["-DGGML_HIPBLAS=ON"], "no such flag. Use GGML_CUDA, GGML_HIP"),
        (["-DGGML_CUDA=ON", "-DGGML_HIP=ON"], "PYLLMTP_PORTABLE=ON"),
        ([], "/absent is not a llama.cpp tree"),
    ],
)
def test_a_missing_toolkit(tmp_path, monkeypatch, flags, message):
    assert message in configure(tmp_path, monkeypatch, *flags)


@pytest.mark.parametrize(
    ("version", "libraries", "message"),
    [
        ((5, 2), ["hipblas", "rocblas"], "ROCm 5.2 is too old"),
        ((6, 4), ["hipblas"], "Install its rocblas-dev"),
        ((7, 10), ["hipblas", "rocblas"], "/absent is not a llama.cpp tree"),
    ],
)
def test_rocm_versions(tmp_path, monkeypatch, version, libraries, message):
    defines = "#define HIP_VERSION_MAJOR {}\n#define HIP_VERSION_MINOR {}\n".format(*version)
    for name in "hip/hip_version", *(f"{library}/{library}" for library in libraries):
        header = tmp_path / f"include/{name}.h"
        header.parent.mkdir(parents=True)
        header.write_text(defines)
    assert message in configure(tmp_path, monkeypatch, "-DGGML_HIP=ON")


def test_an_install_never_finds_an_earlier_build():
    """With no build-dir, scikit-build-core configures each install in a new temporary folder."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    assert "build-dir" not in settings


def apply_barrier_patch(tmp_path, source_text):
    source, output = tmp_path / "source.c", tmp_path / "output.c"
    source.write_text(source_text, "utf-8")
    command = [ROOT / "vendor/apply_patch.py", ROOT / "vendor/patches/barrier-yield.patch"]
    run = subprocess.run([sys.executable, *command, source, output], capture_output=True, text=True)
    return run, output


def test_a_patch_follows_moved_lines_and_names_changed_ones(tmp_path):
    original = (llama_cpp() / "ggml/src/ggml-cpu/ggml-cpu.c").read_text("utf-8")
    run, output = apply_barrier_patch(tmp_path, "// a new line\n" * 40 + original)
    assert not run.returncode and "spins > 200" in output.read_text("utf-8")

    run, _ = apply_barrier_patch(tmp_path, original.replace("n_passed", "n_done"))
    assert run.returncode
    assert "barrier-yield.patch does not apply" in run.stderr and "== n_passed" in run.stderr


def listed_under(heading):
    """The files in the first column of one of the checklist's tables."""
    page = (ROOT / "docs/internals/development.md").read_text("utf-8")
    table = page.split(f"| {heading} |")[1].split("\n\n")[0]
    return {name for row in table.splitlines()[2:] for name in row.split("|")[1].split("`")[1::2]}


def test_the_checklist_names_every_patched_file():
    patches = [path.read_text() for path in ROOT.glob("vendor/patches/*.patch")]
    patched = {name for patch in patches for name in re.findall(r"^--- a/(\S+)", patch, re.M)}
    assert listed_under("Patched file") == patched


def test_the_checklist_names_every_private_header():
    ours = [path for path in ROOT.glob("pyllmtp/native/*/*") if path.is_file()]
    folders = ["src", "ggml/src", "common", "ggml/src/ggml-cuda"]  # as on the include path
    private = set()
    for path in ours:
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.M):
            found = [f"{f}/{name}" for f in folders if (llama_cpp() / f / name).exists()]
            private.update(found[: not (path.parent / name).exists()])
    assert listed_under("Private header") == private


def test_the_benchmarks_can_be_collected():
    """CI does not run them, so a change elsewhere could break their imports unseen."""
    command = [sys.executable, "-m", "pytest", "-o", "python_files=*_bench.py", "--collect-only"]
    run = subprocess.run([*command, "tests/benchmarks"], cwd=ROOT, capture_output=True, text=True)
    assert not run.returncode, run.stdout


def test_the_notices_are_installed():
    names = {
        "/".join(file.parts[2:]) for file in metadata.files("pyllmtp") if "licenses" in file.parts
    }
    wanted = "LICENSE NOTICE licenses/Apache-2.0.txt llama.cpp/LICENSE".split()
    assert {*wanted, "llama.cpp/vendor/hash/xxhash/LICENSE"} <= names
