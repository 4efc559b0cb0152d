"""One request on its way through the loop."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pyllmtp.llama import Floats
from pyllmtp.llama.sampler import Sampler
from pyllmtp.results import Chunk, FinishReason, Stats, TokenLogprob


class Writer(Protocol):
    def write(self, token: int) -> bool:
        """Take one token, and say whether it ends the answer."""

    def release(self, last: bool) -> str:
        """The new text that no later token can change."""


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer
    max_length: int
    sampler: Sampler
    writer: Writer
    n_max: int
    adaptive: bool
    top_logprobs: int | None = None
    reuse: bool = True  # what earlier requests left

    slot: int = 0
    cached: int = 0  # how many of the tokens are in the model's cache
    finish_reason: FinishReason | None = None
    error: BaseException | None = None
    cancelled: bool = False
    stats: Stats = field(default_factory=Stats)
    chunks: deque[Chunk] = field(default_factory=deque)
    _logprobs: list[TokenLogprob] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stats.prompt_tokens = len(self.tokens)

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
        return token

    def publish(self) -> None:
        """Hand the new tokens to the reader. The caches must be consistent by now."""
        new = self.tokens[self.stats.prompt_tokens + self.stats.completion_tokens :]
        self.stats.completion_tokens += len(new)
        logprobs, self._logprobs = self._logprobs, []
        last = self.finish_reason is not None
        self.chunks.append(
            Chunk(
                self.writer.release(last),
                new,
                None if self.top_logprobs is None else logprobs,
                self.finish_reason,
                self.stats if last else None,
            )
        )


def _logprob(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    scores = shifted - np.log(np.exp(shifted).sum())
    top = np.argpartition(-scores, alternatives)[:alternatives].tolist()
    ranked = sorted(top, key=lambda i: (-scores[i], i))
    return TokenLogprob(token, float(scores[token]), {i: float(scores[i]) for i in ranked})
