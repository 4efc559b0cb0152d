"""OpenAI's Responses."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import ClassVar, Literal

from pyllmtp.apis.requests.base import Body
from pyllmtp.apis.requests.fields import Json, ListOf, Refusal
from pyllmtp.apis.requests.job import GenerationJob
from pyllmtp.apis.requests.openai import NO_MODERATION, PROVIDERS_FIELDS
from pyllmtp.apis.requests.openai_tools import Tool, ToolSet
from pyllmtp.apis.requests.responses_input import Item, Reasoning, Text, messages_of


class ResponsesBody(Body):
    ignored: ClassVar[Collection[str]] = [
        *Body.ignored,
        *PROVIDERS_FIELDS,
        *"""access_programs background_options client_metadata image max_tool_calls
        storage_routing stream_options truncation""".split(),
    ]
    unheeded = ("context_management",)
    refused: ClassVar[Mapping[str, Refusal]] = {
        **Body.refused,
        "background": Refusal("Wait for the reply, or stream it."),
        "conversation": Refusal("Use previous_response_id, or send the whole history as input."),
        "moderation": NO_MODERATION,
        "prompt": Refusal("Send its text as instructions.", lambda v: not isinstance(v, dict)),
    }
    n: Literal[1] | None = None
    input: str | ListOf[Item]
    instructions: str | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: ListOf[str] | None = None
    top_logprobs: int | None = None
    metadata: Json | None = None

    @property
    def items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools or (), (tool for item in self.items for tool in item.tools or ()))

    def job(self) -> GenerationJob:
        latest_first: list[Item | ResponsesBody] = [*reversed(self.items), self]
        shape = next((s.text.format for s in latest_first if s.text and s.text.format), None)
        efforts = (s.reasoning.effort for s in latest_first if s.reasoning and s.reasoning.effort)
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        ends_in_message = bool(self.items) and self.items[-1].type in ("message", "reasoning")
        ends_in_message = ends_in_message and not self.items[-1].is_providers
        options = {
            "json_schema": shape and shape.schema_of_answer(),
            "tool_choice": self.tool_set.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": next(efforts, None),
            "logprobs": (self.top_logprobs or 0) if has_logprobs else None,
            "continue_final_message": None if ends_in_message else False,
        }
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = system + messages_of(self.items)
        return self._job(options, messages=messages, tools=self.tool_set.functions)
