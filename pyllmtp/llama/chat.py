"""llama.cpp's template engine, and the parser that it derives from a template."""

from itertools import count, takewhile
from typing import Any, NamedTuple

from pyllmtp.errors import DecodeError, InvalidOptionError
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import Resource, check, ffi, from_json, lib, text_of, to_json
from pyllmtp.llama.sampler import Rules

# Text, and the token that it stands for. NO_TOKEN is for text that is not a whole token's.
Piece = tuple[str, int]
NO_TOKEN = 2**31 - 1  # with llama.cpp's -1, the parser takes the text for part of the token before
BUILTIN_TEMPLATES = [
    ffi.string(name).decode() for name in takewhile(bool, map(lib.mtp_builtin_template, count()))
]


class TemplateRefusalError(InvalidOptionError):
    """The template called `raise_exception`. Any other error is a fault in it or in the input."""


class Parsed(NamedTuple):
    content: str
    reasoning: str
    calls: list[list[str]]  # id, name and arguments


class Template(Resource):
    def __init__(self, model: Model, source: str | None, uses_jinja: bool = True) -> None:
        """`source` is Jinja or a built-in name. The default is the model's own, or else ChatML."""
        handle = lib.mtp_template_new(model.handle, (source or "").encode(errors="replace"))
        remedy = "Check that each tag and block in it is closed, or give another as chat_template."
        problem = "The chat template does not parse", remedy
        super().__init__(check(handle, InvalidOptionError, *problem), lib.mtp_template_free, model)
        facts = from_json(lib.mtp_template_describe(handle), InvalidOptionError, *problem)
        self.source: str = facts["source"]
        self.control_tokens: list[str] = facts["control_tokens"]
        self.added_tokens: list[str] = facts["added_tokens"]
        # llama.cpp has a Jinja text for ChatML. The other built-in templates are C++.
        self.is_jinja = uses_jinja and self.source not in BUILTIN_TEMPLATES
        self.uses_effort: bool = self.is_jinja and facts["supports_reasoning_effort"]
        self.effort_levels: list[str] = facts["reasoning_effort_levels"]
        self.rejected_efforts: list[str] = facts["reasoning_effort_rejected"]
        has_tools = facts["supports_tools"] or facts["supports_tool_calls"]
        self.takes_tools: bool = self.is_jinja and has_tools
        self.capabilities = {k: v for k, v in facts.items() if k.startswith(("supports", "reason"))}


class Chat(Resource):
    """One request: its rendered prompt, the constraints on its answer, and the answer's parser."""

    def __init__(self, template: Template, request: dict[str, Any]) -> None:
        begun = ""
        if request.get("continues") and not template.is_jinja:  # llama.cpp would end the turn
            *earlier, last = request["messages"]
            request, begun = request | {"messages": earlier, "continues": False}, last["content"]
        handle = lib.mtp_chat_new(
            template.handle, to_json(request | {"is_jinja": template.is_jinja})
        )
        if not handle and (refusal := text_of(lib.mtp_error()).partition("Jinja Exception: ")[2]):
            raise TemplateRefusalError(f"The chat template refuses these messages: {refusal}")
        problem = "The chat template fails on these messages, tools or schema"
        remedy = "Correct the template, or give another as chat_template."
        super().__init__(check(handle, InvalidOptionError, problem, remedy), lib.mtp_chat_free)
        facts = from_json(lib.mtp_chat_describe(handle), InvalidOptionError, problem)
        self.prompt: str = facts["prompt"] + begun
        self.rules: Rules = facts["rules"]
        self.stops: list[str] = facts["stops"]
        self.markup: frozenset[int] = frozenset(facts["markup"])  # tokens that the parser must see
        self.turn_starts: list[tuple[str, list[int]]] = facts["turn_starts"]  # role, and tokens
        self.given = Parsed(*facts["given"])  # the assistant message being continued, if any

    def read(self, pieces: list[Piece]) -> Parsed:
        """Add `pieces`, and parse the whole message so far from its start."""
        return _parsed(lib.mtp_chat_read(self.handle, to_json(pieces)))

    def finish(self) -> Parsed:
        return _parsed(lib.mtp_chat_finish(self.handle))


def _parsed(pointer: Any) -> Parsed:
    return Parsed(*from_json(pointer, DecodeError, "Could not parse the answer"))
