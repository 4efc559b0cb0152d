"""A build whose GPU back end cannot work runs on the CPU, and says what is missing."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pyllmtp import PlacementWarning
from pyllmtp.llama import library, missing_gpu
from pyllmtp.llama.missing_gpu import diagnose
from tests.conftest import load
from tests.devices.conftest import GPUS
from tests.server.running import client_for, serving

NOT_FOUND = "{}: cannot open shared object file: No such file or directory"
AMD = ["kfd", "dri/renderD128"]


@pytest.fixture(autouse=True)
def _no_device_is_hidden(monkeypatch):
    for variables in missing_gpu._HIDING_VARIABLES.values():
        for variable in variables:
            monkeypatch.delenv(variable, raising=False)


def dev_with(folder, names):
    (folder / "dri").mkdir()
    for name in names:
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("backend", "load_error", "files", "said"),
    [
        ("CUDA", NOT_FOUND.format("libcuda.so.1"), [], "libcuda.so.1.*NVIDIA's driver"),
        ("CUDA", NOT_FOUND.format("libcublas.so.13"), [], "libcublas.so.13.*LD_LIBRARY_PATH"),
        ("Vulkan", NOT_FOUND.format("libvulkan.so.1"), [], "libvulkan1"),
        ("ROCm", "undefined symbol: hipInit", AMD, "undefined symbol: hipInit"),
        ("CUDA", "", [], "no .*nvidiactl.*--gpus all"),
        ("CUDA", "", ["dxg"], "as new as the CUDA toolkit"),
        ("ROCm", "", AMD[1:], "no .*kfd.*amdgpu"),
        ("ROCm", "", AMD[:1], "no .*renderD"),
        ("ROCm", "", AMD, "rocminfo"),
        ("Vulkan", "", ["nvidiactl"], "vulkaninfo"),
    ],
)
def test_the_cause_is_named(tmp_path, backend, load_error, files, said):
    assert re.search(said, diagnose(backend, load_error, [], dev_with(tmp_path, files)))


def test_a_user_outside_the_render_group(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    assert "usermod -aG render" in diagnose("ROCm", "", [], dev_with(tmp_path, AMD))


def test_a_hidden_card_and_the_drivers_own_words(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    log = ["failed to initialize ROCm: no ROCm-capable device is detected"]
    said = diagnose("ROCm", "", log, dev_with(tmp_path, AMD))
    assert "(no ROCm-capable device is detected)" in said and "HIP_VISIBLE_DEVICES is set" in said


@pytest.mark.skipif(bool(GPUS), reason="there is a GPU")
def test_a_load_warns_unless_the_cpu_was_asked_for(monkeypatch):
    monkeypatch.setitem(library.BACKEND_MODULES, "cuda", NOT_FOUND.format("libcuda.so.1"))
    with pytest.warns(PlacementWarning, match="runs on the CPU. CUDA needs libcuda.so.1"):
        engine = load(devices=None)
    with engine, serving(engine) as url, client_for(url) as http:
        assert "libcuda.so.1" in http.get("/props").json()["warnings"][0]
        assert http.post("/completion", json={"prompt": "Hi", "n_predict": 2}).is_success
    for options in {"devices": "none"}, {"devices": None, "n_gpu_layers": 0}:
        with load(**options) as engine:
            assert not engine.placement_warnings


def command_with_compiled_part_in(folder, *arguments):
    path = folder / Path(library.module.__file__).name
    start = f"""
import importlib.util, sys, types
def find_spec(name, *_):
    if name == {library._NAME!r}:
        return importlib.util.spec_from_file_location(name, {str(path)!r})
sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
from pyllmtp.cli import main
sys.exit(main({arguments!r}))
"""
    return subprocess.run([sys.executable, "-c", start], capture_output=True, text=True)


def test_commands_answer_when_the_compiled_part_cannot_load(tmp_path):
    (tmp_path / Path(library.module.__file__).name).write_bytes(b"no library")
    doctor = command_with_compiled_part_in(tmp_path, "doctor", "--json")
    assert doctor.returncode == 1 and "too short" in json.loads(doctor.stdout)["problem"]
    demo = command_with_compiled_part_in(tmp_path, "demo")
    assert demo.returncode == 1 and demo.stderr.count("\n") == 1 and "pip install" in demo.stderr


@pytest.mark.skipif(not library.BACKEND_FOLDER, reason="this build has no modules")
def test_doctor_gives_the_loaders_reason_for_a_back_end(tmp_path):
    shutil.copy(library.module.__file__, tmp_path)
    folder = shutil.copytree(library.BACKEND_FOLDER, tmp_path / library.BACKEND_FOLDER.name)
    (folder / "libggml-hip.so").write_bytes(b"no library")
    doctor = command_with_compiled_part_in(tmp_path, "doctor")
    assert doctor.returncode == 0 and re.search("ROCm cannot be loaded.*too short", doctor.stdout)
