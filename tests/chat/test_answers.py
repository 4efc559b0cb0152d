"""Reasoning, tool calls and constraints on Qwen3.5's and Gemma 4's templates."""

import json
import re
from types import SimpleNamespace

import pytest

from pyllmtp import Completion, InvalidOptionError, UnsatisfiableError
from tests.chat.scripted import CHAT_FAMILIES, DEPTH, WEATHER, letter_by_letter, scripted
from tests.conftest import load, user

pytestmark = pytest.mark.usefixtures("cheap_checkpoints")

ASK = [user("Weather in Zürich?")]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "temperature": 0, "max_tokens": 300}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module", params=CHAT_FAMILIES)
def model(request):
    family = CHAT_FAMILIES[request.param]
    with load(family.model(), n_ctx=2048) as engine:
        yield SimpleNamespace(engine=engine, think=family.think, call=family.call)


def calls(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def forecast(*cities):
    return [("weather", {"city": city, "days": 3}) for city in cities]


def whole_and_split(model, text, tools=(WEATHER,)):
    """One answer, and the same streamed a character a round."""
    engine = model.engine
    with scripted(engine, text):
        whole = engine.chat(ASK, tools, **THINKING)
    with scripted(engine, letter_by_letter(engine, text)):
        chunks = list(engine.stream_chat(ASK, tools, n_max=0, **THINKING | {"max_tokens": 600}))
    split = Completion.of(chunks)
    assert (split.text, split.reasoning, calls(split)) == (
        whole.text,
        whole.reasoning,
        calls(whole),
    )
    assert split.finish_reason == whole.finish_reason
    return whole, chunks


def test_reasoning_is_apart_from_content(model):
    answer, _ = whole_and_split(model, model.think % "A lake 🦙 city." + "Mild, 1 < 2.", None)
    assert (answer.reasoning, answer.text) == ("A lake 🦙 city.", "Mild, 1 < 2.")
    assert (answer.finish_reason, answer.tool_calls) == ("stop", [])


def test_a_call_after_prose_streams_its_arguments(model):
    text = model.think % "Look it up." + "One moment.\n\n" + model.call % "Zürich 🦙"
    answer, chunks = whole_and_split(model, text)
    assert (answer.text.strip(), calls(answer)) == ("One moment.", forecast("Zürich 🦙"))
    assert answer.finish_reason == "tool_calls"
    parts = [part for chunk in chunks for part in chunk.tool_calls]
    assert len(parts) > 2 and len({(part.id, part.name, part.index) for part in parts}) == 1


def test_a_call_inside_unclosed_reasoning(model):
    unclosed = model.think.partition("%s")[0] + "I need the tool."
    answer, _ = whole_and_split(model, unclosed + model.call % "Bern")
    assert (answer.reasoning, calls(answer)) == ("I need the tool.", forecast("Bern"))


def test_parallel_calls_and_their_round_trip(model):
    gap = "\n" if model.call.startswith("<tool_call>") else ""
    text = model.think % "Two." + model.call % "Bern" + gap + model.call % "Chur"
    answer, _ = whole_and_split(model, text)
    assert calls(answer) == forecast("Bern", "Chur")
    assert len({call.id for call in answer.tool_calls}) == 2
    with scripted(model.engine, text):
        single = model.engine.chat(ASK, [WEATHER], parallel_tool_calls=False, **THINKING)
        assert calls(single) == forecast("Bern")
        first = model.engine.chat(ASK, [WEATHER], **THINKING)

    results = [{"role": "tool", "tool_call_id": c.id, "content": "sleet"} for c in first.tool_calls]
    history = [*ASK, first.message, *results]
    prompt = model.engine.apply_template(history, [WEATHER], **THINKING).text
    assert model.call % "Chur" in prompt and prompt.count("sleet") == 2
    second = model.engine.chat(history, [WEATHER], **THINKING | {"max_tokens": 1})
    assert second.stats.cached_tokens >= first.stats.prompt_tokens - 1


def test_tool_choice(model):
    engine, tools = model.engine, [CLOCK, WEATHER]
    with scripted(engine, model.think % "No." + "Sunny."):
        assert engine.chat(ASK, tools, **THINKING).finish_reason == "stop"
        required = engine.chat(ASK, tools, tool_choice="required", **THINKING | {"max_tokens": 30})
        assert required.finish_reason != "stop"
    with scripted(engine, model.think % "Yes." + model.call % "Bern"):
        assert not engine.chat(ASK, tools, tool_choice="none", **THINKING).tool_calls
        named = engine.chat(ASK, tools, tool_choice=CLOCK, **THINKING | {"max_tokens": 60})
    assert [call.name for call in named.tool_calls] == ["clock"]
    assert named.stats.cached_tokens == named.stats.prompt_tokens - 1


def test_an_answer_that_is_cut_off_keeps_what_it_has(model):
    text = model.think % "Hm." + "Wait." + model.call % "Bern is far away"
    size = len(model.engine.tokenize(text.partition(" away")[0], add_special=False))
    with scripted(model.engine, text):
        answer = model.engine.chat(ASK, [WEATHER], **THINKING | {"max_tokens": size})
    assert (answer.finish_reason, answer.reasoning, answer.text) == ("length", "Hm.", "Wait.")
    later = [*ASK, answer.message, user("Go on.")]
    assert "Go on." in model.engine.apply_template(later, [WEATHER]).text


@pytest.mark.parametrize("offset", range(DEPTH + 1))
def test_a_schema_binds_wherever_in_a_draft_the_reasoning_ends(model, offset):
    text = model.think % "one two three" + 'Sure: {"n": 7}'
    answers = []
    for n_max in DEPTH, 0:
        with scripted(model.engine, text, first_draft=offset):
            answers.append(model.engine.chat(ASK, json_schema=SCHEMA, n_max=n_max, **THINKING))
    assert answers[0].token_ids == answers[1].token_ids
    assert answers[0].stats.accepted
    assert answers[0].reasoning == "one two three"
    assert isinstance(json.loads(answers[0].text)["n"], int)


@pytest.mark.parametrize("budget", range(4, DEPTH + 5))
def test_the_budget_is_exact_at_every_draft_offset(model, budget):
    text = model.think % "a b c d e f g h i j k l m n o p" + "Done."
    with scripted(model.engine, text):
        runs = [
            model.engine.chat(ASK, reasoning_budget=budget, n_max=n, **THINKING) for n in (DEPTH, 0)
        ]
    assert runs[0].token_ids == runs[1].token_ids
    assert runs[0].text.endswith("Done.")
    assert budget - 2 <= len(runs[0].reasoning.split()) <= budget  # the opening may count


def test_a_grammar_binds_the_content_and_not_the_reasoning(model):
    with scripted(model.engine, model.think % "Maybe so." + "Perhaps"):
        answer = model.engine.chat(ASK, grammar='root ::= "yes" | "no"', **THINKING)
    opened_by_the_template = model.think.startswith("%s")
    assert answer.reasoning == "Maybe so." * opened_by_the_template
    assert answer.text in ("yes", "no")


def test_thinking_can_be_turned_off_and_a_last_answer_is_continued(model):
    off = THINKING | {"chat_template_kwargs": {"enable_thinking": False}}
    with scripted(model.engine, "mild today. STOP and more"):
        answer = model.engine.chat(ASK, stop=" STOP", **off)
        assert (answer.reasoning, answer.text, answer.stop) == ("", "mild today.", " STOP")
        begun = [*ASK, {"role": "assistant", "content": "It is "}]
        assert model.engine.apply_template(begun, **off).text.endswith("It is ")
        assert model.engine.chat(begun, **off).text == "mild today. STOP and more"


@pytest.mark.parametrize("stop", ["Problem:", "\n"])
def test_a_stop_string_ends_only_the_content(model, stop):
    thought, settings = model.think % "The\nProblem: a sum.", THINKING | {"stop": stop}
    with scripted(model.engine, f"{thought}Seven.{stop} more"):
        answer = model.engine.chat(ASK, **settings)
    assert (answer.reasoning, answer.text, answer.stop) == ("The\nProblem: a sum.", "Seven.", stop)
    with scripted(model.engine, thought + model.call % f"a{stop}b"):
        assert calls(model.engine.chat(ASK, [WEATHER], **settings)) == forecast(f"a{stop}b")


def test_a_stop_string_with_a_tag_and_a_stop_token_apply_anywhere(model):
    end = re.search("<[^<]*>(?=\n*$)", model.think)[0]
    with scripted(model.engine, model.think % "Hm." + model.call % "New York"):
        thought = model.engine.chat(ASK, stop=end, **THINKING)
        york = model.engine.tokenize(" York", add_special=False)
        with pytest.raises(UnsatisfiableError, match=r"not whole JSON.*stop_token_ids"):
            model.engine.chat(ASK, [WEATHER], stop_token_ids=york, **THINKING)
    assert (thought.reasoning.strip(), thought.text, thought.stop) == ("Hm.", "", end)


def test_a_forced_call_has_no_prose_before_it(model):
    with scripted(model.engine, model.think % "Hm." + "Let me see.\n\n" + model.call % "Bern"):
        answer = model.engine.chat(ASK, [WEATHER], tool_choice="required", **THINKING)
    assert (answer.reasoning, answer.text, calls(answer)) == ("Hm.", "", forecast("Bern"))


def test_only_allowed_tools_are_called(model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    with scripted(model.engine, model.think % "Hm." + model.call % "Bern"):
        answer = model.engine.chat(ASK, [WEATHER, CLOCK], tool_choice=choice, **THINKING)
    assert {call.name for call in answer.tool_calls} == {"clock"}


def test_tools_and_a_schema_together(model):
    fence = "" if model.call.startswith("<tool_call>") else "```"
    for text, content, called in [
        (model.call % "Bern", "", forecast("Bern")),
        (f'{fence and "```json"}{{"n": 7}}{fence}', '{"n": 7}', []),
    ]:
        with scripted(model.engine, model.think % "Hm." + text):
            chunks = model.engine.stream_chat(ASK, [WEATHER], json_schema=SCHEMA, **THINKING)
            answer = Completion.of(chunks)
        assert (answer.reasoning, answer.text, calls(answer)) == ("Hm.", content, called)


def test_a_call_that_breaks_a_rule_beyond_the_grammar_is_an_error(model):
    schema = WEATHER["function"]["parameters"] | {"not": {"properties": {"days": {"const": 3}}}}
    function = WEATHER["function"] | {"parameters": schema}
    with scripted(model.engine, model.think % "Hm." + model.call % "Bern"):
        with pytest.raises(InvalidOptionError, match=r"call to weather that breaks.*#/not"):
            model.engine.chat(ASK, [{"function": function}], **THINKING)
        lenient = model.engine.chat(ASK, [{"function": function | {"strict": False}}], **THINKING)
    assert calls(lenient) == forecast("Bern")


def test_endless_reasoning_leaves_room_for_a_forced_call(model):
    with scripted(model.engine, model.think % ("a b " * 200 + "c") + model.call % "Bern"):
        answer = model.engine.chat(ASK, [WEATHER], tool_choice="required", **THINKING)
    assert [call.name for call in answer.tool_calls] == ["weather"]


def test_content_that_begins_like_a_stop_string_is_whole(model):
    with scripted(model.engine, model.think % "Hm." + "Stopping here."):
        chunks = model.engine.stream_chat(ASK, stop="ping there", n_max=0, **THINKING)
        assert Completion.of(chunks).text == "Stopping here."
