"""Which tokens the head scores. The output matrix is most of a step, and a text uses few rows."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

COMMON = 32_768  # tokenizers number their tokens roughly by frequency
CAPACITY = 8192
_MEMORY = 1 / 64


class Rows(Protocol):
    common: int
    capacity: int

    def put(self, places: list[int], tokens: list[int]) -> None: ...
    def clear(self) -> None: ...


class DraftVocabulary:
    """The common tokens and those of the text. It gives way to the whole head while that pays."""

    def __init__(self, rows: Rows, n_vocab: int, tolerance: float) -> None:
        """`tolerance` is the share of missed tokens that costs as much as the whole matrix."""
        self._rows = rows
        self._tolerance = tolerance
        self._n_vocab = n_vocab
        self.forget()

    def forget(self) -> None:
        self._rows.clear()
        self._held = np.arange(self._n_vocab) < self._rows.common
        self._by_place = np.full(self._rows.capacity, -1)
        self._next_place = 0
        self._missed = 0.0
        self.too_narrow = False

    def learn(self, tokens: Sequence[int]) -> int:
        """Take in `tokens`, in place of the oldest if need be. Returns how many were new."""
        ids = np.array(tokens, np.intp)
        new = ids[~self._held[ids]]
        if not len(new):
            return 0
        new = np.array(list(dict.fromkeys(new[::-1].tolist()))[: self._rows.capacity])[::-1]
        places = (self._next_place + np.arange(len(new))) % self._rows.capacity
        self._rows.put(places.tolist(), new.tolist())
        replaced = self._by_place[places]
        self._held[replaced[replaced >= 0]] = False
        self._held[new], self._by_place[places] = True, new
        self._next_place += len(new)
        return len(new)

    def follow(self, written: Sequence[int]) -> None:
        """Learn what the model wrote, and keep count of what the head could not have guessed."""
        self._missed += _MEMORY * (self.learn(written) - len(written) * self._missed)
        self.too_narrow = self._missed > self._tolerance * (0.7 if self.too_narrow else 1)
