"""No history is the reason for a refusal, and its text stays text."""

import re

import pytest

from pyllmtp import InvalidOptionError
from tests.chat.scripted import CHAT_FAMILIES, WEATHER, scripted
from tests.conftest import load, user
from tests.makers.documents import data_url, pdf

TASK = {"role": "system", "content": "Tidy up."}
CALL = {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "listing"}}]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "notes.txt"}
STRICT = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Take turns') }}"
    "{% endif %}[{{ m.role }}] {{ m.content }}{% endfor %}"
)


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module", params=["qwen", "gemma"])
def engine(request):
    with load(CHAT_FAMILIES[request.param].model(), n_ctx=2048) as engine:
        yield engine


@pytest.mark.parametrize(
    "history",
    [
        [TASK],
        [TASK, CALL, RESULT],
        [RESULT, user("Go on.")],
        [user("Go."), assistant("Fine."), RESULT],
        [user("One."), user("Two."), assistant("Three."), assistant("Four."), user("Five.")],
        [user("Go."), {"role": "assistant", "content": None, "refusal": "No."}, user("Please.")],
        [
            user("Go."),
            {
                "role": "assistant",
                "function_call": {"name": "listing", "arguments": '{"a": "\\ud83d'},
            },
            {"role": "function", "name": "listing", "content": "notes.txt"},
        ],
    ],
)
def test_an_odd_history_is_shown_whole(engine, history):
    texts = re.findall(r"[A-Z][a-z ]+\.|listing|notes.txt", str(history))
    prompt = engine.apply_template(history, [WEATHER]).text
    assert [text for text in texts if text not in prompt] == []
    assert len(engine.chat(history, [WEATHER], max_tokens=1).token_ids) == 1


@pytest.mark.parametrize("template", [STRICT, "chatml", "llama3"])
def test_a_template_with_no_tools_or_with_strict_turns_still_shows_a_tool_loop(template):
    with load(chat_template=template) as engine:
        prompt = engine.apply_template([CALL, RESULT, user("One."), user("Two.")]).text
    assert re.search("listing.*notes.txt.*One.*Two", prompt, re.S)


def test_no_tag_of_the_template_can_be_spelled(engine):
    tags = sorted(set(re.findall(r"<[|/]?[a-z_\"]+\|?>", engine.chat_template)))
    tokens = [t[0] for tag in tags if len(t := engine.tokenize(tag, add_special=False)) == 1]

    def counts(text):
        call = {"function": {"name": "weather", "arguments": {"city": text}}}
        said = assistant(f"See {text}") | {"reasoning_content": text, "tool_calls": [call]}
        history = [TASK | {"content": text}, user(text), said, RESULT | {"content": text}]
        tool = {"function": WEATHER["function"] | {"description": text}}
        prompt = engine.apply_template([*history, assistant(f"So {text}")], [tool]).token_ids
        return [prompt.count(token) for token in tokens]

    assert len(tokens) > 5 and counts(" ".join(tags)) == counts("word")


def test_a_tag_that_is_no_token_does_not_steer_the_template(tiny):
    wrapped = "<tool_response>hi</tool_response>"
    history = [
        user("A"),
        assistant("It ends in </think> always.") | {"reasoning": ""},
        user(wrapped),
    ]
    prompt = tiny.apply_template(history)
    assert "assistant\nIt ends in </think> always.<|im_end|>" in prompt.text
    assert prompt.token_ids == tiny.tokenize(prompt.text)


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nYes.", "Hm.\n</think>\n\nYes."])
def test_reasoning_inside_resent_content_counts_as_reasoning(tiny, content):
    apart = assistant("Yes.") | {"reasoning_content": "Hm."}
    for later in [], [user("B")]:
        prompts = [
            tiny.apply_template([user("A"), said, *later]) for said in (apart, assistant(content))
        ]
        assert prompts[0] == prompts[1]


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_a_begun_answer_may_mention_a_call_or_begin_one(family):
    call = CHAT_FAMILIES[family].call % "Bern"
    opening, rest = re.match("(.*?weather(?:>\n)?)(.*)", call, re.S).groups()
    tag = re.match("<.*?>", call)[0]
    with load(CHAT_FAMILIES[family].model()) as engine:
        with scripted(engine, " opens a call."):
            said = engine.chat([user("A"), assistant(f"Yes, {tag} and")], [WEATHER], temperature=0)
        with scripted(engine, rest):
            called = engine.chat([user("A"), assistant(opening)], [WEATHER], temperature=0)
    assert (said.text, said.tool_calls) == (" opens a call.", [])
    assert [(c.name, c.arguments) for c in called.tool_calls] == [
        ("weather", '{"city":"Bern","days":3}')
    ]


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ({"file_data": data_url(pdf("Page one", "Page two"))}, "Page one\n\nPage two"),
        ({"file_data": "Zürich".encode("utf-16"), "filename": "a.txt"}, "a.txt:\nZürich"),
        ({"file_data": b'is_pdf = data.startswith(b"%PDF-")'}, "is_pdf = data"),
    ],
)
def test_a_document_gives_its_text(tiny, file, shown):
    assert shown in tiny.apply_template([user([{"type": "file", "file": file}])]).text


def document(**file):
    return {"type": "file", "file": file}


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image", "image": b"x"}, "no projector"),
        ({"type": "input_audio"}, "input_audio"),
        ({"type": "hologram"}, "hologram"),
        (document(file_data=data_url(pdf(""))), "the PDF has no text"),
        (document(file_data=data_url(b"%PDF-1.4\n")), "the PDF is damaged"),
        (document(file_data="Café;12".encode("latin-1")), "not UTF-8"),
        (document(file_id="file-1"), "never fetched"),
    ],
)
def test_what_the_model_cannot_take_is_an_error_while_it_is_new_and_then_a_warning(
    tiny, part, cause
):
    for later in [], [TASK], [assistant("It is")]:
        with pytest.raises(InvalidOptionError, match=cause):
            tiny.apply_template([user([part]), *later])
    for history in (
        [user([part]), user("Never mind.")],
        [user("Go."), CALL, RESULT | {"content": [part]}],
    ):
        assert "was left out" in tiny.apply_template(history).text
        (warning,) = tiny.chat(history, max_tokens=1).warnings
        assert cause in warning


@pytest.mark.parametrize(
    "answer",
    [
        "It is swordfish. Qwen writes:\n```\n<think>\nsteps\n</think>\n\nanswer\n```",
        "It is swordfish. It ends so:\n```\nsteps\n</think>\n\nanswer\n```",
        "<think> is a tag. It is swordfish.",
    ],
)
def test_an_earlier_answer_that_shows_a_tag_is_whole(tiny, answer):
    assert answer in tiny.apply_template([user("A"), assistant(answer), user("B")]).text


def reading(*ids):
    calls = [
        {"id": i, "function": {"name": "read", "arguments": {"path": f"{i}.txt"}}} for i in ids
    ]
    return {"role": "assistant", "tool_calls": calls}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"Text of {call_id}"}


def test_results_stand_in_the_order_of_their_calls(engine):
    prompts = [
        engine.apply_template([user("Go."), reading(*"abc"), *map(result, order)]).text
        for order in ("abc", "cab")
    ]
    assert prompts[0] == prompts[1] and "In reply to" not in prompts[0]


@pytest.mark.parametrize(
    "history",
    [[reading("a", "b"), result("b")], [reading("b"), user("And?"), reading("a"), result("b")]],
)
def test_a_result_that_cannot_stand_in_its_calls_place_names_it(engine, history):
    prompt = engine.apply_template([user("Go."), *history]).text
    assert re.search(r'In reply to .*read {"path": "b.txt"}:\nText of b', prompt)


def test_two_tools_with_one_name_are_refused_unless_they_are_the_same(tiny):
    assert tiny.apply_template([TASK], [WEATHER] * 2) == tiny.apply_template([TASK], [WEATHER])
    with pytest.raises(InvalidOptionError, match="Two tools are named 'weather'"):
        tiny.apply_template([TASK], [WEATHER, {"function": {"name": "weather"}}])


@pytest.mark.parametrize(
    "right", ["args_value | tojson", "tool | tojson", "tool_call.arguments|items"]
)
def test_a_typo_in_a_template_is_an_error_and_rewrites_nothing(tiny, right):
    call = {"id": "c1", "function": {"name": "weather", "arguments": {"days": [1]}}}
    history = [user("Go."), {"role": "assistant", "tool_calls": [call]}, RESULT]
    template = tiny.chat_template.replace(right, right[:-1])
    with (
        load(chat_template=template) as engine,
        pytest.raises(InvalidOptionError, match=r"'(tojso|item)'"),
    ):
        engine.apply_template(history, [WEATHER])


def test_a_template_with_no_place_for_something_shows_it_elsewhere_or_warns():
    with load(chat_template=STRICT) as engine:
        prompt = engine.apply_template([TASK, user("One.") | {"name": "Ann"}])
    assert "Tidy up." in prompt.text and "name" in prompt.warnings[0]
