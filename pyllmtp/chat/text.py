"""An answer's text as it grows: never half a character, and never part of a stop string."""

import codecs
from collections.abc import Sequence
from typing import Protocol


class Vocabulary(Protocol):
    def piece(self, token: int) -> bytes: ...
    def ends_turn(self, token: int) -> bool: ...


class TextWriter:
    def __init__(self, vocabulary: Vocabulary, stop: str | Sequence[str] | None) -> None:
        self._vocabulary = vocabulary
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def write(self, token: int) -> bool:
        if self._vocabulary.ends_turn(token):
            return True
        self._held += self._decoder.decode(self._vocabulary.piece(token))
        found = [place for stop in self._stops if (place := self._held.find(stop)) >= 0]
        if found:
            self._held = self._held[: min(found)]
            self._decoder.reset()
        return bool(found)

    def release(self, last: bool) -> str:
        held = self._held + self._decoder.decode(b"", final=last)
        end = len(held)
        if self._stops and not last:
            end = next((i for i in range(end) if self._may_stop(held[i:])), end)
        self._held = held[end:]
        return held[:end]

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
