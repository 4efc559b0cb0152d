"""Nothing in a request is dropped in silence, and no history is refused."""

import logging
import re

import pytest
from pydantic import ValidationError

from pyllmtp import InvalidOptionError
from pyllmtp.apis.requests.anthropic import MessagesBody
from pyllmtp.apis.requests.llama import CompletionBody
from pyllmtp.apis.requests.openai import ChatBody, TextBody
from pyllmtp.apis.requests.responses import ResponsesBody
from pyllmtp.notices import Notices, ReplyWarnings
from tests.conftest import load, user
from tests.makers import llama_cpp, synthetic
from tests.makers.documents import data_url, pdf
from tests.server.running import client_for, serving
from tests.server.sdk_types import REQUESTS, examples, fields_of

BODIES = {
    "/v1/chat/completions": (ChatBody, {"messages": [user("Hi")]}),
    "/v1/completions": (TextBody, {"prompt": "Hi"}),
    "/v1/responses": (ResponsesBody, {"input": "Hi"}),
    "/v1/messages": (MessagesBody, {"messages": [user("Hi")]}),
}
HISTORY = {"/v1/chat/completions": "messages", "/v1/responses": "input", "/v1/messages": "messages"}


@pytest.fixture(scope="module")
def engine():
    return load(synthetic("tiny-tags"), n_ctx=4096)


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, defaults={"temperature": 0, "max_tokens": 6}) as url:
        yield client_for(url)


def prompt_of(engine, kind, body):
    job = kind.model_validate(body).job()
    return engine.apply_template(job.engine_messages, job.tools, **job.request(engine, {})).text


@pytest.mark.parametrize(("path", "sdk_type"), REQUESTS)
def test_every_field_of_the_sdks_is_known(path, sdk_type, caplog):
    (kind, least), notices, complaints = BODIES[path], Notices(), set()
    for name, hint in fields_of(sdk_type).items():
        for value in examples(hint):
            try:
                kind.model_validate(least | {name: value}, context=ReplyWarnings(notices))
            except ValidationError as error:
                if "is not supported. " not in str(error):
                    complaints.add(f"{name}: {error.errors()[-1]['loc']} {value!r:.200}")
    unknown = re.findall(r"unknown field '(.*)'", caplog.text)
    assert (unknown, complaints) == ([], set())


@pytest.mark.parametrize(("path", "sdk_type"), [pair for pair in REQUESTS if pair[0] in HISTORY])
def test_every_history_of_the_sdks_is_rendered(engine, path, sdk_type):
    histories = [h for h in examples(fields_of(sdk_type)[HISTORY[path]]) if isinstance(h, list)]
    by_outline = {tuple(re.findall(r"'(?:type|role)': '(\w+)'", str(h))): h for h in histories}
    assert len(by_outline) > 10
    for history in by_outline.values():
        try:
            prompt = prompt_of(engine, BODIES[path][0], {HISTORY[path]: [*history, user("Last")]})
        except (ValidationError, InvalidOptionError) as error:
            pytest.fail(f"{history} was refused: {error}")
        assert "Last" in prompt


def test_every_field_of_llama_servers_manual_is_known():
    manual = (llama_cpp() / "tools/server/README.md").read_text("utf-8")
    for route, kind in [
        ("/completion", CompletionBody),
        ("/v1/chat/completions", ChatBody),
        ("/v1/messages", MessagesBody),
    ]:
        section = manual.partition(f"### POST `{route}`")[2].partition("\n### ")[0]
        names = re.findall(r"^`([\w.]+)`:", section.partition("**Response format")[0], re.M)
        given = BODIES.get(route, (None, {"prompt": "Hi"}))[1]
        left = kind._in_our_words(dict.fromkeys(names) | given | {"extra_params": {}})
        assert len(names) > 3
        assert left.keys() <= {*kind.model_fields, *kind.ignored, *kind.unheeded, *kind.refused}


def test_an_ignored_field_is_logged_once_and_a_refused_one_says_why(http, caplog):
    caplog.set_level(logging.WARNING, "pyllmtp")
    for _ in range(2):
        body = {"prompt": "Hi", "user": "me", "novel": 1, "best_of": 1}
        assert http.post("/v1/completions", json=body).status_code == 200
    assert [caplog.text.count(f"'{name}'") for name in ("user", "novel")] == [1, 1]
    for path, field in [
        ("/v1/completions", {"best_of": 2}),
        ("/v1/responses", {"conversation": "conv_1"}),
        ("/v1/responses", {"tools": [{"type": "local_shell"}]}),
        ("/v1/messages", {"mcp_servers": [{"name": "a"}]}),
    ]:
        reply = http.post(path, json=BODIES[path][1] | field)
        assert reply.status_code == 400 and "is not supported. " in reply.text


@pytest.mark.parametrize("joint", ["\n", "", None])
@pytest.mark.parametrize("kind", [ChatBody, MessagesBody])
def test_only_the_billing_line_is_dropped(engine, kind, joint):
    texts = ["x-anthropic-billing-header: cc_version=1.0; cch=11111;", "Be brief."]
    content = [{"type": "text", "text": t} for t in texts] if joint is None else joint.join(texts)
    prompts = [
        prompt_of(engine, kind, {"messages": [{"role": "system", "content": c}, user("Hi")]})
        for c in (content, "Be brief.")
    ]
    assert prompts[0] == prompts[1]


def test_what_claude_code_leaves_in_a_history_reaches_the_model(engine):
    encoded = data_url(pdf("Page text")).partition(",")[2]
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded}
    inside = [
        {"type": "document", "source": source, "title": "Report"},
        {"type": "document", "source": {"type": "text", "data": "Plain notes"}},
        {"type": "search_result", "source": "a.example", "title": "Hit", "content": "Found"},
        {"type": "tool_reference", "tool_name": "Fetch"},
        {"type": "image", "source": source},
    ]
    used = [
        {"type": kind, "id": "c", "name": kind, "input": {}}
        for kind in ("server_tool_use", "tool_use")
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": inside, "is_error": True}
    history = [user("Go."), {"role": "assistant", "content": used}, user([result])]
    prompt = prompt_of(engine, MessagesBody, {"messages": history})
    order = (
        "server_tool_use.*Error:.*Report.Page text.*Plain notes.*Found.*Fetch.*image was left out"
    )
    assert re.search(order, prompt, re.S)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatBody, {"messages": [user("Hi")], "reasoning_effort": "low"}),
        (ResponsesBody, {"input": "Hi", "reasoning": {"effort": "low"}}),
        (MessagesBody, {"messages": [user("Hi")], "output_config": {"effort": "low"}}),
    ],
)
def test_each_apis_effort_is_ours(engine, kind, body):
    assert kind.model_validate(body).job().request(engine, {})["reasoning_effort"] == "low"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": r"\d{2}-[ab]"}, r"\d\d-[ab]"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
        ({"guided_grammar": 'root ::= "x"'}, "x"),
        ({"extra_params": {"logit_bias": [["7", 99]]}}, "7{6}"),
    ],
)
def test_other_servers_constraints_work(http, fields, pattern):
    reply = http.post("/v1/completions", json={"prompt": "Hi"} | fields).json()
    assert re.fullmatch(pattern, reply["choices"][0]["text"])


def test_anthropics_older_output_format(http):
    shape = {"type": "json_schema", "schema": {"const": 7}}
    reply = http.post(
        "/v1/messages", json={"messages": [user("Hi")], "output_format": shape, "max_tokens": 99}
    )
    assert reply.json()["content"][0]["text"].strip() == "7"


def test_a_body_with_too_many_values_is_refused(http):
    assert (
        http.post("/completion", content=b'{"a":[' + b"[]," * 200_000 + b"1]}").status_code == 413
    )
    text = {"messages": [user("{[," * 200_000)]}
    assert http.post("/v1/messages/count_tokens", json=text).json()["input_tokens"] > 100_000


IMAGE = {"type": "image_url", "image_url": {"url": data_url(b"x")}}
OLD_IMAGE = {
    "/v1/chat/completions": {"messages": [user([IMAGE]), user("Hi")]},
    "/v1/responses": {
        "input": [user([{"type": "input_image", "image_url": data_url(b"x")}]), user("Hi")]
    },
    "/v1/messages": {
        "messages": [
            user([{"type": "image", "source": {"type": "base64", "data": "eA=="}}]),
            user("Hi"),
        ]
    },
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", OLD_IMAGE)
def test_a_new_image_with_no_projector_is_refused_and_the_reply_tells_of_an_old_one(
    http, path, stream
):
    ((field, history),) = OLD_IMAGE[path].items()
    refused = http.post(path, json={field: history[:1], "stream": stream})
    assert refused.status_code == 400 and "no projector" in refused.text
    reply = http.post(path, json={field: history, "stream": stream, "novel": 1}).raise_for_status()
    assert re.search(r'"warnings": ?\["Ignoring the unknown field .novel.*no projector', reply.text)
    assert "warnings" not in http.post(path, json={field: history[1:], "stream": stream}).text


def test_a_part_of_a_providers_own_is_refused_while_new_and_is_then_shown_whole(http):
    part = {"type": "web_page", "body": (text := "word " * 1500)}
    assert http.post("/apply-template", json={"messages": [user([part])]}).status_code == 400
    reply = http.post("/apply-template", json={"messages": [user([part]), user("Hi")]}).json()
    assert text in reply["prompt"] and "web_page" in reply["warnings"][0]


SEVEN, ANY_OBJECT = {"const": 7}, {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    "fields",
    [
        ANY_OBJECT | {"json_schema": SEVEN},
        ANY_OBJECT | {"guided_json": SEVEN},
        {"response_format": {"type": "json_schema", "json_schema": SEVEN}},
        {"response_format": {"type": "json_object", "schema": SEVEN}, "json_schema": SEVEN},
    ],
    ids=str,
)
def test_a_schema_binds_wherever_it_is_given(http, fields):
    assert (
        http.post("/v1/completions", json={"prompt": "Hi"} | fields).json()["choices"][0]["text"]
        == "7"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": SEVEN, "guided_json": {"const": 8}},
        {"json_schema": SEVEN, "response_format": {"type": "json_schema", "schema": {"const": 8}}},
        {"grammar": 'root ::= "a"', "guided_regex": "b"},
        {"guided_choice": ["a"], "guided_regex": "b"},
        {"tools": [{"name": "f"}, {"name": "f", "description": "Another."}]},
    ],
    ids=str,
)
def test_neither_of_two_things_that_conflict_is_dropped(http, fields):
    reply = http.post("/v1/chat/completions", json={"messages": [user("Hi")]} | fields)
    assert reply.status_code == 400 and re.search("two different|Two tools", reply.text)
