"""Racing on a machine whose speed drifts: take turns, and compare within each."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeVar

Contestant = TypeVar("Contestant")


def in_order(contestants: Iterable[Contestant], turn: int) -> list[Contestant]:
    """The order flips at each turn, so that a steady drift favours nobody."""
    return list(contestants)[:: -1 if turn % 2 else 1]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_ratios(cls, top: Sequence[float], bottom: Sequence[float]) -> Self | None:
        """Turn by turn, as far as both got."""
        ratios = [a / b for a, b in zip(top, bottom, strict=False) if b]
        return cls.of(ratios) if ratios else None

    def __format__(self, style: str) -> str:
        middle, low, high = (format(value, style or ".2f") for value in self)
        return middle if low == high else f"{middle} ({low} to {high})"
