"""Small ggml graphs on one device, apart from any model. Shapes are in ggml's order.

Nothing guards these calls, so a bad shape or a failing driver may end the process.
"""

import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import DecodeError
from pyllmtp.llama.devices import Device
from pyllmtp.llama.native import TYPES, VARIANTS, Floats, Resource, check, ffi, lib, text_of

Tensor = Any
_CONTEXT_BYTES = 1 << 20  # for the descriptions of tensors and graphs
_PATTERN_VALUES = 1 << 20  # in the random blocks that are repeated to fill a tensor


class Backend(Resource):
    def __init__(self, device: Device) -> None:
        handle = lib.ggml_backend_dev_init(device.handle, ffi.NULL)
        super().__init__(check(handle, DecodeError, "Could not start"), lib.ggml_backend_free)
        self.device = device


class Tensors(Resource):
    """Describe inputs and nodes, and then `allocate` them all. A node may use another's inputs."""

    def __init__(self, backend: Backend) -> None:
        buffers = self._buffers = list[Any]()

        def free(context: Any) -> None:
            for buffer in buffers:
                lib.ggml_backend_buffer_free(buffer)
            lib.ggml_free(context)

        super().__init__(lib.ggml_init((_CONTEXT_BYTES, ffi.NULL, True)), free, backend)
        self.backend, self._contents = backend, list[tuple[Tensor, NDArray[Any]]]()

    def input(self, kind: str, shape: Sequence[int], data: NDArray[Any]) -> Tensor:
        """The bytes of `data` are repeated until the tensor is full."""
        tensor = lib.ggml_new_tensor(self.handle, TYPES[kind], len(shape), shape)
        self._contents.append((tensor, np.ascontiguousarray(data)))
        return tensor

    def node(self, operation: str, *arguments: Any) -> Tensor:
        return getattr(lib, f"ggml_{operation}")(self.handle, *arguments)

    def attention(
        self,
        q: Tensor,
        caches: Sequence[Tensor],
        mask: Tensor,
        soft_cap: float = 0.0,
        sinks: Tensor = None,
        cell_lists: Tensor = None,
        n_sparse_cells: int = 0,
    ) -> Tensor:
        """As llama.cpp builds it, from tensors of the shape (values, heads, rows, slots).

        Only the cells that the mask covers are used, or those that each slot's list names.
        """

        def used_cells(cache: Tensor) -> Tensor:
            (size, n_heads, n_cells, n_slots), strides = cache.ne, list(cache.nb)[1:]
            n_cells = n_cells if cell_lists else mask.ne[0]
            return self.node("view_4d", cache, size, n_heads, n_cells, n_slots, *strides, 0)

        inputs = [self.node("permute", x, 0, 2, 1, 3) for x in (q, *map(used_cells, caches))]
        numbers = q.ne[0] ** -0.5, 0.0, soft_cap
        if cell_lists:
            node = self.node("flash_attn_ext_rows", *inputs, mask, cell_lists, *numbers)
        else:
            node = self.node("flash_attn_ext", *inputs, mask, *numbers)
        lib.ggml_flash_attn_ext_add_sinks(node, sinks or ffi.NULL)
        lib.ggml_flash_attn_ext_set_n_kv_max(node, n_sparse_cells)
        lib.ggml_prec_set_acc(node, lib.GGML_PREC_F32)
        return node

    def set_variant(self, node: Tensor, variant: str) -> bool:
        """Returns whether the device has that kernel for the node."""
        device = self.backend.device.handle
        return bool(lib.mtp_set_variant(device, node, VARIANTS.index(variant)))

    def allocate(self) -> None:
        if not (buffer := lib.ggml_backend_alloc_ctx_tensors(self.handle, self.backend.handle)):
            lib.mtp_clear_device_error()
            raise MemoryError
        self._buffers.append(buffer)
        for tensor, data in self._contents:
            size = lib.ggml_nbytes(tensor)
            for offset in range(0, size, data.nbytes):
                part = min(data.nbytes, size - offset)
                lib.ggml_backend_tensor_set(tensor, ffi.from_buffer(data), offset, part)

    def graph(self, nodes: Sequence[Tensor]) -> Callable[[], float]:
        """Returns what computes the nodes, and says how many seconds that took."""
        graph = lib.ggml_new_graph(self.handle)
        for node in nodes:
            lib.ggml_build_forward_expand(graph, node)

        def compute() -> float:
            started = perf_counter()
            status = lib.ggml_backend_graph_compute(self.backend.handle, graph)
            seconds = perf_counter() - started
            if (error := lib.mtp_device_error()) or status != lib.GGML_STATUS_SUCCESS:
                raise DecodeError(text_of(error) if error else "The graph failed.")
            return seconds

        return compute

    def read(self, node: Tensor) -> Floats:
        """In NumPy's order, with four axes."""
        values = np.empty(list(node.ne)[::-1], np.float32)
        lib.ggml_backend_tensor_get(node, ffi.from_buffer(values), 0, values.nbytes)
        return values


def size_in_bytes(kind: str, n_values: int) -> int:
    traits = lib.ggml_get_type_traits(TYPES[kind])
    return int(n_values // traits.blck_size * traits.type_size)


def dequantized(kind: str, blocks: NDArray[np.uint8]) -> Floats:
    """A row of values for each row of bytes."""
    if kind == "f32":
        return blocks.view(np.float32)
    traits = lib.ggml_get_type_traits(TYPES[kind])
    values = np.empty(blocks.size // traits.type_size * traits.blck_size, np.float32)
    traits.to_float(ffi.from_buffer(blocks), ffi.from_buffer("float[]", values), len(values))
    return values.reshape(*blocks.shape[:-1], -1)


@functools.cache
def random_blocks(kind: str) -> NDArray[np.uint8]:
    """Blocks whose values are about 1. They are random bits, since some types quantize slowly."""
    traits, rng = lib.ggml_get_type_traits(TYPES[kind]), np.random.default_rng(0)
    count = _PATTERN_VALUES // traits.blck_size
    blocks = rng.integers(0, 256, (count, traits.type_size), np.uint8)
    largest = np.abs(dequantized(kind, blocks)).max(axis=1)
    # An odd count, so that the rows differ where the blocks are repeated.
    return np.asarray(rng.choice(blocks[(largest > 0.25) & (largest < 4)], count + 1))
