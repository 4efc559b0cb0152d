"""Turns tokens into text, holding back half characters and possible starts of a stop string."""

import codecs
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from pyllmtp.decode.request import OutputDelta
from pyllmtp.llama.chat import NO_TOKEN, Piece


class Vocabulary(Protocol):
    def piece(self, token: int, special: bool) -> bytes: ...
    def ends_turn(self, token: int) -> bool: ...


class TextDetokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        markup: Collection[int] = (),
        stop_tokens: Collection[int] = (),
        scope: Callable[[int, str], Sequence[str]] | None = None,
        limits: Callable[[str], int | None] | None = None,
    ) -> None:
        """Control tokens produce no text, except those in `markup`.

        `scope` is given each token and its text, and says which of the `stops` apply there.
        `limits` is given the text too, and may end the answer after some of its characters.
        """
        self._vocabulary, self._stops, self._markup = vocabulary, stops, markup
        self._stop_tokens, self._scope = stop_tokens, scope
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pieces: list[Piece] = []
        self._held_back = ""  # the end of the text, if it may be the start of a stop string
        self.partial_stop_match = False
        self.stop: str | None = None
        self._limits, self.is_at_limit = limits, False

    def push(self, token: int) -> bool:
        if self._vocabulary.ends_turn(token) or token in self._stop_tokens:
            return True
        piece = self._vocabulary.piece(token, token in self._markup)
        text = self._decoder.decode(piece)
        broken = len(text) - len(piece) if piece.isascii() else 0  # an unfinished character
        if self._scope:
            self._stops = self._scope(token, text)
        if self._limits and (n_kept := self._limits(text)) is not None:
            text, token, self.is_at_limit = text[:n_kept], NO_TOKEN, True
        if broken:
            self._pieces.append((text[:broken], NO_TOKEN))
        self._pieces.append((text[broken:], token))
        is_stopped = bool(self._stops or self._held_back) and self._stops_at(text)
        return is_stopped or self.is_at_limit

    def take_output(self, last: bool) -> OutputDelta:
        text = "".join([text for text, _ in self.take_pieces(last)])
        return OutputDelta(text, stop=self.stop, is_at_limit=self.is_at_limit)

    def take_pieces(self, last: bool) -> list[Piece]:
        if last and not self.stop:
            self._held_back = ""
            self._pieces.append((self._decoder.decode(b"", final=True), NO_TOKEN))
        released, self._pieces, held = self._pieces, [], len(self._held_back)
        while held:
            text, token = released.pop()
            if len(text) > held:
                released.append((text[:-held], NO_TOKEN))
                text, token = text[-held:], NO_TOKEN
            self._pieces.insert(0, (text, token))
            held -= len(text)
        return [piece for piece in released if piece[0]]

    def _stops_at(self, new: str) -> bool:
        text = self._held_back + new
        if found := [(place, stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            place, self.stop = min(found)
        else:
            place = next((i for i in range(len(text)) if self._may_stop(text[i:])), len(text))
        self._held_back = text[place:]
        self.partial_stop_match = 0 < len(self._held_back) <= len(new)
        return bool(found)

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
