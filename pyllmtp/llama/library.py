"""Importing the compiled module, and the back ends that were built as modules beside it."""

import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

_NAME = "_pyllmtp_native"
# Where Windows has the libraries of each GPU toolkit. Python does not look along PATH for them.
_TOOLKIT_FOLDERS = [
    ("CUDA_PATH", "bin"),
    ("CUDA_PATH", "bin/x64"),
    ("HIP_PATH", "bin"),
    ("ROCM_PATH", "bin"),
    ("VULKAN_SDK", "Bin"),
]


def _dlopen_mode(folder: Path | None) -> int:
    """Also tells Windows where to look for libraries."""
    if sys.platform == "win32":
        toolkits = [Path(os.environ[v], part) for v, part in _TOOLKIT_FOLDERS if v in os.environ]
        for path in filter(None, [folder, *toolkits]):
            if path.is_dir():
                os.add_dll_directory(str(path.resolve()))
        return 0
    # If another ggml was loaded for the whole process to see, bind to our own in spite of it. That
    # also bypasses an allocator in LD_PRELOAD, so it is not done without need.
    has_rival = folder and hasattr(ctypes.CDLL(None), "ggml_init")
    return os.RTLD_NOW | (getattr(os, "RTLD_DEEPBIND", 0) if has_rival else 0)


def _import(mode: int) -> ModuleType:
    if sys.platform == "win32":
        return importlib.import_module(_NAME)
    usual = sys.getdlopenflags()
    sys.setdlopenflags(mode)
    try:
        return importlib.import_module(_NAME)
    finally:
        sys.setdlopenflags(usual)


def _load_backends(folder: Path, mode: int) -> dict[str, str]:
    """ggml would load them too, but not in our mode, and it keeps no reason for a failure."""
    errors = {}
    for path in sorted([*folder.glob("libggml-*"), *folder.glob("ggml-*")]):
        name = path.stem.partition("ggml-")[2]
        try:
            ctypes.CDLL(str(path), mode)
            errors[name] = ""
        except OSError as error:
            errors[name] = str(error)
    return errors


_spec = importlib.util.find_spec(_NAME)
if not _spec or not _spec.origin:
    raise ImportError(
        "pyllmtp's compiled part is not installed in this Python. "
        "Run `pip install .` in the pyllmtp checkout, or `make install` and use .venv/bin/python."
    )
_folder = Path(_spec.origin).with_name("_pyllmtp_backends")
BACKEND_FOLDER = _folder if any(_folder.glob("*ggml*")) else None
_mode = _dlopen_mode(BACKEND_FOLDER)
try:
    module = _import(_mode)
except ImportError as _error:
    raise ImportError(
        f"pyllmtp's compiled part, {_spec.origin}, cannot be loaded: {_error}. "
        "Install the library that it lacks, or run `pip install .` again on this machine."
    ) from None
# Each back-end module by ggml's name for it, such as "cuda", with the loader's error or "".
BACKEND_MODULES = _load_backends(_folder, _mode)
