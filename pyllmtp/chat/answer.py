"""An answer's reasoning, content and tool calls, as they grow."""

import secrets
from contextlib import suppress
from time import perf_counter

from pyllmtp.chat.text import TextWriter
from pyllmtp.decode.sequence import Written
from pyllmtp.errors import DecodeError
from pyllmtp.llama.chat import Chat, Parsed, Piece
from pyllmtp.results import ToolCall

# Each parse starts from the beginning, so a long answer is parsed less often than it grows.
_CHEAP, _SHARE = 0.0005, 0.01  # seconds; of the time


class AnswerWriter:
    def __init__(self, text: TextWriter, chat: Chat, streamed: bool) -> None:
        self._text, self._chat = text, chat
        self._pieces: list[Piece] = []
        self._read = 0
        self._parsed = self._sent = chat.given
        self._next_parse = 0.0 if streamed else float("inf")

    @property
    def wavers(self) -> bool:
        return self._text.wavers

    def write(self, token: int) -> bool:
        return self._text.write(token)

    def release(self, last: bool) -> Written:
        self._pieces += self._text.release_pieces(last)
        started = perf_counter()
        if not last and (started < self._next_parse or self._read == len(self._pieces)):
            return Written("")
        with suppress(DecodeError):  # the last good parse stands
            unread, self._read = self._pieces[self._read :], len(self._pieces)
            self._parsed = self._chat.read(unread)
        if last:
            self._parsed = self._finish()
        elif (seconds := perf_counter() - started) > _CHEAP:
            self._next_parse = started + seconds / _SHARE
        return self._news(last)

    def _finish(self) -> Parsed:
        try:
            return self._chat.finish()
        except DecodeError:
            content, reasoning, calls = self._parsed
            if calls:
                return self._parsed
            # What fits no format is still the caller's: all after the last that was understood.
            raw, known = "".join(text for text, _ in self._pieces), content or reasoning
            return Parsed(content + (raw.partition(known)[2] if known else raw), reasoning, calls)

    def _news(self, last: bool) -> Written:
        sent, now = self._sent, self._parsed
        content, reasoning = (
            _grown(sent.content, now.content),
            _grown(sent.reasoning, now.reasoning),
        )
        calls, deltas = list(sent.calls), []
        for index, (given_id, name, arguments) in enumerate(now.calls):
            if index == len(calls):
                if not (arguments or last or index + 1 < len(now.calls)):
                    break  # its name may still grow
                calls.append([given_id or f"call_{secrets.token_hex(12)}", name, ""])
            call_id, name, before = calls[index]
            more = _grown(before, arguments or "{}")
            calls[index] = [call_id, name, before + more]
            if more:
                deltas.append(ToolCall(call_id, name, more, index))
        self._sent = Parsed(sent.content + content, sent.reasoning + reasoning, calls)
        return Written(content, reasoning, tuple(deltas), bool(calls), self._text.stop)


def _grown(before: str, now: str) -> str:
    """A later parse may trim white space that an earlier one let through."""
    return now[len(before) :]
