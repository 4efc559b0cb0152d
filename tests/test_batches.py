"""Batches, pydantic classes as schemas, and typed functions as tools."""

import asyncio
import functools
import json
import socket
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from pyllmtp import (
    Completion,
    ContextOverflowError,
    InvalidOptionError,
    PyllmtpError,
    UnsatisfiableError,
)
from tests.conftest import load, user

GREEDY = {"temperature": 0, "max_tokens": 4}
CALLING = {
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "reasoning_budget": 0,
    "seed": 1,
}
ROWS = ["One", "word " * 2000, "Three", ""]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


class Owner(BaseModel):
    pets: list[Pet] = Field(min_length=1, max_length=2)


def forecast(city: Annotated[Literal["Oslo"], Field(description="Where.")], warm: bool = False):
    """The weather.

    It is for today.
    """


def test_a_bad_row_is_named_and_costs_no_other(tiny):
    with pytest.raises(ContextOverflowError, match=r"^Row 1: ") as raised:
        tiny.generate_batch(ROWS, **GREEDY)
    assert (raised.value.row, raised.value.n_ctx) == (1, 1024)
    in_place = tiny.generate_batch(iter(ROWS), return_exceptions=True, **GREEDY)
    for rows in raised.value.results, in_place:
        kinds = [Completion, ContextOverflowError, Completion, InvalidOptionError]
        assert [*map(type, rows)] == kinds and rows[3].row == 3
        assert rows[2].text == tiny.generate("Three", **GREEDY).text


def test_a_row_that_fails_while_it_runs(tiny):
    def process(tokens, logits):
        return logits / (len(tokens) > 3 or 1 // 0)

    with pytest.raises(ZeroDivisionError, match="in row 1") as raised:
        tiny.generate_batch([[5] * 9, [5], [6] * 9], logits_processor=process, **GREEDY)
    assert [*map(type, raised.value.results)] == [Completion, ZeroDivisionError, Completion]


def test_a_bad_option_is_raised_once(tiny):
    with pytest.raises(InvalidOptionError, match=r"^Unknown option"):
        tiny.chat_batch([[user("Hi")]], return_exceptions=True, temprature=0)


def test_a_chat_batch_with_a_bar(tiny, capsys, monkeypatch):
    monkeypatch.setattr("pyllmtp.system.progress._DELAY", 0)
    chats, how = [[user("a")], [], [user("b")]], CALLING
    rows = tiny.chat_batch(chats, iter([forecast]), return_exceptions=True, progress=True, **how)
    assert "Row 1: messages is empty" in str(rows[1]) and "Answering" in capsys.readouterr().err
    assert rows[2].token_ids == tiny.chat(chats[2], [forecast], **how).token_ids


def test_async_with_closes_the_engine():
    async def answer():
        async with load() as engine:
            return engine, await engine.agenerate("Hi", **GREEDY)

    engine, completion = asyncio.run(answer())
    assert len(completion.token_ids) == 4
    with pytest.raises(PyllmtpError, match="closed"):
        engine.check_health()


def test_a_pydantic_class_is_a_schema(tiny):
    how = {"json_schema": Owner, "seed": 1, "reasoning_budget": 0}
    answer = tiny.chat([user("Hi")], **how)
    assert answer.parsed == Owner.model_validate_json(answer.text)
    assert Completion.of(tiny.stream_chat([user("Hi")], **how)).parsed == answer.parsed
    assert isinstance(tiny.generate("Hi", json_schema=Pet).parsed, Pet)
    assert tiny.generate("Hi", json_schema=Pet, max_tokens=2).parsed is None


def test_a_validator_of_the_class_is_heeded(tiny):
    class Never(Pet):
        @field_validator("age")
        @classmethod
        def _refuse(cls, _):
            raise ValueError("too old")

    with pytest.raises(UnsatisfiableError, match=r"Never refuses.*too old \(at #/age\)"):
        tiny.generate("Hi", json_schema=Never)


def test_a_typed_function_is_a_tool(tiny):
    prompt = tiny.apply_template([user("Hi")], [forecast, Pet]).text
    assert all(text in prompt for text in ["The weather.\\n\\nIt is", "Where.", '"Pet"'])
    answer = tiny.chat([user("Hi")], [forecast], **CALLING)
    assert json.loads(answer.tool_calls[0].arguments)["city"] == "Oslo"


def test_what_cannot_be_a_tool_is_named(tiny):
    def by_position(a: int, /): ...
    def opaque(link: socket.socket): ...

    for tool, cause in [
        (by_position, "by its name"),
        (opaque, "types of opaque"),
        (functools.partial(forecast), "no plain function"),
    ]:
        with pytest.raises(InvalidOptionError, match=cause):
            tiny.chat([user("Hi")], [tool])
