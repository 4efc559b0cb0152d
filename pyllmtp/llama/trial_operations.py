"""The operations of a model that a GPU has several kernels for, with synthetic inputs.

Each has stored tensors, which are a cache or weights, and builds a node over them for a number of
tokens. A token has the same inputs at every width.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from pyllmtp.llama.graphs import Tensor, Tensors, random_blocks, size_in_bytes
from pyllmtp.llama.native import Floats

VERIFY_WIDTHS = tuple(range(1, 9))
_PADDING = 256  # llama.cpp pads a cache to a multiple of this, and any type's block divides it


def _normal(count: int) -> Floats:
    return np.random.default_rng(0).standard_normal(count, np.float32)


def _share_of(count: int, share: float, least: int) -> int:
    return min(count, max(least, int(count * share) // _PADDING * _PADDING))


@dataclass(frozen=True)
class Attention:
    k_type: str
    v_type: str
    head_size: int
    n_heads: int
    n_kv_heads: int
    has_soft_cap: int
    has_sinks: int
    has_cell_lists: int
    n_sparse_cells: int  # the most that a token sees, or 0
    n_cells: int = 1024

    widths: ClassVar[tuple[int, ...]] = (*VERIFY_WIDTHS, 16)
    shares_stored: ClassVar[bool] = False

    def __str__(self) -> str:
        heads = f"{self.n_heads}/{self.n_kv_heads} heads of {self.head_size}"
        return f"attention, {self.k_type}/{self.v_type}, {heads}"

    @property
    def n_bytes(self) -> int:
        n_values = self.head_size * self.n_kv_heads * self.n_cells
        return size_in_bytes(self.k_type, n_values) + size_in_bytes(self.v_type, n_values)

    def small(self) -> Self:
        return replace(self, n_cells=2 * _PADDING)

    def timed(self) -> list[Self]:
        """A short context and a long one."""
        return [self, replace(self, n_cells=32_768)]

    def shrunk(self, share: float) -> Self:
        return replace(self, n_cells=_share_of(self.n_cells, share, 2 * _PADDING))

    def stored(self, tensors: Tensors) -> list[Tensor]:
        shape = self.head_size, self.n_kv_heads, self.n_cells
        keys = tensors.input(self.k_type, shape, random_blocks(self.k_type))
        return [keys, tensors.input(self.v_type, shape, random_blocks(self.v_type)[7:])]

    def node(self, tensors: Tensors, stored: list[Tensor], width: int, seed: int) -> Tensor:
        start = self.n_cells - _PADDING - 4  # so the fifth token makes the padded cache longer
        cells = np.arange(self.n_cells - _PADDING * (width <= 4), dtype=np.int32)
        is_seen = cells <= start + np.arange(width)[:, None]
        if self.n_sparse_cells:
            is_seen &= cells % -(-self.n_cells // self.n_sparse_cells) == 0
        mask = np.where(is_seen, np.float16(0), np.float16(-np.inf))
        shape = self.head_size, self.n_heads, width
        sinks = cell_lists = None
        if self.has_sinks:
            sinks = tensors.input("f32", [self.n_heads], 8 + _normal(self.n_heads))
        if self.has_cell_lists:
            cell_lists = tensors.input("i32", [len(cells)], cells ^ 1)
        return tensors.attention(
            tensors.input("f32", shape, 2 * _normal(self.head_size * self.n_heads * width)),
            stored,
            tensors.input("f16", [len(cells), width], mask),
            5.0 * self.has_soft_cap,
            sinks,
            cell_lists,
            self.n_sparse_cells,
        )


@dataclass(frozen=True)
class Matmul:
    kind: str
    n_columns: int
    n_rows: int
    n_experts: int = 0
    n_used: int = 0  # experts for each token
    n_inputs: int = 1  # for each token: one that its experts share, or one for each of them

    widths: ClassVar[tuple[int, ...]] = VERIFY_WIDTHS

    def __str__(self) -> str:
        name = f"{self.n_used} of {self.n_experts} experts" if self.n_experts else "matmul"
        return f"{name}, {self.kind}, {self.n_rows} x {self.n_columns}"

    @property
    def shares_stored(self) -> bool:
        """Whether nodes with different seeds read different parts of the same weights."""
        return bool(self.n_experts)

    @property
    def n_bytes(self) -> int:
        return size_in_bytes(self.kind, self.n_columns * self.n_rows * (self.n_experts or 1))

    def small(self) -> Self:
        return replace(self.shrunk(0), n_experts=min(self.n_experts, 2 * self.n_used))

    def timed(self) -> list[Self]:
        return [self]

    def shrunk(self, share: float) -> Self:
        return replace(self, n_rows=_share_of(self.n_rows, share, _PADDING))

    def stored(self, tensors: Tensors) -> list[Tensor]:
        shape = self.n_columns, self.n_rows, self.n_experts or 1
        return [tensors.input(self.kind, shape, random_blocks(self.kind))]

    def node(self, tensors: Tensors, stored: list[Tensor], width: int, seed: int) -> Tensor:
        values = _normal(self.n_columns * self.n_inputs * width)
        if not self.n_experts:
            activations = tensors.input("f32", [self.n_columns, width], values)
            return tensors.node("mul_mat", *stored, activations)
        rng = np.random.default_rng(seed)
        used = [rng.permutation(self.n_experts)[: self.n_used] for _ in range(width)]
        experts = tensors.input("i32", [self.n_used, width], np.array(used, np.int32))
        activations = tensors.input("f32", [self.n_columns, self.n_inputs, width], values)
        return tensors.node("mul_mat_id", *stored, activations, experts)


TrialOperation = Attention | Matmul


def operation_of(signature: str) -> TrialOperation:
    """native/shim/variants.cpp writes the signatures."""
    match signature.split():
        case "attention", k_type, v_type, *numbers:
            return Attention(k_type, v_type, *map(int, numbers))
        case _, kind, *numbers:
            return Matmul(kind, *map(int, numbers))
    raise ValueError(signature)
