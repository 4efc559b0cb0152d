"""Splits a growing answer into reasoning, content and tool calls."""

import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter, thread_time

from pydantic_core import from_json

from pyllmtp.chat.sections import Sections
from pyllmtp.chat.text import TextDetokenizer
from pyllmtp.decode.request import OutputDelta
from pyllmtp.errors import DecodeError
from pyllmtp.llama.chat import NO_TOKEN, Chat, Parsed, Piece
from pyllmtp.results import ToolCall

# llama.cpp parses an answer from its start each time. Once a parse is no longer cheap, we wait
# between parses so that they take only a fixed share of the time.
_CHEAP_PARSE_SECONDS, _PARSE_TIME_SHARE = 0.0005, 0.01
_BREAK = secrets.token_hex(16)  # in a quoted tag, so that the parser does not know it


class ChatDetokenizer:
    def __init__(
        self, text: TextDetokenizer, sections: Sections, parsers: Sequence[Chat], streamed: bool
    ) -> None:
        """Of several `parsers`, the one that gets furthest counts."""
        self._text, self._chat = text, parsers[0]
        self._parses = {parser: parser.given for parser in parsers}
        self._sections = sections
        self._waiting = deque[Piece]()  # until it is known whether a tag in them is quoted
        self._pieces: list[Piece] = []
        self._n_chars = self._n_quoted = self._n_parsed = 0
        self._parsed = self._chat.given
        self._sent = self._parsed._replace(calls=[])  # a begun call is sent whole
        self._next_parse = 0.0 if streamed else float("inf")

    @property
    def partial_stop_match(self) -> bool:
        return self._text.partial_stop_match

    def push(self, token: int) -> bool:
        return self._text.push(token)

    def take_output(self, last: bool) -> OutputDelta:
        self._waiting += self._text.take_pieces(last)
        if last:
            self._sections.finish()
        self._release_pieces()
        # CPU time, so that a parse that another program held up does not look expensive.
        started, cpu_started = perf_counter(), thread_time()
        if not last and (started < self._next_parse or self._n_parsed == len(self._pieces)):
            return OutputDelta("")
        unread, self._n_parsed = self._pieces[self._n_parsed :], len(self._pieces)
        for parser in self._parses:
            with suppress(DecodeError):  # keep the last successful parse
                self._parses[parser] = parser.read(unread)
        self._chat, self._parsed = max(self._parses.items(), key=lambda item: _progress(item[1]))
        if last:
            self._parsed = self._finish()
        elif (seconds := thread_time() - cpu_started) > _CHEAP_PARSE_SECONDS:
            self._next_parse = started + seconds / _PARSE_TIME_SHARE
        return self._delta(last)

    def _release_pieces(self) -> None:
        quoted, undecided = self._sections.quoted, self._sections.undecided
        while self._waiting:
            text, token = self._waiting[0]
            end = self._n_chars + len(text)
            if undecided is not None and undecided < end:
                break
            while self._n_quoted < len(quoted) and quoted[self._n_quoted] < end:
                place = quoted[self._n_quoted] - end  # from the end, which stays where it is
                text, token = text[:place] + _BREAK + text[place:], NO_TOKEN
                self._n_quoted += 1
            self._waiting.popleft()
            self._pieces.append((text, token))
            self._n_chars = end

    def _finish(self) -> Parsed:
        try:
            return self._chat.finish()
        except DecodeError:
            content, reasoning, calls = self._parsed
            if calls:
                return self._parsed
            # The answer fits no format. Return the unparsed rest as content, so none is lost.
            raw, known = "".join(text for text, _ in self._pieces), content or reasoning
            return Parsed(content + (raw.partition(known)[2] if known else raw), reasoning, calls)

    def _delta(self, last: bool) -> OutputDelta:
        sent, now = self._sent, self._parsed
        content = _appended(sent.content, now.content.replace(_BREAK, ""))
        reasoning = _appended(sent.reasoning, now.reasoning.replace(_BREAK, ""))
        calls, deltas = list(sent.calls), []
        for index, (given_id, name, arguments) in enumerate(now.calls):
            if index == len(calls):
                if not (arguments or last or index + 1 < len(now.calls)):
                    break  # its name may still grow
                calls.append([given_id or f"call_{secrets.token_hex(12)}", name, ""])
            call_id, name, before = calls[index]
            more = _appended(before, arguments.replace(_BREAK, "") or "{}")
            calls[index] = [call_id, name, before + more]
            if more:
                deltas.append(ToolCall(call_id, name, more, index))
        self._sent = Parsed(sent.content + content, sent.reasoning + reasoning, calls)
        ends_in_call = last and bool(calls) and _is_json(calls[-1][2])
        ending = ends_in_call, self._text.stop, self._text.is_at_limit
        return OutputDelta(content, reasoning, tuple(deltas), *ending)


def _progress(parsed: Parsed) -> tuple[int, int, int]:
    return len(parsed.calls), len(parsed.content), len(parsed.reasoning)


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True


def _appended(before: str, now: str) -> str:
    """`now` may be the shorter, since a later parse can trim white space that was already sent."""
    return now[len(before) :]
