"""The input items of OpenAI's Responses, and the messages that they make."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from pydantic import model_validator

from pyllmtp.apis.requests.base import Format
from pyllmtp.apis.requests.fields import Fields, Json, ListOf, as_other
from pyllmtp.apis.requests.job import text_part
from pyllmtp.apis.requests.openai_tools import BUILT_IN, Tool, flat_name

_PART_TYPES = """input_text output_text reasoning_text summary_text text refusal input_image
input_file input_audio""".split()
_CALLS = "function_call", "custom_tool_call", "tool_search_call"
_RESULTS = "function_call_output", "custom_tool_call_output", "tool_search_output"
_SETTINGS = "additional_tools", "configuration_update"
_ITEM_TYPES = "message", "reasoning", "item_reference", *_CALLS, *_RESULTS, *_SETTINGS


class Text(Fields):
    unheeded = ("verbosity",)
    format: Format | None = None


class Reasoning(Fields):
    ignored = "context", "experimental", "generate_summary", "mode", "summary"
    effort: str | None = None


class Part(Fields):
    ignored = "annotations detail file_id format logprobs prompt_cache_breakpoint".split()
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    audio_url: str | None = None
    input_audio: Json | None = None
    file_url: str | None = None
    file_data: str | None = None
    filename: str | None = None
    other: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_a_known_type(cls, part: Any) -> Any:
        return as_other(part, _PART_TYPES)

    def plain(self) -> Json:
        match self.type:
            case "other" if self.other:
                return self.other
            case "input_image":
                return {"type": "image", "image": self.image_url}
            case "input_audio":
                return {"type": "audio", "audio": self.input_audio or self.audio_url}
            case "input_file":
                file = {"filename": self.filename, "file_data": self.file_data or self.file_url}
                return {"type": "file", "file": file}
        return text_part(self.text + self.refusal)


class Item(Fields):
    ignored = "async caller encrypted_content execution phase status".split()
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | ListOf[Part] | None = None
    summary: ListOf[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    output: str | ListOf[Part] = ""
    tools: ListOf[Tool] | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_a_known_type(cls, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind = item.get("type") or ("message" if item.keys() - {"id", "type"} else "item_reference")
        if kind in _ITEM_TYPES and not isinstance(item.get("tools"), dict):
            if isinstance(tools := item.get("tools"), list):  # a history is never refused
                tools = [
                    t for t in tools if not (isinstance(t, dict) and t.get("type") in BUILT_IN)
                ]
            return item | {"type": kind, "tools": tools}
        role = "assistant" if str(kind).endswith(("_call", "_request")) else "user"
        return {"role": role, "content": [item | {"type": kind}]}

    def listed(self, default_id: str) -> Json:
        """As the API lists a response's input."""
        fields: Json = self.model_dump(exclude_unset=True, exclude_none=True) | {"type": self.type}
        if self.type == "message":
            parts = fields.get("content", [])
            if isinstance(parts, str):
                parts = [
                    {"type": "output_text" if self.is_assistants else "input_text", "text": parts}
                ]
            fields |= {"role": self.role, "content": [part.get("other", part) for part in parts]}
        return {"id": default_id, "status": "completed"} | fields

    @property
    def is_providers(self) -> bool:
        """Whether it is of a type that we do not know, which is kept as its only part."""
        return isinstance(self.content, list) and any(part.other for part in self.content)

    @property
    def is_assistants(self) -> bool:
        return self.type in ("reasoning", *_CALLS) or (self.type, self.role) == (
            "message",
            "assistant",
        )


def messages_of(items: Iterable[Item]) -> list[Json]:
    """One turn of the assistant's arrives as several items."""
    messages: list[Json] = []
    said = (item for item in items if item.type not in _SETTINGS)
    for is_assistants, run in groupby(said, lambda item: item.is_assistants):
        turn = [*run]
        messages += [_answer(turn)] if is_assistants else map(_message, turn)
    return messages


def _message(item: Item) -> Json:
    if item.type in _RESULTS:
        found = ", ".join(tool.name for tool in item.tools or ())
        return {
            "role": "tool",
            "tool_call_id": item.call_id,
            "content": _parts(item.output) or found,
        }
    if item.type == "item_reference":  # to an item that is no longer stored
        return {"role": "user", "content": [{"type": item.type}]}
    return {"role": item.role, "content": item.content and _parts(item.content)}


def _answer(items: list[Item]) -> Json:
    thoughts = (item.content or item.summary for item in items if item.type == "reasoning")
    return {
        "role": "assistant",
        "content": [
            part for item in items if item.type == "message" for part in _parts(item.content)
        ],
        "reasoning": "".join(part.get("text", "") for parts in thoughts for part in _parts(parts)),
        "tool_calls": [_call(item) for item in items if item.type in _CALLS],
    }


def _call(item: Item) -> Json:
    name = flat_name(item.name or item.type.removesuffix("_call"), item.namespace)
    arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
    return {"id": item.call_id, "function": {"name": name, "arguments": arguments}}


def _parts(content: str | list[Part] | None) -> list[Json]:
    if isinstance(content, list):
        return [part.plain() for part in content]
    return [text_part(content)] if content else []
