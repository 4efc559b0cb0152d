"""Importing the compiled module, and in a portable build the libraries beside it."""

import ctypes
import importlib
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

_NAME = "_pyllmtp_native"


def _import_privately(folder: Path) -> ModuleType:
    """Bind to our own ggml, even where another was loaded for the whole process to see."""
    usual, private = sys.getdlopenflags(), os.RTLD_NOW | getattr(os, "RTLD_DEEPBIND", 0)
    sys.setdlopenflags(private)
    try:
        module = importlib.import_module(_NAME)
    finally:
        sys.setdlopenflags(usual)
    for backend in folder.glob("libggml-*"):
        with suppress(OSError):  # a GPU back end whose driver is not installed
            ctypes.CDLL(str(backend), private)
    return module


_spec = importlib.util.find_spec(_NAME)
if not _spec or not _spec.origin:
    raise ImportError(
        "pyllmtp's compiled part is not installed in this Python. "
        "Run `pip install .` in the pyllmtp checkout, or `make install` and use .venv/bin/python."
    )
_folder = Path(_spec.origin).with_name("_pyllmtp_backends")
BACKEND_FOLDER = _folder if any(_folder.glob("lib*")) else None
module = _import_privately(_folder) if BACKEND_FOLDER else importlib.import_module(_NAME)
