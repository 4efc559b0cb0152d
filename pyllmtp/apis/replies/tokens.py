"""An answer's tokens as replies show them, with the part of the text that each one makes."""

import codecs
from collections import deque
from itertools import zip_longest
from math import exp
from typing import Literal, NamedTuple

from pyllmtp.apis.requests.fields import Json
from pyllmtp.engine import Engine
from pyllmtp.results import Chunk, Completion, TokenLogprob

Section = Literal["reasoning", "content"]


class Token(NamedTuple):
    text: str  # a character that spans several tokens belongs to the last of them
    data: bytes
    logprob: TokenLogprob | None
    source: str
    section: Section = "content"

    def trimmed_to(self, text: str) -> "Token":
        return self if text == self.text else self._replace(text=text, data=text.encode())


class TokenAligner:
    """Leaves out tags, tool calls and stop strings, so that the tokens join to exactly the text."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending: deque[Token] = deque()  # text can come some chunks after its tokens
        self._section: Section = "content"
        self._unmatched, self._is_at_start = "", True

    def add(self, part: Chunk | Completion) -> list[Token]:
        sources = part.sources if isinstance(part, Chunk) else ()
        pieces = self._engine.token_bytes(part.token_ids)
        for data, logprob, source in zip_longest(pieces, part.logprobs or (), sources):
            self._pending.append(Token(self._decoder.decode(data), data, logprob, source or ""))
        if part.finish_reason and self._pending:  # it may end inside a character
            last = self._pending[-1]
            self._pending[-1] = last._replace(text=last.text + self._decoder.decode(b"", True))
        tokens = self._match("reasoning", part.reasoning) + self._match("content", part.text)
        return tokens + self._end_section() if part.finish_reason else tokens

    def _match(self, section: Section, text: str) -> list[Token]:
        if not text:
            return []
        tokens = self._end_section() if section != self._section else []
        self._section, self._unmatched = section, self._unmatched + text
        start = 0
        while start < len(self._unmatched) and self._pending:
            token = self._pending[0]
            if self._is_at_start and not self._unmatched.startswith(token.text):
                token = token.trimmed_to(token.text.lstrip() or token.text)  # as the parser does
            if self._unmatched.startswith(token.text, start):
                tokens.append(token._replace(section=section))
                start, self._is_at_start = start + len(token.text), False
            elif token.text.startswith(self._unmatched[start : start + len(token.text)]):
                self._pending[0] = token  # the rest of its text may still come
                break
            self._pending.popleft()
        self._unmatched = self._unmatched[start:]
        return tokens

    def _end_section(self) -> list[Token]:
        text, self._unmatched, self._is_at_start = self._unmatched, "", True
        if not (text and self._pending):
            return []
        return [self._pending.popleft().trimmed_to(text)._replace(section=self._section)]


def logprob_entries(engine: Engine, tokens: list[Token]) -> list[Json]:
    """In OpenAI's form."""
    return [
        _entry(token.logprob.token_id, token.data, token.logprob.logprob)
        | {"token": token.text, "top_logprobs": _entries(engine, token.logprob.top)}
        for token in tokens
        if token.logprob
    ]


def probability_entries(
    engine: Engine, logprobs: list[TokenLogprob], is_linear: bool
) -> list[Json]:
    """In llama-server's form, which has every token."""

    def shown(entry: Json) -> Json:
        if is_linear:
            entry["prob"] = exp(entry.pop("logprob"))
        return entry

    top_name = "top_probs" if is_linear else "top_logprobs"
    return [
        shown(_entries(engine, {p.token_id: p.logprob})[0])
        | {top_name: [*map(shown, _entries(engine, p.top))]}
        for p in logprobs
    ]


def _entries(engine: Engine, scores: dict[int, float]) -> list[Json]:
    return [*map(_entry, scores, engine.token_bytes(scores), scores.values())]


def _entry(token: int, data: bytes, logprob: float) -> Json:
    text, logprob = data.decode(errors="replace"), max(logprob, -9999.0)  # JSON has no infinity
    return {"id": token, "token": text, "bytes": [*data], "logprob": logprob}
