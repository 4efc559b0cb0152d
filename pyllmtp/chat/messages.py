"""Checks messages and tools in OpenAI's form, and reduces them to plain JSON."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from pyllmtp.cancellation import raise_if_cancelled
from pyllmtp.chat.media import document_text, file_bytes
from pyllmtp.chat.placeholders import call_as_text, note, part_as_text
from pyllmtp.chat.python_types import function_as_tool
from pyllmtp.errors import InvalidOptionError
from pyllmtp.grammar.limits import checked_json
from pyllmtp.notices import ReplyWarnings
from pyllmtp.results import ToolCall

Message = Mapping[str, Any]
Json = dict[str, Any]

MAX_MESSAGES, MAX_TOOLS = 8192, 1024
_ROLES = "system", "developer", "user", "assistant", "tool", "function"
_OUR_ROLES = {"developer": "system", "function": "tool"}
SCHEMA_FIELDS = "parameters", "input_schema", "inputSchema"  # OpenAI's, Anthropic's and MCP's
_MARKER = secrets.token_hex(16)
MEDIA_MARKER = re.compile(f"{_MARKER}-([0-9]+)-")  # it holds an index into the media


class Media(NamedTuple):
    kind: str  # "image", "audio" or "video"
    source: object  # bytes, a Path or a data URL
    is_new: bool  # it is in the user's newest message, so its sender can still correct it


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Json
    is_checked: bool = True  # false if the client validates the arguments itself

    def to_openai(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": fields}


class CleanMessages:
    """Each message's content is one string, with a MEDIA_MARKER in place of each medium."""

    def __init__(self, messages: Iterable[Message], warnings: ReplyWarnings, salt: str) -> None:
        """`salt` keeps apart the documents that are remembered for different callers."""
        if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
            raise InvalidOptionError(
                'messages must be a list like [{"role": "user", "content": "Hi"}].'
            )
        if not (given := list(messages)):
            raise InvalidOptionError("messages is empty. Give at least one.")
        if len(given) > MAX_MESSAGES:
            raise InvalidOptionError(f"A chat may have {MAX_MESSAGES} messages. Send fewer.")
        self._warnings, self._salt = warnings, salt
        self.messages: list[Json] = []
        self.media: list[Media] = []
        newest = _newest_question(given)
        for i, message in enumerate(given):
            try:
                self.messages.append(self._message(message, is_new=i == newest))
            except InvalidOptionError as error:
                raise InvalidOptionError(f"Message {i}: {error}") from None

    def _message(self, message: object, is_new: bool) -> Json:
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise InvalidOptionError(f"it needs a role from {_ROLES}, and is {message!r:.80}.")
        role, content = _OUR_ROLES.get(message["role"], message["role"]), message.get("content")
        if content is None and is_new:
            raise InvalidOptionError("it has no content.")
        if not isinstance(content, str | Sequence | None) or isinstance(content, bytes):
            raise InvalidOptionError("its content must be text, or a list of parts.")
        parts = [
            self._part(p, is_new)
            for p in ([content] if isinstance(content, str) else content or ())
        ]
        if not any(parts) and message.get("audio"):
            parts = [self._left_out("An answer in audio", "it is not stored", is_new)]
        reasoning = _text(message, "reasoning_content") or _text(message, "reasoning")
        calls = _calls(message.get("tool_calls") or []) + _calls(
            [*filter(None, [message.get("function_call")])]
        )
        more = [_text(message, "refusal")]
        if role != "assistant":  # a template shows these two only for that role
            more += [reasoning, *(call_as_text(call["function"]) for call in calls)]
            reasoning, calls = "", []
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        optional |= {name: _text(message, name) for name in ("name", "tool_call_id")}
        required = {"role": role, "content": _joined([*filter(None, parts + more)])}
        return required | {name: value for name, value in optional.items() if value}

    def _part(self, part: object, is_new: bool) -> str:
        match part:
            case str(text) | {"refusal": str(text)}:
                return text
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return text
            case {"type": "image_url", "image_url": {"url": image} | image} | {
                "type": "image",
                "image": image,
            }:
                return self._marker(Media("image", image, is_new))
            case {"type": "input_audio", "input_audio": source} | {
                "type": "audio",
                "audio": source,
            }:
                return self._marker(Media("audio", _data_of(source), is_new))
            case {"type": "input_video" | "video_url" | "video" as key, **rest} if key in rest:
                return self._marker(Media("video", _data_of(rest[key]), is_new))
            case {"type": "file", "file": Mapping() as file}:
                return self._document(file, is_new)
            case {"type": str(kind)} if not is_new:
                self._warnings.add(f"The model sees only the text in each {kind!r:.60}.")
                return part_as_text(checked_json(part, f"A part of type {kind!r:.60}"))
        raise InvalidOptionError(
            f"a part must be of type text, image_url, input_audio, input_video or file, "
            f"with a field of that name, not {part!r:.80}."
        )

    def _marker(self, media: Media) -> str:
        self.media.append(media)
        return f"{_MARKER}-{len(self.media) - 1}-"

    def _document(self, file: Mapping[str, Any], is_new: bool) -> str:
        name, data = _text(file, "filename"), _data_of(file.get("file_data"))
        if isinstance(data, str) and data.startswith("data:image/"):
            return self._part({"type": "image", "image": data}, is_new)
        try:
            text = document_text(file_bytes(data), self._salt)
        except InvalidOptionError as error:
            what = f"The document {name!r:.80}" if name else "A document"
            return self._left_out(what, error, is_new)
        raise_if_cancelled()
        return f"{name}:\n{text}" if name else text

    def _left_out(self, what: str, reason: object, is_new: bool) -> str:
        """A client resends old messages with every request, so a refusal would end the chat."""
        if is_new:
            raise InvalidOptionError(f"{what} cannot be used: {reason}")
        self._warnings.add(f"The model sees this in a message: {note(what, reason)}")
        return note(what, reason)


def clean_tools(tools: Iterable[object] | None) -> list[Tool]:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable | None):
        raise InvalidOptionError("tools must be a list.")
    if len(given := list(tools or ())) > MAX_TOOLS:
        raise InvalidOptionError(f"A request may have {MAX_TOOLS} tools. Send fewer.")
    by_name: dict[str, Tool] = {}
    for tool in (_tool(function_as_tool(each) if callable(each) else each) for each in given):
        if by_name.setdefault(tool.name, tool) != tool:
            raise InvalidOptionError(f"Two tools are named {tool.name!r:.60}. Rename one.")
    return [*by_name.values()]


def _tool(tool: object) -> Tool:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not (name := _text(function, "name")):
        raise InvalidOptionError(
            'A tool must be like {"type": "function", "function": {"name": ..., '
            f'"parameters": {{...}}}}}}, not {tool!r:.80}.'
        )
    parameters = next(filter(None, map(function.get, SCHEMA_FIELDS)), None)
    if not isinstance(parameters, Mapping | None):
        raise InvalidOptionError(f"The parameters of {name} must be a JSON schema.")
    schema = checked_json(
        parameters or {"type": "object", "properties": {}}, f"The schema of {name}"
    )
    return Tool(name, _text(function, "description"), schema, function.get("strict") is not False)


def _newest_question(messages: Sequence[object]) -> int | None:
    """The index of the user's last message, unless a tool loop has begun since."""
    for i, message in reversed([*enumerate(messages)]):
        role = message.get("role") if isinstance(message, Mapping) else None
        if role == "user":
            return i
        if role in ("tool", "function"):
            break
    return None


def _data_of(source: object) -> object:
    """OpenAI wraps a file in an object, and may give its base64 with no data URL around it."""
    if isinstance(source, Mapping):
        source = source.get("data") or source.get("url")
    return f"data:;base64,{source}" if isinstance(source, str) and ":" not in source else source


def _joined(parts: list[str]) -> str:
    """Texts go on lines of their own, as in llama-server. An image brings its own markers."""
    texts = [False, *(not part.startswith(_MARKER) for part in parts)]
    return "".join("\n" * (texts[i] and texts[i + 1]) + part for i, part in enumerate(parts))


def _calls(calls: object) -> list[Json]:
    if not isinstance(calls, list | tuple):
        raise InvalidOptionError("its tool_calls must be a list.")
    return [_call(call.to_openai() if isinstance(call, ToolCall) else call) for call in calls]


def _call(call: Any) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise InvalidOptionError(f"a tool call needs a function with a name, and is {call!r:.80}.")
    name, arguments = _text(function, "name"), function.get("arguments") or {}
    if isinstance(arguments, str):
        # Tolerate broken JSON: an agent resends a truncated call in every later request.
        with suppress(ValueError):
            arguments = checked_json(from_json(arguments), "A call's arguments")
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    checked = {"name": name, "arguments": checked_json(arguments, "A call's arguments")}
    return {"type": "function", "id": _text(call, "id"), "function": checked}


def _text(holder: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := holder.get(name), str | None):
        raise InvalidOptionError(f"{name} must be text, not {value!r:.60}.")
    return value or ""
