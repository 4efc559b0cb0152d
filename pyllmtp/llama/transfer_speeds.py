"""How fast experts get from host memory to a GPU, and through the CPU's matmul."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import numpy as np

from pyllmtp.errors import ModelLoadError
from pyllmtp.llama.devices import Device
from pyllmtp.llama.graphs import Backend, Tensors, random_blocks, size_in_bytes
from pyllmtp.llama.native import TYPES, check, ffi, lib

_UPLOAD_BYTES = 32 << 20
_MATRIX_BYTES = 256 << 20  # more than a CPU's caches hold
_ROW_VALUES = 2048
_N_TURNS = 3


def upload_speeds(device: Device) -> tuple[float, float]:
    """Bytes a second from ordinary memory, and from pinned memory if the device has any."""
    with Backend(device) as backend, Tensors(backend) as tensors, ExitStack() as owner:
        ordinary = np.ones(_UPLOAD_BYTES, np.uint8)
        target = tensors.input("i8", [_UPLOAD_BYTES], ordinary)
        tensors.allocate()

        def speed(source: Any) -> float:
            def upload() -> None:
                lib.ggml_backend_tensor_set(target, source, 0, _UPLOAD_BYTES)
                lib.ggml_backend_tensor_get(target, ffi.new("char[4]"), 0, 4)  # waits for it

            return _UPLOAD_BYTES / _best_seconds(upload)

        speeds = [speed(ffi.from_buffer(ordinary))]
        kind = lib.ggml_backend_dev_host_buffer_type(device.handle)
        if kind and (pinned := lib.ggml_backend_buft_alloc_buffer(kind, _UPLOAD_BYTES)):
            owner.callback(lib.ggml_backend_buffer_free, pinned)
            ffi.memmove(base := lib.ggml_backend_buffer_get_base(pinned), ordinary, _UPLOAD_BYTES)
            speeds.append(speed(base))
        return speeds[0], speeds[-1]


def matmul_speed(kind: str, kernels: str, threads: int) -> float:
    """Bytes of weights a second, for one token. For the smallest types it is below RAM's speed."""
    row_bytes = size_in_bytes(kind, _ROW_VALUES)
    n_rows = _MATRIX_BYTES // row_bytes
    context = lib.ggml_init((_MATRIX_BYTES + (8 << 20), ffi.NULL, False))
    try:

        def filled(kind: str, n_rows: int) -> Any:
            tensor = lib.ggml_new_tensor(context, TYPES[kind], 2, [_ROW_VALUES, n_rows])
            data = np.frombuffer(ffi.buffer(tensor.data, lib.ggml_nbytes(tensor)), np.uint8)
            pattern = random_blocks(kind).ravel()
            for start in range(0, len(data), len(pattern)):
                data[start : start + len(pattern)] = pattern[: len(data) - start]
            return tensor

        def multiply() -> None:
            done = lib.mtp_compute(context, product, kernels.encode(), threads)
            check(done, ModelLoadError, "Could not time the CPU")

        product = lib.ggml_mul_mat(context, filled(kind, n_rows), filled("f32", 1))
        return n_rows * row_bytes / _best_seconds(multiply)
    finally:
        lib.ggml_free(context)


def _best_seconds(work: Callable[[], None]) -> float:
    def timed() -> float:
        started = perf_counter()
        work()
        return perf_counter() - started

    return min(timed() for _ in range(_N_TURNS))
