"""Seeded random attention problems, with their results in float64."""

from dataclasses import dataclass, replace

import numpy as np

from pyllmtp.llama.graphs import dequantized, random_blocks, size_in_bytes

TYPES = "q8_0", "q4_0", "f16", "f8_e4m3"
HEAD_SIZES = 128, 256, 512


@dataclass(frozen=True)
class Case:
    types: tuple[str, str]
    q: np.ndarray  # [slot, token, head, value]
    caches: list[np.ndarray]  # of keys and of values: [slot, cell, KV head, byte]
    mask: np.ndarray  # [slot, token, cell]
    soft_cap: float = 0.0
    sinks: np.ndarray | None = None
    cell_lists: np.ndarray | None = None  # [slot, cell]. The slots then share one cache

    def node(self, tensors):
        n_slots, n_tokens, n_cells = self.mask.shape
        caches = [
            tensors.input(kind, [self.q.shape[-1], *cache.shape[2::-1]], cache)
            for kind, cache in zip(self.types, self.caches, strict=True)
        ]
        sinks, cell_lists = (
            None if data is None else tensors.input(kind, data.shape[::-1], data)
            for kind, data in [("f32", self.sinks), ("i32", self.cell_lists)]
        )
        q = tensors.input("f32", self.q.shape[::-1], self.q)
        mask = tensors.input("f16", [n_cells, n_tokens, 1, n_slots], self.mask)
        return tensors.attention(q, caches, mask, self.soft_cap, sinks, cell_lists)

    def expected(self):
        n_slots, n_tokens, n_heads, size = self.q.shape
        k, v = (
            dequantized(kind, cache).astype(np.float64)
            for kind, cache in zip(self.types, self.caches, strict=True)
        )
        lists = self.cell_lists
        k, v = (x[:, : self.mask.shape[-1]] if lists is None else x[0, lists] for x in (k, v))
        q = self.q.reshape(n_slots, n_tokens, k.shape[2], -1, size)
        scores = np.einsum("sthgd,schd->sthgc", q, k, optimize=True) / size**0.5
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        weights = np.exp(scores + self.mask[:, :, None, None])
        total = weights.sum(-1, keepdims=True)
        if self.sinks is not None:
            total += np.exp(self.sinks).reshape(k.shape[2], -1, 1)
        sums = np.einsum("sthgc,schd->sthgd", weights, v, optimize=True)
        return (sums / np.where(total, total, 1)).reshape(n_slots, n_tokens, n_heads, size)

    def alone(self, token):
        """One token of the first slot, over no more cells than it needs."""
        mask = self.mask[:1, token : token + 1]
        n_cells = -(-(np.isfinite(mask).nonzero()[2].max(initial=0) + 1) // 64) * 64
        return replace(
            self,
            q=self.q[:1, token : token + 1],
            caches=[cache[:1] for cache in self.caches],
            mask=mask[..., :n_cells],
            cell_lists=None if self.cell_lists is None else self.cell_lists[:1, :n_cells],
        )


def random_cache(rng, kind, *shape):
    *outer, size = shape
    blocks = random_blocks(kind)
    n_blocks = size_in_bytes(kind, size) // blocks.shape[1]
    return rng.choice(blocks, (*outer, n_blocks)).reshape(*outer, -1)


def random_case(seed, types=TYPES, with_cell_lists=True):
    """Twelve seeds in a row give each head size with each type of keys, and each type of values."""
    rng, size = np.random.default_rng(seed), HEAD_SIZES[seed % 3]
    kinds = types[seed // 3 % len(types)], types[(seed // 3 + seed % 3) % len(types)]
    n_kv_heads, group = int(rng.integers(1, 3)), int(rng.choice([1, 2, 4, 6, 8]))
    n_slots, n_tokens = int(rng.integers(1, 3)), int(rng.choice([1, 2, 3, 4, 5, 8, 11, 16]))
    n_cells = 64 * int(rng.integers(2, 7))

    cells = np.arange(n_cells)
    last = rng.integers(0, n_cells - n_tokens, (n_slots, 1, 1)) + np.arange(n_tokens)[:, None]
    window = rng.choice([n_cells, 40, 100])
    is_seen = (cells <= last) & (cells > last - window)
    is_seen &= rng.random(is_seen.shape) < rng.choice([1, 1, 0.7])
    is_seen[-1, -1] &= rng.random() < 0.8  # a token may see nothing
    biases = rng.standard_normal(is_seen.shape) * (rng.random() < 0.3)

    shares_cache, cell_lists = with_cell_lists and seed % 5 == 1, None
    if shares_cache:
        cell_lists = np.array([rng.permutation(n_cells + 64)[:n_cells] for _ in range(n_slots)])
        cell_lists = np.where(is_seen.any(axis=1), cell_lists, -1).astype(np.int32)
    cache_shape = 1 if shares_cache else n_slots, n_cells + 64, n_kv_heads, size
    return Case(
        kinds,
        2 * rng.standard_normal((n_slots, n_tokens, n_kv_heads * group, size), np.float32),
        [random_cache(rng, kind, *cache_shape) for kind in kinds],
        np.where(is_seen, biases, -np.inf).astype(np.float16),
        soft_cap=4.0 * (seed % 4 == 2),
        sinks=3 * rng.standard_normal(n_kv_heads * group, np.float32) if seed % 7 < 2 else None,
        cell_lists=cell_lists,
    )


def verify_of_27b(n_kv_heads=4):
    """Four tokens at 76k with a q8_0 cache, and the cache's bytes."""
    rng, n_cells = np.random.default_rng(0), 76_032
    is_seen = np.arange(n_cells) <= 76_000 + np.arange(4)[None, :, None]
    caches = [random_cache(rng, "q8_0", 1, n_cells, n_kv_heads, 256) for _ in "kv"]
    q = rng.standard_normal((1, 4, 6 * n_kv_heads, 256), np.float32)
    case = Case(("q8_0", "q8_0"), q, caches, np.where(is_seen, 0, -np.inf).astype(np.float16))
    return case, sum(cache.nbytes for cache in caches)


def assert_close(got, expected):
    """Queries, weights and the cache's values are rounded to f16."""
    errors = np.linalg.norm(got - expected, axis=-1)
    assert (errors <= 0.005 * np.linalg.norm(expected, axis=-1) + 1e-6).all()
