"""A tag that the model only mentions, or shows in code, stays text."""

import re

import pytest

from pyllmtp.chat.quoting import CodeTracker
from tests.chat.scripted import WEATHER, scripted
from tests.chat.test_answers import ASK, THINKING, calls, forecast, model, whole_and_split  # noqa: F401

# ruff: noqa: F811 (the fixture is imported)
pytestmark = pytest.mark.usefixtures("cheap_checkpoints")
MENTIONS = [
    "It waits for {tag} first. That is all.",
    "{tag} opens a call, and `{tag}` too.",
    "Write {tag} {tag}, or only {tag}\nand then stop.",
    "It ends in {tag}",
    "Like this:\n```xml\n{call}\n```\nDo not run it.",
    "Like `{call}` here.",
    "It ends with `{end}` there.",
]


def filled(model, text):
    tag, end = re.match("<.*?>", model.call)[0], re.search("<[^<]*>(?=\n*$)", model.think)[0]
    return text.format(tag=tag, call=model.call % "Chur", end=end)


@pytest.mark.parametrize("tools", [None, [WEATHER]], ids=["no tools", "tools"])
@pytest.mark.parametrize("mention", MENTIONS)
def test_in_reasoning_and_in_content(model, tools, mention):
    text = filled(model, mention)
    answer, _ = whole_and_split(model, model.think % text + text, tools)
    assert (answer.reasoning, answer.text, answer.tool_calls) == (text, text, [])


@pytest.mark.parametrize("mention", MENTIONS)
def test_a_real_call_can_follow(model, mention):
    text = filled(model, mention)
    answer, _ = whole_and_split(model, model.think % text + f"{text}\n\n" + model.call % "Bern")
    assert (answer.text.strip(), calls(answer)) == (text, forecast("Bern"))


def test_a_fence_that_reasoning_leaves_open_hides_no_call(model):
    answer, _ = whole_and_split(model, model.think % "Try:\n```py\nx = 1" + model.call % "Bern")
    assert calls(answer) == forecast("Bern")


def test_a_fence_in_an_argument_hides_no_later_call(model):
    gap = "\n" * model.call.startswith("<tool_call>")
    text = model.think % "Hm." + model.call % "a\n```\nb" + gap + model.call % "Chur"
    assert calls(whole_and_split(model, text)[0]) == forecast("a\n```\nb", "Chur")


def test_a_mention_leaves_stop_strings_and_a_forced_call_working(model):
    thought = model.think % filled(model, MENTIONS[0])
    with scripted(model.engine, thought + filled(model, "A {tag} tag. STOP here")):
        assert model.engine.chat(ASK, [WEATHER], stop=" STOP", **THINKING).stop == " STOP"
    with scripted(model.engine, thought + model.call % "Bern"):
        forced = model.engine.chat(ASK, [WEATHER], tool_choice="required", **THINKING)
    assert (forced.reasoning, calls(forced)) == (filled(model, MENTIONS[0]), forecast("Bern"))


@pytest.mark.parametrize(
    ("text", "is_in_fence"),
    [
        ("```\n", True),
        ("- ```py\n  x\n", True),
        ("~~~\n```\n", True),
        ("````\n```\n", True),
        ("```\nx\n```", False),
        ("```x```\n", False),
        ("Say ``` here\n", False),
    ],
)
def test_fences(text, is_in_fence):
    assert CodeTracker(text).is_in_fence == is_in_fence
