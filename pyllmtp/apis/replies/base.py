"""An API's reply, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from pyllmtp.apis.requests.fields import Json
from pyllmtp.engine import Engine
from pyllmtp.results import Chunk, Completion, Stats, ToolCall


@dataclass
class Answering:
    """What a reply knows of its request. The lists have an entry for each answer."""

    engine: Engine
    model: str
    stats: Sequence[Stats]  # updated while the request runs
    n: int = 1  # answers to each prompt
    prompts: Sequence[str] = ()  # if the job shows them
    settings: Json = field(default_factory=dict)  # the request options that were given
    warnings: Sequence[str] = ()
    slots: dict[int, int] = field(default_factory=dict)
    created: int = field(default_factory=lambda: int(time.time()))
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def warned(self) -> Json:
        return {"warnings": [*self.warnings]} if self.warnings else {}

    def fills_context(self, index: int = 0) -> bool:
        stats = self.stats[index]
        return stats.prompt_tokens + stats.completion_tokens >= self.engine.n_ctx


class Reply:
    """Events that have a `type` are sent under that name. `index` says which answer is meant."""

    last_word = ""
    streams_overflow = False  # whether a stream tells of too long a prompt in events, with 200

    def __init__(self, about: Answering) -> None:
        self.about = about

    def whole(self, answers: list[Completion]) -> Json | list[Json]:
        raise NotImplementedError

    def start(self) -> Iterator[Json]:
        yield from ()

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        raise NotImplementedError

    def end(self) -> Iterator[Json]:
        yield from ()

    def keep_alive(self) -> Json | None:
        """None sends a comment line, which clients ignore."""
        return None

    def empty_event(self, index: int) -> Json:
        """An event that adds nothing to the answer, to carry a prefill's progress."""
        return self.keep_alive() or {}

    def failure(self, body: Json) -> Json:
        return body


def timings(stats: Stats) -> Json:
    """llama-server adds these to the replies of every API."""
    fields: Json = {"cache_n": stats.cached_tokens}
    for name, count, seconds in [
        ("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prompt_seconds),
        ("predicted", stats.completion_tokens, stats.decode_seconds),
    ]:
        fields |= {
            f"{name}_n": count,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / max(1, count),
            f"{name}_per_second": count / seconds if seconds else 0.0,
        }
    return fields | {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted}


def listing(entries: list[Json], has_more: bool = False) -> Json:
    """A page of a list, as both OpenAI and Anthropic give it."""
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    return {
        "object": "list",
        "data": entries,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }


def partial_arguments(text: str) -> Json:
    """Parse as much of a call's arguments as possible, since it may be cut off."""
    try:
        arguments: Any = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def encode_event(event: Json | None) -> str:
    if event is None:
        return ":\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    # Some clients split lines as Python does, at Unicode's separators too.
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n"


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None = None
    text: str = ""
    is_cut_off: bool = False


class Blocks:
    """An answer as a series of blocks that open, grow and close: for Messages and Responses."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, part: Chunk | Completion) -> Iterator[tuple[str, Block, str]]:
        news = [Block("reasoning", 0, None, part.reasoning), Block("text", 0, None, part.text)]
        for new in [*news, *(Block("call", 0, call, call.arguments) for call in part.tool_calls)]:
            last = self.all[-1] if self.all else None
            if not new.text or (last and last.call and not new.call and new.text.isspace()):
                continue
            if not last or _subject(last) != _subject(new):
                yield from [("close", last, "")] if last else ()
                self.all.append(last := Block(new.kind, len(self.all), new.call))
                yield "open", last, ""
            last.text += new.text
            yield "grow", last, new.text
        if part.finish_reason and self.all:
            last, reason = self.all[-1], part.finish_reason
            last.is_cut_off = reason == "length" or bool(last.call and reason != "tool_calls")
            yield "close", last, ""

    @classmethod
    def of(cls, answer: Completion) -> list[Block]:
        return [block for step, block, _ in cls().add(answer) if step == "close"]


def _subject(block: Block) -> str:
    return block.call.id if block.call else block.kind
