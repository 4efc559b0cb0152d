"""One request on its way through the loop."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pyllmtp.llama import Floats
from pyllmtp.llama.sampler import Sampler
from pyllmtp.llama.vision import Picture
from pyllmtp.results import Chunk, FinishReason, Stats, TokenLogprob, ToolCall

Key = NDArray[np.int32]  # tokens, with each picture's signature in its place


class Written(NamedTuple):
    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    called: bool = False  # whether the answer so far calls a tool
    stop: str | None = None  # the stop string that ended it


class Writer(Protocol):
    @property
    def wavers(self) -> bool:
        """Whether the last token began what may become a stop string."""

    def write(self, token: int) -> bool:
        """Take one token, and say whether it ends the answer."""

    def release(self, last: bool) -> Written:
        """What is new, and no later token can change."""


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer. A picture has a token 0 for each position
    max_length: int
    sampler: Sampler
    writer: Writer
    n_max: int
    adaptive: bool
    top_logprobs: int | None = None
    reuse: bool = True  # what earlier requests left
    pictures: dict[int, Picture] = field(default_factory=dict)  # by first position
    openings: list[int] = field(default_factory=list)  # of answers, where a next turn may differ
    turns: list[int] = field(default_factory=list)  # other places where a prompt may change
    streamed: bool = True

    slot: int = 0
    cached: int = 0  # how many of the tokens are in the model's cache
    marks: set[int] = field(default_factory=set)  # where to pause for a checkpoint
    spare_marks: int = 0
    finish_reason: FinishReason | None = None
    error: BaseException | None = None
    cancelled: bool = False
    stats: Stats = field(default_factory=Stats)
    chunks: deque[Chunk] = field(default_factory=deque)
    _logprobs: list[TokenLogprob] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.stats.prompt_tokens = self.cells(self.prompt_length)

    @property
    def room(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def unread(self) -> int:
        """Tokens to prefill. The newest token always goes through a round."""
        return len(self.tokens) - 1 - self.cached

    @property
    def done(self) -> bool:
        return bool(self.finish_reason or self.error or self.cancelled)

    @property
    def must_pause(self) -> bool:
        return self.done or len(self.tokens) - 1 in self.marks

    def cells(self, position: int) -> int:
        """How much of the cache the tokens before `position` take."""
        pictures = (picture for start, picture in self.pictures.items() if start < position)
        return position + sum(picture.cells - len(picture.signature) for picture in pictures)

    def key(self) -> Key:
        key = np.array(self.tokens, np.int32)
        for start, picture in self.pictures.items():
            key[start : start + len(picture.signature)] = picture.signature
        return key

    def draw(self, logits: Floats) -> int:
        """Append the model's next token, and settle whether it is the last."""
        token = self.sampler.draw(logits, len(self.tokens))
        self.tokens.append(token)
        if self.top_logprobs is not None:
            self._logprobs.append(_logprob(logits, token, self.top_logprobs))
        if self.writer.write(token):
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"
        elif self.spare_marks and self.writer.wavers:  # the next prompt would lack a stop string
            self.marks.add(len(self.tokens) - 1)
            self.spare_marks -= 1
        return token

    def publish(self) -> None:
        """Hand the new tokens to the reader. The caches must be consistent by now."""
        new = self.tokens[self.prompt_length + self.stats.completion_tokens :]
        self.stats.completion_tokens += len(new)
        logprobs, self._logprobs = self._logprobs, []
        reason = self.finish_reason
        written = self.writer.release(last=reason is not None)
        self.chunks.append(
            Chunk(
                written.text,
                new,
                None if self.top_logprobs is None else logprobs,
                "tool_calls" if reason == "stop" and written.called else reason,
                self.stats if reason else None,
                written.reasoning,
                list(written.tool_calls),
                written.stop,
            )
        )


def _logprob(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    scores = shifted - np.log(np.exp(shifted).sum())
    top = np.argpartition(-scores, alternatives)[:alternatives].tolist()
    ranked = sorted(top, key=lambda i: (-scores[i], i))
    return TokenLogprob(token, float(scores[token]), {i: float(scores[i]) for i in ranked})
