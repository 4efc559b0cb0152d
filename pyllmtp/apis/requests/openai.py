"""OpenAI's chat completions, and its plain completions."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from pyllmtp.apis.requests.base import Body, Format
from pyllmtp.apis.requests.fields import Fields, Json, ListOf, Refusal, as_other
from pyllmtp.apis.requests.job import GenerationJob, Infill, Prompt, text_part
from pyllmtp.apis.requests.llama import Prompts
from pyllmtp.apis.requests.openai_tools import Tool, ToolSet
from pyllmtp.errors import InvalidOptionError

# These concern OpenAI's accounts, storage and caches.
PROVIDERS_FIELDS = """metadata prompt_cache_key prompt_cache_options prompt_cache_retention
safety_identifier service_tier user""".split()
NO_MODERATION = Refusal("This server has no moderation model.")
_PART_TYPES = "text refusal image_url image input_audio input_video video_url file".split()
_ONLY_TEXT = "The model writes only text."


class StreamOptions(Fields):
    ignored = "include_obfuscation", "continuous_usage_stats"
    include_usage: bool | None = False


class OpenAIBody(Body):
    ignored: ClassVar[Collection[str]] = [*Body.ignored, *PROVIDERS_FIELDS]
    response_format: Format | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    verbose: bool | None = None

    def _job(self, options: Json, **fields: Any) -> GenerationJob:
        schema = self.response_format and self.response_format.schema_of_answer()
        fields.setdefault("shows_prompts", self.verbose)
        return super()._job(options | {"json_schema": schema}, **fields)


class File(Fields):
    ignored = "detail", "format", "file_id"
    url: str | None = None
    data: str | None = None
    file_data: str | None = None
    filename: str | None = None


class Part(Fields):
    ignored = "cache_control", "prompt_cache_breakpoint"
    type: str
    text: str | None = None
    refusal: str | None = None
    image: str | None = None
    image_url: str | File | None = None
    input_audio: str | File | None = None
    input_video: str | File | None = None
    video_url: str | File | None = None
    file: File | None = None
    other: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_a_known_type(cls, part: Any) -> Any:
        return text_part(part) if isinstance(part, str) else as_other(part, _PART_TYPES)


class Message(Fields):
    """The engine checks the rest."""

    ignored = "annotations", "cache_control", "parsed"
    unheeded = ("reasoning_details",)
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ListOf[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: Json | None = None
    tool_call_id: str | None = None
    tool_calls: ListOf[Json] | None = None
    function_call: Json | None = None

    def plain(self) -> Json:
        calls = [*map(_as_function_call, self.tool_calls or ())]
        fields = self.model_dump(exclude_none=True, exclude={"tool_calls"}) | {"tool_calls": calls}
        if isinstance(self.content, list):
            fields["content"] = [
                p["other"] if p["type"] == "other" else p for p in fields["content"]
            ]
        return fields


class ChatBody(OpenAIBody):
    ignored: ClassVar[Collection[str]] = [*OpenAIBody.ignored, "store"]
    unheeded = ("verbosity",)
    refused: ClassVar[Mapping[str, Refusal]] = {
        **Body.refused,
        "audio": Refusal(_ONLY_TEXT),
        "modalities": Refusal(_ONLY_TEXT, lambda value: value in ([], ["text"])),
        "moderation": NO_MODERATION,
        "web_search_options": Refusal("Give the model a search function.", lambda _: False),
        "chat_template": Refusal("Give it to the server, as --chat-template."),
        "documents": Refusal("Send them as parts of a message."),
        "generation_prompt": Refusal("End the messages with one of the assistant's."),
        "parse_tool_calls": Refusal("Use /apply-template and /completion.", bool),
    }
    messages: ListOf[Message]
    tools: ListOf[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: ListOf[Tool] | None = None  # the older form of the three fields above
    function_call: Literal["auto", "none"] | Json | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    enable_thinking: bool | None = None
    return_drafts: bool | None = None

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet([*(self.tools or ()), *(self.functions or ())])

    def job(self) -> GenerationJob:
        if self.stream and any(tool.type == "custom" for tool in self.tools or ()):
            raise InvalidOptionError(
                "A stream of chat completions has no form for a custom tool's call. Use "
                "/v1/responses, or a function."
            )
        if (continues := self.continue_final_message) and self.add_generation_prompt:
            raise InvalidOptionError(
                "continue_final_message goes on with the last message, and add_generation_prompt "
                "starts a new one. Set only one of them."
            )
        options = {
            "logprobs": (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None,
            "tool_choice": self.tool_set.choice(self.tool_choice or self.function_call),
            "parallel_tool_calls": False if self.functions else self.parallel_tool_calls,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": None if continues is None else bool(continues),
        }
        messages, tools = [message.plain() for message in self.messages], self.tool_set.functions
        return self._job(options, messages=messages, tools=tools, thinking=self.enable_thinking)


class TextBody(OpenAIBody):
    prompt: Prompts
    suffix: str | None = None
    logprobs: int | None = None

    def job(self) -> GenerationJob:
        if self.echo and self.logprobs is not None:
            raise InvalidOptionError(
                "echo with logprobs is not supported, since a prompt's tokens have no "
                "log-probabilities here. Leave one of them out."
            )
        prompts: list[Prompt] = [*self.prompt]
        if self.suffix:
            if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise InvalidOptionError("suffix needs a prompt in text, and no echo.")
            prompts = [Infill(str(prompt), self.suffix, []) for prompt in prompts]
        shows_prompts = self.echo or self.verbose
        return self._job({"logprobs": self.logprobs}, prompts=prompts, shows_prompts=shows_prompts)


def _as_function_call(call: Json) -> Json:
    if not isinstance(custom := call.get("custom"), dict):
        return call
    function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    return {"id": call.get("id"), "function": function}
