"""Drafts copied from earlier text that ended as the present text does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ORDERS = (16, 6, 3, 2)  # suffix lengths in the index; the longest that is found wins
_LONGEST = _ORDERS[0]
_MOST_MATCHED = 64
_BACK = np.arange(_LONGEST)
_MIXERS = np.random.default_rng(0).integers(2**63, size=(_LONGEST, len(_ORDERS)), dtype=np.uint64)
_MIXERS *= _BACK[:, None] < _ORDERS


class Match(NamedTuple):
    length: int  # of the common suffix
    continuation: list[int]


NO_MATCH = Match(0, [])


class Lookup:
    """Hashed suffixes over a bounded history: constant work a token, and constant memory."""

    def __init__(self, capacity: int = 2**19) -> None:
        self._history = np.zeros(capacity, np.uint32)
        self._ends = np.zeros(2**20, np.int32)  # by hash: where such a suffix last ended
        self._size = _MOST_MATCHED  # the padding before the first token saves bounds checks
        self._newest = np.zeros(len(_ORDERS), np.uint64)

    def extend(self, tokens: Sequence[int]) -> None:
        half = len(self._history) // 2
        step = min(4096, half)
        for start in range(0, len(tokens), step):
            if self._size + step > 2 * half:
                self._forget(self._size - half)
            self._append(tokens[start : start + step])

    def find(self, limit: int) -> Match:
        history, size = self._history, self._size
        for order, end in zip(_ORDERS, self._ends[self._newest].tolist(), strict=True):
            if end < _MOST_MATCHED:
                continue
            same = history[end - _MOST_MATCHED : end] == history[size - _MOST_MATCHED : size]
            length = _MOST_MATCHED - 1 - same.tobytes().rfind(0)
            if length >= order:
                following = history[end : min(size, end + limit)].tolist()
                # A match that reaches the present is a loop, and goes round again.
                return Match(length, (following * limit)[:limit])
        return NO_MATCH

    def _append(self, tokens: Sequence[int]) -> None:
        start, end = self._size, self._size + len(tokens)
        self._history[start:end] = tokens
        ends = np.arange(start, end + 1)[:, None]
        hashes = (self._history[ends - 1 - _BACK] @ _MIXERS) >> np.uint64(44)
        # The newest suffix stays out until it has a continuation, or it would find itself.
        self._ends[hashes[:-1]] = ends[:-1]
        self._size, self._newest = end, hashes[-1]

    def _forget(self, count: int) -> None:
        self._size -= count
        self._history[: self._size] = self._history[count : count + self._size]
        np.maximum(self._ends - count, 0, out=self._ends)
