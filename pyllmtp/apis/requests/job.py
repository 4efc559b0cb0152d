"""The job that every API's request becomes, and what the engine is then asked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from pyllmtp.apis.requests.fields import Json
from pyllmtp.cancellation import raise_if_cancelled
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.frontend.inputs import MixedPrompt, PromptInput
from pyllmtp.options import CHAT_ONLY, ChatOptions, RequestOptions, declared

MAX_ANSWERS = 256  # of one request
# Claude Code starts each system prompt with this line and varies it, which would defeat the cache.
# Some proxies join it to the next block with no line break.
_BILLING_LINE = re.compile(
    r"\Ax-anthropic-billing-header:(?:(?: ?[\w.-]+=[^;\s]*(?:;|$))+ *|.*)\n*", re.MULTILINE
)
_FOR_TEMPLATES = {*CHAT_ONLY, *declared(ChatOptions).keys() - declared(RequestOptions).keys()}


class Infill(NamedTuple):
    prefix: str
    suffix: str
    extra: list[Json]
    line: str = ""  # follows the prefix, and is tokenized apart so that the prefix stays cached


Prompt = str | list[int | str] | Infill


@dataclass
class GenerationJob:
    options: Json
    prompts: list[Prompt] = field(default_factory=list)
    messages: list[Json] | None = None  # if there are any, it is a chat
    tools: list[Json] = field(default_factory=list)
    thinking: bool | None = None
    thinks_unasked: bool = True
    n: int = 1  # answers to each prompt
    text_biases: list[tuple[str, float]] = field(default_factory=list)
    lora: Mapping[int, float] | None = None  # scales, by the adapter's index
    shows_prompts: bool = False  # whether the reply repeats them

    def __post_init__(self) -> None:
        if self.n * len(self.prompts) > MAX_ANSWERS:
            raise InvalidOptionError(f"A request may ask for {MAX_ANSWERS} answers. Split it.")

    def request(self, engine: Engine, defaults: Mapping[str, Any]) -> Json:
        """The keywords for the engine. The request's own override the server's defaults."""
        own = dict(self.options)
        if self.text_biases:
            own["logit_bias"] = dict(own.get("logit_bias", {}))
        for text, bias in self.text_biases:
            raise_if_cancelled()
            tokens = engine.tokenize(text, add_special=False, parse_special=False)
            own["logit_bias"].update(dict.fromkeys(tokens, bias))
        if self.lora is not None:
            own["lora_scales"] = lora_scales(engine, self.lora)
        if self.messages is None:
            return {k: v for k, v in defaults.items() if k not in _FOR_TEMPLATES} | own
        is_off = own.get("reasoning_effort") == "none"
        thinking = False if is_off else self.thinking
        variables = {
            **({} if self.thinks_unasked else {"enable_thinking": False}),
            **(defaults.get("chat_template_kwargs") or {}),
            **({} if thinking is None else {"enable_thinking": thinking}),
            **own.get("chat_template_kwargs", {}),
        }
        return {**defaults, **own, "chat_template_kwargs": variables}

    def engine_prompts(self, engine: Engine, request: Json) -> list[PromptInput]:
        return [_engine_prompt(engine, prompt, request) for prompt in self.prompts]

    @property
    def engine_messages(self) -> list[Json]:
        return _without_billing_line(self.messages or [])


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def lora_scales(engine: Engine, by_index: Mapping[int, float]) -> list[float]:
    """As in llama-server, an adapter that is not named is off."""
    if unknown := by_index.keys() - range(len(engine.lora)):
        raise InvalidOptionError(
            f"There is no LoRA adapter {min(unknown)}. GET /lora-adapters lists those of --lora."
        )
    return [by_index.get(index, 0.0) for index in range(len(engine.lora))]


def _engine_prompt(engine: Engine, prompt: Prompt, request: Json) -> PromptInput:
    if isinstance(prompt, Infill):
        prefix = [prompt.prefix, prompt.line]
        return engine.infill_prompt(prefix, prompt.suffix, extra=prompt.extra, **request)
    return prompt if isinstance(prompt, str) else MixedPrompt(prompt)


def prompt_text(engine: Engine, prompt: PromptInput) -> str:
    runs = groupby(
        [prompt] if isinstance(prompt, str) else prompt, lambda part: isinstance(part, str)
    )
    return "".join(
        "".join(map(str, run)) if is_text else engine.detokenize(map(int, run))
        for is_text, run in runs
    )


def _without_billing_line(messages: list[Json]) -> list[Json]:
    match messages:
        case [{"role": "system" | "developer", "content": str(text)} as first, *later]:
            parts: list[Json] = []
        case [
            {"role": "system" | "developer", "content": [{"text": str(text)}, *parts]} as first,
            *later,
        ]:
            pass
        case _:
            return messages
    rest, was_there = _BILLING_LINE.subn("", text)
    if not was_there:
        return messages
    content = [text_part(rest)] * bool(rest) + parts
    return [first | {"content": content}] * bool(content) + later
