"""What a chat's answer may look like, and the parser that reads it."""

from dataclasses import dataclass, field
from functools import cached_property

from pyllmtp.chat.call_formats import (
    CallFormat,
    answer_grammar,
    answer_stand_in,
    detect_call_format,
    tool_grammars,
    tool_stand_ins,
)
from pyllmtp.chat.messages import Json, Tool
from pyllmtp.chat.sections import AnswerLayout
from pyllmtp.chat.template import ChatTemplate
from pyllmtp.grammar.rules import either
from pyllmtp.grammar.shapes import Schema
from pyllmtp.llama.chat import Chat
from pyllmtp.llama.model import Model
from pyllmtp.llama.sampler import Rules, allows_opening

_CALL_TAGS = "<tool_call>", "<|tool_call>", "[TOOL_CALLS]"


@dataclass
class AnswerFormat:
    parsers: list[Chat]  # two if the answer may be either tool calls or JSON
    rules: Rules
    layout: AnswerLayout = field(default_factory=AnswerLayout)
    tools: list[Tool] = field(default_factory=list)  # those that it may call
    must_call: bool = False
    reads_begun_answer: bool = False  # the tags in a continued message count as the model's own

    @property
    def markup(self) -> frozenset[int]:
        return frozenset().union(*(parser.markup for parser in self.parsers))


class AnswerFormats:
    """Makes the format for each request to one template."""

    def __init__(self, model: Model, template: ChatTemplate) -> None:
        self._model, self._template = model, template

    def make(
        self, shown: Chat, request: Json, tools: list[Tool], schema: Schema | None
    ) -> AnswerFormat:
        """`shown` is the rendered `request`. The request's `tool_choice` is among `tools`."""
        if request["continues"] and self._template.native.is_jinja:
            answer = self._continuation(request, tools, schema)
        elif tools or schema is not None:
            answer = self._constrained(request, tools, schema)
        else:
            answer = AnswerFormat([shown], shown.rules)
        rules, tags = answer.rules, self._template.tags
        answer.layout = AnswerLayout(
            rules["opening"],
            rules["reasoning_start"],
            [end.strip() for end in rules["reasoning_ends"]],
            [tag for tag in _CALL_TAGS if tag in tags],
            bool(tools),
            tags,
            begun=request["messages"][-1]["content"] if request["continues"] else "",
        )
        return answer

    @cached_property
    def _call_format(self) -> CallFormat:
        return detect_call_format(self._model, self._template.native)

    def _continuation(
        self, request: Json, tools: list[Tool], schema: Schema | None
    ) -> AnswerFormat:
        """The grammar and the parser read the begun answer, or a stand-in if it would mislead them.

        It would if it only mentions a tag, or if it is prose before an answer in JSON.
        """
        *earlier, escaped = request["messages"]
        begun = {k: self._template.escaper.unescape(v) for k, v in escaped.items() if k != "role"}
        reasoning = {"reasoning_content": "."} if "reasoning_content" in begun else {}
        attempts = [reasoning | {"content": text} for text in ("." * bool(begun["content"]), "")]
        has_tags = any(escaped[field] != text for field, text in begun.items())
        if not has_tags or (tools and not self._template.control_tokens.search(str(begun))):
            attempts.insert(0, begun)
        for attempt in attempts:
            messages = [*earlier, {"role": "assistant"} | attempt]
            answer = self._constrained(request | {"messages": messages}, tools, schema)
            if not answer.rules["grammar"] or allows_opening(self._model, answer.rules):
                answer.reads_begun_answer = attempt is begun
                break
        return answer

    def _constrained(self, request: Json, tools: list[Tool], schema: Schema | None) -> AnswerFormat:
        request = request | {"tools": []}
        if not tools:
            return self._in_json(request, schema)
        if schema is None or request["tool_choice"] == "required":
            return self._with_calls(request, tools)
        calls = self._with_calls(request | {"tool_choice": "required"}, tools)
        final = self._in_json(request, schema)
        rules = calls.rules | Rules(
            grammar=either(calls.rules["grammar"], final.rules["grammar"]),
            usual_grammar=either(calls.rules["usual_grammar"], final.rules["grammar"]),
        )
        return AnswerFormat(final.parsers + calls.parsers, rules, tools=tools)

    def _with_calls(self, request: Json, tools: list[Tool]) -> AnswerFormat:
        stand_ins = tool_stand_ins(self._call_format, tools)
        chat = Chat(self._template.native, request | {"tools": stand_ins})
        complete, usual = tool_grammars(self._call_format, chat.rules["grammar"], tools)
        rules = chat.rules | Rules(grammar=complete, usual_grammar=usual)
        must_call = request["tool_choice"] == "required"
        return AnswerFormat([chat], rules, tools=tools, must_call=must_call)

    def _in_json(self, request: Json, schema: Schema | None) -> AnswerFormat:
        request = request | {"tool_choice": "auto"}
        if schema is None:
            chat = Chat(self._template.native, request)
            return AnswerFormat([chat], chat.rules)
        chat = Chat(self._template.native, request | {"json_schema": answer_stand_in()})
        frame = chat.rules["grammar"]
        rules = Rules(grammar=answer_grammar(schema, frame), knows_markup=bool(frame), lazy=False)
        return AnswerFormat([chat], chat.rules | rules)
