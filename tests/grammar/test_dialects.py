"""A schema binds however it is written, and however the answer ends."""

import json
import re

import jsonschema_rs
import pytest

from pyllmtp import InvalidOptionError, UnsatisfiableError
from pyllmtp.grammar.dialects import standard_pattern, standard_schema
from pyllmtp.grammar.formats import FORMATS
from pyllmtp.grammar.validation import SchemaCheck
from tests.chat.scripted import scripted
from tests.grammar.test_schemas import endings, record

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def fits(schema, value):
    try:
        SchemaCheck(standard_schema(schema), "it")(json.dumps(value))
    except UnsatisfiableError:
        return False
    return True


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-\.]+@([\w-]+\.)+[\w-]{2,4}$", "a-b.c@d.org", "no address!"),
        (r"^[a-z\s-_]+$", "a -_", "A"),
        (r"\A(?P<x>[ab])(?P=x)\Z", "aa", "ab"),
        (r"^(?<x>[ab])\k<x>$", "bb", "ab"),
        (r"^a{,2}$", "aa", "aaa"),
        (r"^[^]{2}$", "a\n", "a"),
        (r"^[]a[]+$", "][a", "b"),
        (r"^[a&&b~~]+$", "&~a", "c"),
        (r"^\<\_\/\>$", "<_/>", "_/"),
        (r"^{\w+}$", "{a}", "a"),
        (r"^\u{1F999}\uD83E\uDD99\u00e9\cJ$", "🦙🦙é\n", "🦙"),
        (r"^[\b]\\b$", "\b\\b", "bb"),
        (r"^[\\b]$", "b", "\b"),
        (r"^[^\0\uD800-\uDFFF]$", "é", "\0"),
        (r"(?i)^abc$", "aBc", "abd"),
        (r"^(?=.*\d)[\w-.]{3}$", "a-1", "a-b"),
    ],
)
def test_patterns_in_javascripts_and_pythons_dialects(pattern, good, bad):
    assert fits({"pattern": pattern}, good) and not fits({"pattern": pattern}, bad)
    standard = standard_pattern(pattern)  # which the grammar is made from
    assert re.search(standard, good) and not re.search(standard, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True, "description": None, "items": None, "examples": 1}, [1], [1, 1]),
        ({"properties": {"a": {"required": True}, "description": {"const": None}}}, {"a": 1}, {}),
        ({"properties": {"description": {"const": None}}}, {}, {"description": 1}),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"format": "date"}, "2024-02-29", "2023-02-31"),
        ({"format": "date", "pattern": "^2024"}, "2024-01-01", "2024-99"),
        ({"format": "email"}, "a@b.org", "<>@.."),
        ({"format": "duration", "pattern": "P"} | DRAFT_7, "P1D", "Pear"),
    ],
    ids=str,
)
def test_no_part_of_a_schema_turns_the_rest_off(schema, good, bad):
    assert fits(schema, good) and not fits(schema, bad)


@pytest.mark.parametrize(
    ("schema", "place"),
    [({"type": "integer", "minimum": "12"}, "#/minimum"), (record(a={"pattern": "(a"}), r"\(a")],
)
def test_a_schema_with_no_clear_meaning_is_refused_before_any_work(tiny, schema, place):
    tool = {"function": {"name": "f", "parameters": record(x=schema)}}
    with pytest.raises(InvalidOptionError, match=f"not valid.*{place}"):
        tiny.stream("A", json_schema=schema)
    with pytest.raises(InvalidOptionError, match="a call to f is not valid"):
        tiny.stream_chat([{"role": "user", "content": "A"}], [tool])


@pytest.mark.parametrize("name", [name for name in FORMATS if name[-1] not in "1235"])
def test_a_random_model_keeps_to_a_format(tiny, name):
    schema = {"type": "string", "format": name}
    for seed in range(4):
        answer = tiny.generate("A", json_schema=schema, seed=seed, logit_bias=endings(tiny))
        jsonschema_rs.validate(schema, json.loads(answer.text), validate_formats=True)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ({"stop": ","}, "The stop string ','"),
        ({"stop_token_ids": [11]}, "stop_token_ids"),
        ({"stopping_criteria": lambda ids, _: ids[-1] == 11}, "stopping_criteria"),
    ],
    ids=["string", "token", "criteria"],
)
def test_an_answer_that_is_stopped_early_is_an_error(tiny, ending, cause):
    assert tiny.detokenize([11]) == ","
    with scripted(tiny, "[1, 2]"):
        for call in tiny.generate, lambda *a, **k: list(tiny.stream(*a, **k)):
            with pytest.raises(UnsatisfiableError, match=cause):
                call("A", json_schema={"type": "array"}, **ending)
        assert (
            tiny.generate("A", json_schema={"type": "array"}, max_tokens=2).finish_reason
            == "length"
        )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: {"name": "n", "strict": True, "schema": schema},
        lambda schema: {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    ],
)
def test_a_schema_in_openais_wrapper(tiny, wrap):
    assert tiny.generate("A", json_schema=json.dumps(wrap({"const": 12}))).text == "12"
