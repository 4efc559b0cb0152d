"""What a request gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

FinishReason = Literal["stop", "length", "tool_calls"]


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
    rounds_per_depth: list[int] = field(default_factory=list)
    # By the name of the draft source, such as "head", "lookup" or "prediction".
    drafted_by_source: dict[str, int] = field(default_factory=dict)
    accepted_by_source: dict[str, int] = field(default_factory=dict)
    # Parts of `decode_seconds`. The rest is sampling, checkpoints and bookkeeping.
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    rollback_seconds: float = 0.0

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

    def count_round(self, sources: list[str], accepted: int) -> None:
        """`sources` names the source of each draft token that was verified."""
        drafted = len(sources)
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted
        self.completion_tokens += accepted + 1
        if drafted >= len(self.rounds_per_depth):
            self.accepted_per_position += [0] * (drafted - len(self.accepted_per_position))
            self.rounds_per_depth += [0] * (drafted + 1 - len(self.rounds_per_depth))
        self.rounds_per_depth[drafted] += 1
        for position in range(accepted):
            self.accepted_per_position[position] += 1
        for name in dict.fromkeys(sources):
            n_drafted, n_kept = sources.count(name), sources[:accepted].count(name)
            self.drafted_by_source[name] = self.drafted_by_source.get(name, 0) + n_drafted
            self.accepted_by_source[name] = self.accepted_by_source.get(name, 0) + n_kept


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability before any sampling setting, and those of the likeliest tokens."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is JSON text. In a chunk it is the next part of the call with that `index`."""

    id: str
    name: str
    arguments: str
    index: int = 0

    def to_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Chunk:
    """The output of one round. Only the last has the fields that tell of the whole answer."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    stats: Stats | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop: str | None = None
    # For each token, the source that drafted it, or "" for the model's own.
    sources: list[str] = field(default_factory=list)
    drafted: int = 0  # draft tokens that were verified, kept or not
    warnings: list[str] = field(default_factory=list)
    parsed: Any = None


@dataclass(frozen=True)
class Completion:
    """A whole answer. `token_ids` includes the token that ended it; `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop: str | None = None  # the stop string that ended it
    warnings: list[str] = field(default_factory=list)  # of input that was not used as given
    parsed: Any = None  # if `json_schema` was a pydantic class, and the answer is whole JSON

    @classmethod
    def of(cls, stream: Iterable[Chunk]) -> Self:
        """The sum of all the chunks of one stream."""
        chunks, calls = list(stream), dict[int, ToolCall]()
        for part in (call for chunk in chunks for call in chunk.tool_calls):
            before = calls[part.index].arguments if part.index in calls else ""
            calls[part.index] = replace(part, arguments=before + part.arguments)
        last = chunks[-1]
        assert last.finish_reason and last.stats
        return cls(
            "".join(chunk.text for chunk in chunks),
            [token for chunk in chunks for token in chunk.token_ids],
            last.finish_reason,
            last.stats,
            None if last.logprobs is None else [p for c in chunks for p in c.logprobs or ()],
            "".join(chunk.reasoning for chunk in chunks),
            list(calls.values()),
            last.stop,
            last.warnings,
            last.parsed,
        )

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message for the next `chat`."""
        calls = [call.to_openai() for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            k: v for k, v in optional.items() if v
        }


@dataclass(frozen=True)
class RenderedChat:
    """A chat's prompt. An image counts in `prompt_tokens`, and has only zeros in `token_ids`."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    """`stats` are those of the request that is running in it, if there is one."""

    id: int
    n_tokens: int
    stats: Stats | None
