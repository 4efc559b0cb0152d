"""A chat template, and what probing shows about it: its tags, and the messages that it takes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pyllmtp.chat.escaping import TagEscaper, first_chars
from pyllmtp.chat.history import (
    alternating,
    fold_instructions,
    with_reasoning_apart,
    with_results_in_order,
    with_text_before_calls,
    with_tools_as_text,
    with_user_turn_first,
)
from pyllmtp.chat.messages import Json, Tool
from pyllmtp.errors import InvalidOptionError
from pyllmtp.llama.chat import BUILTIN_TEMPLATES, Chat, Template, TemplateRefusalError
from pyllmtp.llama.model import Model
from pyllmtp.notices import ReplyWarnings
from pyllmtp.system.text_files import read_text

PROBE_TOOL = Tool("probe", "", {"type": "object", "properties": {}})
_PROBE = "pyllmtp-probe"
_CALL = {"id": "probe1234", "type": "function", "function": {"name": "probe", "arguments": {}}}
_XML_TAG = re.compile(r"</?([a-z_]+)>")


def template_source(given: str | Path | None) -> str | None:
    """Jinja text or a built-in name as it is, or else the text of the file that it names."""
    if not given:
        return None
    if isinstance(given, str) and (given in BUILTIN_TEMPLATES or re.search("{[%{]", given)):
        return _unwrapped(given)
    with suppress(OSError):
        if Path(given).expanduser().exists():
            return (
                _unwrapped(read_text(str(given))) or " "
            )  # an empty one would mean the model's own
    raise InvalidOptionError(
        f"chat_template={str(given)!r:.80} is not Jinja text, a file, or the name of a built-in "
        f"template: {', '.join(BUILTIN_TEMPLATES)}."
    )


def _unwrapped(text: str) -> str:
    """Hugging Face keeps a template in chat_template.json or tokenizer_config.json."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return text
    match document:
        case str(template) | {"chat_template": str(template)}:
            return template
    raise InvalidOptionError(
        'chat_template is JSON, with no single template under "chat_template". Give the Jinja text.'
    )


class ChatTemplate:
    def __init__(self, model: Model, source: str | None, uses_jinja: bool = True) -> None:
        self.native = Template(model, source, uses_jinja)
        if not (
            self._shows("user", if_broken=False) or self._shows("system", "user", if_broken=False)
        ):
            with suppress(TemplateRefusalError):  # any other error names the fault in the template
                Chat(self.native, {"messages": _probe_messages(["user"], 0)})
            raise InvalidOptionError(
                "The chat template does not render a user's message. Give chat_template as Jinja "
                "text that loops over `messages`, as its file, or as a built-in name like chatml."
            )
        self._shows_system = self._shows("system", "user", at=0)
        self._takes_late_system = self._shows("system", "user", "assistant", "system", "user", at=3)
        # llama.cpp takes a template that breaks on tools for one that has none.
        self.takes_tools = self.native.takes_tools or self._breaks_on_tools()
        self._shows_results = self.takes_tools and self._shows("user", "call", "tool")
        self._shows_text_with_calls = self._shows("user", "call", "tool", at=1)
        self._shows_stray_results = self._shows("user", "assistant", "tool")
        self._shows_names = self._shows("user", field="name")

        self._reasoning_tags, markup = ("", ""), set[str]()
        with suppress(InvalidOptionError):
            tools = [PROBE_TOOL.to_openai()]
            chat = Chat(self.native, {"messages": _probe_messages(["user"], 0), "tools": tools})
            ends = chat.rules["reasoning_ends"]
            self._reasoning_tags = chat.rules["reasoning_start"], ends[0].strip() if ends else ""
            markup = {model.piece(token, True).decode(errors="ignore") for token in chat.markup}
        text, controls = self.native.source, self.native.control_tokens
        markup |= {token for token in self.native.added_tokens if token in text}
        token_tags = [*controls, *(tag for tag in markup if re.fullmatch(r"[<\[].{2,}[>\]]", tag))]
        text_tags = {f"<{end}{name}>" for name in _XML_TAG.findall(text) for end in ("", "/")}
        self.tags = {*token_tags, *text_tags}
        self.escaper = TagEscaper(model, token_tags, text_tags)
        self.control_tokens = first_chars(controls)

    def adapted(self, messages: list[Json], warnings: ReplyWarnings) -> list[Json]:
        """The history, with whatever the template would drop moved to where it is shown."""
        if not self._shows_names and any("name" in m and m["role"] != "tool" for m in messages):
            warnings.add("The chat template does not show a message's name. Put it in the content.")
        tags, last = self._reasoning_tags, messages[-1]
        messages = with_results_in_order(
            [with_reasoning_apart(m, *tags, m is last) for m in messages]
        )
        if not (self._shows_results and self._shows_stray_results):
            messages = with_tools_as_text(messages, only_stray_results=self._shows_results)
        if not self._shows_text_with_calls:
            messages = [*with_text_before_calls(messages)]
        if not self._shows_system:
            messages = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
        messages = fold_instructions(messages, self._takes_late_system)
        first_role = next((m["role"] for m in messages if m["role"] != "system"), None)
        return with_user_turn_first(messages) if first_role == "tool" else messages

    def render(self, request: Json, warnings: ReplyWarnings) -> tuple[Chat, Json]:
        """Also returns the request as rendered: the template may ask for plainer messages."""
        refusals = []
        for rewrite in list, with_user_turn_first, alternating:
            rewritten = request | {"messages": rewrite(request["messages"])}
            try:
                chat = Chat(self.native, rewritten)
            except TemplateRefusalError as refusal:
                refusals.append(refusal)
                continue
            if rewrite is alternating:
                warnings.add(
                    "The chat template refused the history, so the model sees plain turns."
                )
            return chat, rewritten
        raise refusals[0]

    def _shows(
        self, *roles: str, at: int = -1, field: str = "content", if_broken: bool = True
    ) -> bool:
        """Whether the prompt for messages with these roles has the text of the one `at`.

        A template that breaks counts as showing it, so that a request meets the error.
        """
        try:
            return (
                _PROBE in Chat(self.native, {"messages": _probe_messages(roles, at, field)}).prompt
            )
        except InvalidOptionError as error:
            return if_broken and not isinstance(error, TemplateRefusalError)

    def _breaks_on_tools(self) -> bool:
        messages = _probe_messages(["user", "call", "tool"], 0)
        try:
            Chat(self.native, {"messages": messages, "tools": [PROBE_TOOL.to_openai()]})
        except InvalidOptionError as error:
            return "tool" in self.native.source and not isinstance(error, TemplateRefusalError)
        return False


def _probe_messages(roles: Sequence[str], at: int, field: str = "content") -> list[Json]:
    more: Json = {"call": {"role": "assistant", "tool_calls": [_CALL]}}
    more["tool"] = {"tool_call_id": _CALL["id"], "name": "probe"}
    messages = [{"role": role, "content": "Hi"} | more.get(role, {}) for role in roles]
    messages[at][field] = _PROBE
    return messages
