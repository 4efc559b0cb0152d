"""A pass's logits: all of them, or each row's best while the rest are on a device."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from pyllmtp.llama.native import Floats, ffi, view


class Logits:
    """A row for each output, valid until the context's next forward pass.

    A round only hands native pointers to the sampler, since NumPy is slow just after a pass.
    """

    __slots__ = ("_fetch", "_n_rows", "tokens", "values", "width")

    def __init__(
        self,
        values: Any,
        n_rows: int,
        width: int,
        tokens: Any = ffi.NULL,
        fetch: Callable[[int], Floats] | None = None,
    ) -> None:
        """If the rows hold only the best, `tokens` names those, and `fetch` reads a row whole."""
        self.values, self._n_rows, self.width = values, n_rows, width
        self.tokens, self._fetch = tokens, fetch

    @classmethod
    def of(cls, row: Floats) -> Self:
        return cls(ffi.from_buffer("float[]", row), 1, len(row))

    def __len__(self) -> int:
        return self._n_rows

    def __getitem__(self, row: int) -> Floats:
        """The whole row, which may cost a read from the device."""
        if self._fetch:
            return self._fetch(row)
        whole: Floats = view(self.values, self._n_rows, self.width)[row]
        return whole

    def __iter__(self) -> Iterator[Floats]:
        return map(self.__getitem__, range(self._n_rows))

    def pointers(self, row: int) -> tuple[Any, Any, int]:
        """A row as the native sampler takes it: its logits, their tokens and their number."""
        offset = row * self.width
        return self.values + offset, self.tokens and self.tokens + offset, self.width

    def part(self, start: int, stop: int) -> "Logits":
        (values, tokens, width), fetch = self.pointers(start), self._fetch
        return Logits(
            values, stop - start, width, tokens, (lambda i: fetch(start + i)) if fetch else None
        )
