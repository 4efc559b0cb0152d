"""Anthropic's Messages."""

import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from pydantic import ValidationInfo, model_validator

from pyllmtp.apis.requests.base import Body, Format
from pyllmtp.apis.requests.fields import Fields, Json, ListOf, Refusal, as_other, only_one, warn
from pyllmtp.apis.requests.job import GenerationJob, text_part

_BLOCK_TYPES = """text image document search_result compaction thinking redacted_thinking tool_use
tool_result""".split()
# The client runs these, but only Anthropic's models know their arguments.
_BUILT_IN_TOOLS = "bash_", "text_editor_", "computer_", "memory_", "browser_"
_NOT_STORED = Refusal("Nothing is stored here. Send the whole history as messages.")


class Source(Fields):
    ignored = "media_type", "file_id"
    type: str
    data: str = ""
    url: str = ""
    content: "str | ListOf[Block] | None" = None

    @property
    def data_url(self) -> str:
        return f"data:;base64,{self.data}" if self.type == "base64" else self.url or "file:"


class Block(Fields):
    ignored = "cache_control caller data encrypted_content signature status toolset_name".split()
    unheeded = "citations", "tool_changes", "transformations"
    type: str
    text: str = ""
    thinking: str = ""
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    is_error: bool | None = None
    content: "str | ListOf[Block] | None" = None
    other: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_a_known_type(cls, block: Any) -> Any:
        return as_other(block, _BLOCK_TYPES)

    def parts(self) -> list[Json]:
        source = self.source if isinstance(self.source, Source) else Source(type="url")
        headings = self.title, self.context, self.source
        parts = [text_part(line) for line in headings if line and isinstance(line, str)]
        match self.type:
            case "text":
                return [text_part(self.text)]
            case "other" if self.other:
                return [self.other]
            case "image":
                return [{"type": "image", "image": source.data_url}]
            case "document" if source.type == "text":
                return [*parts, text_part(source.data)]
            case "document" if source.type != "content":
                return [*parts, {"type": "file", "file": {"file_data": source.data_url}}]
            case "document" | "search_result" | "compaction":
                return parts + _parts(source.content or self.content)
        return []


class OutputConfig(Fields):
    unheeded = ("task_budget",)
    format: Format | None = None
    effort: str | None = None


class Message(Fields):
    unheeded = ("clear_at",)
    role: Literal["system", "user", "assistant"]
    content: str | ListOf[Block] = ""
    output_config: OutputConfig | None = None


class Tool(Fields):
    ignored = "allowed_callers", "cache_control", "defer_loading", "eager_input_streaming"
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: ListOf[Json] | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_the_clients(cls, tool: Any, info: ValidationInfo) -> Any:
        if not isinstance(tool, dict) or "input_schema" in tool:
            return tool
        if (kind := str(tool.get("type") or "custom")).startswith(_BUILT_IN_TOOLS):
            raise ValueError(f"the built-in tool {kind} is not supported. Give it an input_schema")
        if kind == "custom":
            return tool
        warn(info, f"Ignoring the tool {kind!r:.60}, which only its provider can run.")
        return {"type": "hosted"}

    def function(self) -> Json:
        examples = (
            f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples or ()
        )
        description = "\n".join(filter(None, [self.description, *examples]))
        fields = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"function": fields | {"strict": self.strict}}


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    ignored = "display", "block_binding"
    type: str
    budget_tokens: int | None = None


class MessagesBody(Body):
    ignored: ClassVar[Collection[str]] = [
        *Body.ignored,
        *"""betas billing_policy cache_control diagnostics fallback_credit_token
        fallbacks inference_geo metadata server_timeout_minutes service_tier speed user_profile_id
        workspace_id""".split(),
    ]
    unheeded = ("context_management",)
    refused: ClassVar[Mapping[str, Refusal]] = {
        **Body.refused,
        "container": Refusal("This server runs no code."),
        "mcp_servers": Refusal("This server connects to no other. Give the tools themselves."),
        "compaction": Refusal("Ask for a summary in a message."),
        "thread": _NOT_STORED,
        "resumption": _NOT_STORED._replace(is_neutral=lambda v: v == {"type": "disabled"}),
    }
    n: Literal[1] | None = None
    messages: ListOf[Message]
    system: str | ListOf[Block] | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None

    def job(self) -> GenerationJob:
        choice = self.tool_choice or ToolChoice()
        configs = [c for c in (self.output_config, *(m.output_config for m in self.messages)) if c]
        shape = next((c.format for c in reversed(configs) if c.format), None)
        shape = only_one("output formats", shape, self.output_format)
        ours: Json = {"any": "required", "tool": {"function": {"name": choice.name}}}
        options = {
            "json_schema": shape and shape.schema_of_answer(),
            "tool_choice": ours.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": next((c.effort for c in reversed(configs) if c.effort), None),
        }
        system = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        return self._job(
            options,
            messages=system + [message for turn in self.messages for message in _messages(turn)],
            tools=[tool.function() for tool in self.tools or () if tool.type != "hosted"],
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            thinks_unasked=False,
        )


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content or []


def _parts(content: str | list[Block] | None) -> list[Json]:
    return [part for block in _blocks(content) for part in block.parts()]


def _messages(turn: Message) -> list[Json]:
    blocks = _blocks(turn.content)
    results: list[Json] = [
        {
            "role": "tool",
            "tool_call_id": block.tool_use_id,
            "content": [text_part("Error:")] * bool(block.is_error) + _parts(block.content),
        }
        for block in blocks
        if block.type == "tool_result"
    ]
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if block.type == "tool_use"
    ]
    rest = {"reasoning": "".join(block.thinking for block in blocks), "tool_calls": calls}
    if results:
        # Agents put reminders beside tool results. As a user message they would end the tool loop:
        # the template would drop the loop's reasoning, and the cached prefix would no longer match.
        results[-1] |= rest | {"content": results[-1]["content"] + _parts(blocks)}
        return results
    if turn.role == "system" and not turn.content:  # it only changes a setting
        return []
    return [{"role": turn.role, "content": _parts(blocks)} | rest]
