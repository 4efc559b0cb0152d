"""Why a GPU back end that was built has no device, and what the user can do about it."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pyllmtp.llama.library import BACKEND_MODULES
from pyllmtp.llama.native import STARTUP_ERRORS, lib, text_of

_NAMES = {"cuda": "CUDA", "hip": "ROCm", "vulkan": "Vulkan"}  # by module
_HIDING_VARIABLES = {
    "CUDA": ["CUDA_VISIBLE_DEVICES"],
    "ROCm": ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
    "Vulkan": ["GGML_VK_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"],
}
_DRIVER_REMEDIES = {
    "CUDA": "Install NVIDIA's driver, check it with nvidia-smi, and give a container --gpus all",
    "ROCm": "Load the amdgpu driver, and give a container --device /dev/kfd --device /dev/dri",
    "Vulkan": "Install the card's driver, and give a container --device /dev/dri",
}
_LIBRARY_REMEDIES = {
    "libcuda": f"It comes with the driver. {_DRIVER_REMEDIES['CUDA']}",
    "libvulkan": "Install the Vulkan loader: libvulkan1 or vulkan-loader",
}
_NO_DEVICE_REMEDIES = {
    "CUDA": "Check with nvidia-smi that the driver works, and is as new as the CUDA toolkit",
    "ROCm": "Check with rocminfo that this version of ROCm supports the card",
    "Vulkan": "Install the card's Vulkan driver, such as mesa-vulkan-drivers, and try vulkaninfo",
}
_BUILD_FLAGS = "CMAKE_ARGS=-DGGML_CUDA=ON (or GGML_HIP, or GGML_VULKAN)"


def gpu_problems() -> dict[str, str]:
    """By name, each GPU back end of this build that has no device, with the cause and remedy."""
    devices = map(lib.ggml_backend_dev_get, range(lib.ggml_backend_dev_count()))
    working = {
        text_of(lib.ggml_backend_reg_name(lib.ggml_backend_dev_backend_reg(d))) for d in devices
    }
    return {
        name: diagnose(name, BACKEND_MODULES[module], STARTUP_ERRORS)
        for module, name in _NAMES.items()
        if module in BACKEND_MODULES and name not in working
    }


def why_no_gpu() -> str:
    problems = " ".join(gpu_problems().values())
    return problems or f"This build has no GPU back end. Reinstall with {_BUILD_FLAGS}."


def diagnose(backend: str, load_error: str, log: list[str], dev: Path = Path("/dev")) -> str:
    if missing := re.match(r"((lib[^.\s]+)\S*): cannot open shared object", load_error):
        elsewhere = "Install it, or add its folder to LD_LIBRARY_PATH if the toolkit has moved"
        remedy = _LIBRARY_REMEDIES.get(missing[2], elsewhere)
        return f"{backend} needs {missing[1]}, which was not found. {remedy}."
    if load_error:
        return f"{backend} cannot be loaded: {load_error}. Check its driver and its toolkit."
    said = "".join(f" ({line.rpartition(': ')[2]})" for line in log if backend in line)
    cause = next(_causes(backend, dev), _NO_DEVICE_REMEDIES[backend])
    return f"{backend} found no device{said}. {cause}."


def _causes(backend: str, dev: Path) -> Iterator[str]:
    """The most basic one first."""
    if sys.platform == "linux" and not (dev / "dxg").exists():  # WSL has only that file
        yield from _device_file_problems(backend, dev)
    for variable in _HIDING_VARIABLES[backend]:
        if variable in os.environ:
            yield f"{variable} is set to {os.environ[variable]!r}, which may hide it. Unset it"


def _device_file_problems(backend: str, dev: Path) -> Iterator[str]:
    needed = {"CUDA": ["nvidiactl"], "ROCm": ["kfd", "dri/renderD*"], "Vulkan": ["dri/renderD*"]}
    uses_nvidias_files = backend == "Vulkan" and (dev / "nvidiactl").exists()
    for pattern in needed["CUDA" if uses_nvidias_files else backend]:
        if not (files := sorted(dev.glob(pattern))):
            yield f"There is no {dev / pattern}. {_DRIVER_REMEDIES[backend]}"
        elif not any(os.access(file, os.R_OK | os.W_OK) for file in files):
            yield (
                f"This user may not open {files[0]}. Join the group that owns it, which is usually "
                "render (`sudo usermod -aG render $USER`, then log in again), or give a container "
                f"--group-add {files[0].stat().st_gid}"
            )
