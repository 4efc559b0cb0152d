"""How fast experts get from host memory to a GPU, and through the CPU's matmul."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import ModelLoadError
from pyllmtp.llama.devices import Device
from pyllmtp.llama.graphs import Backend, Tensors, random_blocks, size_in_bytes
from pyllmtp.llama.native import TYPES, check, ffi, lib, repacked_bytes

_UPLOAD_BYTES = 32 << 20
_MATRIX_BYTES = 256 << 20  # more than a CPU's caches hold
_ROW_VALUES = 2048
_N_TURNS = 8  # the threads of a first turn may share a core


def upload_speeds(device: Device) -> tuple[float, float]:
    """Bytes a second from ordinary memory, and from pinned memory if the device has any."""
    with Backend(device) as backend, Tensors(backend) as tensors, ExitStack() as owner:
        ordinary = np.ones(_UPLOAD_BYTES, np.uint8)
        target = tensors.input("i8", [_UPLOAD_BYTES], ordinary)
        tensors.allocate()

        def upload(source: Any) -> None:
            lib.ggml_backend_tensor_set(target, source, 0, _UPLOAD_BYTES)
            lib.ggml_backend_tensor_get(target, ffi.new("char[4]"), 0, 4)  # waits for it

        sources = [ffi.from_buffer(ordinary)]
        kind = lib.ggml_backend_dev_host_buffer_type(device.handle)
        if kind and (pinned := lib.ggml_backend_buft_alloc_buffer(kind, _UPLOAD_BYTES)):
            owner.callback(lib.ggml_backend_buffer_free, pinned)
            sources.append(lib.ggml_backend_buffer_get_base(pinned))
            ffi.memmove(sources[-1], ordinary, _UPLOAD_BYTES)
        times = _best_seconds([partial(upload, source) for source in sources])
        speeds = [_UPLOAD_BYTES / seconds for seconds in times]
        return speeds[0], speeds[-1]


def matmul_speeds(kind: str, kernels: str, threads: int) -> tuple[float, float]:
    """Bytes of the file's experts in a second, for one token: as they are, and repacked.

    Unpacking limits the smallest types, unless there are many cores for the memory's speed.
    """
    n_rows = _MATRIX_BYTES // size_in_bytes(kind, _ROW_VALUES)
    with ExitStack() as owner:
        context = lib.ggml_init((_MATRIX_BYTES + (8 << 20), ffi.NULL, False))
        owner.callback(lib.ggml_free, context)

        def filled(kind: str, shape: list[int], pattern: NDArray[np.uint8]) -> Any:
            tensor = lib.ggml_new_tensor(context, TYPES[kind], 2, shape)
            data = np.frombuffer(ffi.buffer(tensor.data, lib.ggml_nbytes(tensor)), np.uint8)
            for start in range(0, len(data), pattern.size):
                data[start : start + pattern.size] = pattern.ravel()[: len(data) - start]
            return tensor

        def product_with(weights: Any) -> Callable[[], object]:
            inputs = filled("f32", [_ROW_VALUES, 1], random_blocks("f32"))
            ids = filled("i32", [1, 1], np.zeros(4, np.uint8))
            product = lib.ggml_mul_mat_id(context, weights, inputs, ids)
            return lambda: check(
                lib.mtp_compute(context, product, kernels.encode(), threads),
                ModelLoadError,
                "Could not time the CPU",
            )

        weights = filled(kind, [_ROW_VALUES, n_rows], random_blocks(kind))
        products = [product_with(weights)]
        if repacked_bytes(kernels, kind, _MATRIX_BYTES):
            twin = lib.ggml_reshape_3d(context, weights, _ROW_VALUES, n_rows, 1)
            if not (copy := lib.mtp_repacked_new(twin, kernels.encode(), threads)):
                raise MemoryError
            owner.callback(lib.mtp_repacked_free, copy)
            products.append(product_with(twin))
        speeds = [lib.ggml_nbytes(weights) / seconds for seconds in _best_seconds(products)]
        return speeds[0], speeds[-1]


def _best_seconds(jobs: Sequence[Callable[[], object]]) -> list[float]:
    """They take turns, since a machine's speed drifts."""

    def timed(job: Callable[[], object]) -> float:
        started = perf_counter()
        job()
        return perf_counter() - started

    turns = [[timed(job) for job in jobs] for _ in range(_N_TURNS)]
    return [min(seconds) for seconds in zip(*turns, strict=True)]
