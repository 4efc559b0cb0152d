"""Checks a finished answer against its schemas, for the keywords that a grammar cannot express."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from pyllmtp.chat.messages import Tool
from pyllmtp.chat.python_types import instance_of
from pyllmtp.errors import UnsatisfiableError
from pyllmtp.grammar.shapes import Schema
from pyllmtp.grammar.validation import SchemaCheck
from pyllmtp.results import Chunk, Completion


class AnswerCheck:
    """Takes each chunk, and raises at the last. Only what a limit on length cut off is spared."""

    def __init__(
        self,
        schema: Schema | None,
        answer_class: type[BaseModel] | None,
        tools: Sequence[Tool] = (),
        must_call: bool = False,
        begun: str = "",
    ) -> None:
        """`begun` is the content of a message that the answer continues."""
        self._answer_class = answer_class
        self._content_check = None if schema is None else SchemaCheck(schema, "an answer")
        self._call_checks = {
            tool.name: SchemaCheck(
                tool.parameters if tool.is_checked else {}, f"a call to {tool.name}"
            )
            for tool in tools
        }
        self._must_call, self._begun, self._chunks = must_call, begun, list[Chunk]()

    def __call__(self, chunk: Chunk) -> Chunk:
        """The last comes back with `parsed`."""
        self._chunks.append(chunk)
        if not chunk.finish_reason:
            return chunk
        answer = Completion.of(self._chunks)
        try:
            return replace(chunk, parsed=self._checked(answer))
        except UnsatisfiableError:
            if answer.stop is None:
                raise
            raise UnsatisfiableError(
                f"The stop string {answer.stop!r:.60} ended the answer before it fitted its "
                "schema. Leave it out, since a schema ends an answer by itself."
            ) from None

    def _checked(self, answer: Completion) -> BaseModel | None:
        is_cut_off = answer.finish_reason == "length"
        for call in answer.tool_calls[: -1 if is_cut_off else None]:
            if call.name not in self._call_checks:
                raise UnsatisfiableError(f"The model called {call.name!r:.60}, which is no tool.")
            self._call_checks[call.name](call.arguments)
        if is_cut_off or answer.tool_calls:
            return None
        if self._must_call:
            raise UnsatisfiableError(
                "The answer was stopped before the call that tool_choice asks for. Leave out "
                "stop_token_ids and stopping_criteria."
            )
        content = self._begun + answer.text
        if self._content_check:
            self._content_check(content)
        return instance_of(self._answer_class, content) if self._answer_class else None
