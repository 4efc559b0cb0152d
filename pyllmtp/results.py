"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else 0.0


@dataclass
class Stats:
    """Counts and times of one request. A round is one pass of the model over its drafts."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    accepted_per_position: list[int] = field(default_factory=list)

    @property
    def prompt_tps(self) -> float:
        # The prompt's last token is decoded by the first round.
        return _ratio(self.prompt_tokens - self.cached_tokens - 1, self.prompt_seconds)

    @property
    def decode_tps(self) -> float:
        return _ratio(self.completion_tokens, self.decode_seconds)

    @property
    def acceptance_rate(self) -> float:
        return _ratio(self.accepted, self.drafted)

    @property
    def acceptance_length(self) -> float:
        """Tokens a round, counting the model's own."""
        return _ratio(self.rounds + self.accepted, self.rounds)

    def count_round(self, drafted: int, accepted: int) -> None:
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted
        self.accepted_per_position += [0] * (drafted - len(self.accepted_per_position))
        for position in range(accepted):
            self.accepted_per_position[position] += 1


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability before any sampling setting, and those of the likeliest tokens."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class Chunk:
    """The output of one round. Only the last chunk has `finish_reason` and `stats`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    stats: Stats | None = None


@dataclass(frozen=True)
class Completion:
    """A whole answer. `token_ids` includes the token that ended it; `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprob] | None = None
