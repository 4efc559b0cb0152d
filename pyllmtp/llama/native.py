"""The native module: its start-up, its log, its errors and the lifetime of its objects."""

import json
import logging
import os
import weakref
from collections.abc import Callable
from itertools import count, takewhile
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import InvalidOptionError, ModelLoadError, PyllmtpError
from pyllmtp.llama.library import BACKEND_FOLDER, BACKEND_MODULES, module

ffi: Any = module.ffi
lib: Any = module.lib
Floats = NDArray[np.float32]
Result = TypeVar("Result")

_logger = logging.getLogger("pyllmtp.llama")
_logger.addHandler(logging.NullHandler())
_LEVELS = {"2": logging.INFO, "3": logging.WARNING, "4": logging.ERROR}


def text_of(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace"))


LLAMA_COMMIT = text_of(lib.mtp_llama_commit())
TYPES = {text_of(lib.ggml_type_name(i)): i for i in range(lib.GGML_TYPE_COUNT)}  # by ggml's names


def _log_lines(clear: bool) -> list[tuple[int, str]]:
    lines = filter(None, text_of(lib.mtp_read_log(clear)).split("\n"))
    return [(_LEVELS.get(line[0], logging.DEBUG), line[1:]) for line in lines]


def _errors(lines: list[tuple[int, str]]) -> list[str]:
    return [text.split(": ", 1)[-1] for level, text in lines if level == logging.ERROR]


def flush_log(quietly: bool = False) -> list[str]:
    """Pass llama.cpp's log on to `logging`, and return the errors in it."""
    lines = _log_lines(clear=True)
    for level, text in lines:
        if not quietly or level == logging.ERROR:
            _logger.log(level, "%s", text)
    return _errors(lines)


def failure(kind: type[PyllmtpError], what: str, remedy: str = "") -> PyllmtpError:
    """The error for the call that just failed. llama.cpp often gives its reason only in the log."""
    thrown = text_of(lib.mtp_error())
    reasons = filter(None, [*flush_log()[:2], thrown])
    return kind(f"{what}: {'; '.join(reasons) or 'llama.cpp gave no reason'}. {remedy}".strip())


def check(result: Result, kind: type[PyllmtpError], what: str, remedy: str = "") -> Result:
    if not result:
        raise failure(kind, what, remedy)
    return result


def view(pointer: Any, rows: int, width: int) -> Floats:
    """Native memory as an array, valid until the call that fills it again."""
    return np.ndarray((rows, width), np.float32, ffi.buffer(pointer, 4 * rows * width))


def report(pointer: Any) -> list[list[str]]:
    text = text_of(check(pointer, ModelLoadError, "Could not examine the model"))
    return [line.split("\t") for line in text.splitlines()]


def encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidOptionError(f"The text is not valid Unicode: {error}.") from None


def to_json(value: object) -> bytes:
    return encoded(json.dumps(value, ensure_ascii=False))


def from_json(pointer: Any, kind: type[PyllmtpError], what: str, remedy: str = "") -> Any:
    return json.loads(text_of(check(pointer, kind, what, remedy)))


def is_portable() -> bool:
    return any(name.startswith("cpu-") for name in BACKEND_MODULES)


def _numbered_names(name_of: Callable[[int], Any]) -> list[str]:
    """The names for 0, 1, 2... up to the first null."""
    return [text_of(name) for name in takewhile(bool, map(name_of, count()))]


def kernel_sets() -> list[str]:
    """The instruction sets for which this CPU can run our kernels, best first."""
    return _numbered_names(lib.mtp_kernel_set)


# The kernels that a GPU may have for an operation. The first is ggml's own choice.
VARIANTS = _numbered_names(lib.mtp_variant_name)


def multiplied_types(kernels: str) -> set[str]:
    """The weight types that a set of our kernels multiplies, by ggml's names. None for "stock"."""
    return {name for name, i in TYPES.items() if lib.mtp_kernels_multiply(kernels.encode(), i)}


def repacked_bytes(kernels: str, kind: str, n_bytes: int) -> int:
    """The size of these kernels' own copy of such experts, or 0 if they have no form for one."""
    return int(lib.mtp_repacked_bytes(kernels.encode(), TYPES[kind], n_bytes))


def expert_matmuls() -> int:
    """How many matmuls of experts our kernels have run in this process."""
    return int(lib.mtp_kernels_expert_matmuls())


class Resource:
    """A native object, freed by `close` or by the collector. It keeps what it `needs` alive."""

    def __init__(self, handle: Any, free: Callable[[Any], None], *needs: object) -> None:
        self.handle = handle
        self._finalizer = weakref.finalize(self, _free, handle, free, needs)
        self._finalizer.atexit = False  # a daemon thread may still be inside a call

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _free(handle: Any, free: Callable[[Any], None], _kept_alive: object) -> None:
    free(handle)


if not lib.mtp_init(os.fsencode(BACKEND_FOLDER) if BACKEND_FOLDER else ffi.NULL):
    _reasons = filter(None, [text_of(lib.mtp_error()), *dict.fromkeys(BACKEND_MODULES.values())])
    raise ImportError(f"llama.cpp could not start: {'; '.join(_reasons)}. Install pyllmtp again.")
STARTUP_ERRORS = _errors(_log_lines(clear=False))  # of the back ends, as they looked for devices
