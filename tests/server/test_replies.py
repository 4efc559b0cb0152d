"""Replies fit the SDKs' types strictly, and tell the truth about how they ended."""

import json
from types import SimpleNamespace

import anthropic.types
import openai.types
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.chat.scripted import CHAT_FAMILIES, WEATHER, scripted
from tests.conftest import load, user
from tests.server.running import client_for, events_of, serving

QWEN = CHAT_FAMILIES["qwen"]
CALLING = QWEN.think % "Hm." + "Wait." + QWEN.call % "New York"
FUNCTION = WEATHER["function"]
APIS = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk, {"tools": [WEATHER]}),
    "/v1/responses": (Response, ResponseStreamEvent, {"tools": [{"type": "function"} | FUNCTION]}),
    "/v1/messages": (
        anthropic.types.Message,
        anthropic.types.RawMessageStreamEvent,
        {
            "tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}],
            "thinking": {"type": "adaptive"},
        },
    ),
}


@pytest.fixture(scope="module")
def server():
    engine = load(QWEN.model(), n_ctx=1024)
    with (
        serving(engine, defaults={"temperature": 0}, keep_alive=60) as url,
        client_for(url) as http,
    ):

        def ask(path, script, **body):
            """The whole reply and the events of the same one, both validated."""
            body = {"input" if "responses" in path else "messages": [user("Go")]} | body
            with scripted(engine, script):
                whole = http.post(path, json=body).raise_for_status().json()
                events = events_of(http.post(path, json=body | {"stream": True}))
            APIS[path][0].model_validate(whole, strict=True)
            TypeAdapter(list[APIS[path][1]]).validate_python(events, strict=True)
            return whole, events

        yield SimpleNamespace(engine=engine, http=http, ask=ask)


@pytest.mark.parametrize("max_tokens", [1, 8, 200])
@pytest.mark.parametrize("path", APIS)
def test_replies_fit_the_sdks_types(server, path, max_tokens):
    more = {"top_logprobs": 2} if path != "/v1/messages" else {}
    whole, events = server.ask(path, CALLING, max_tokens=max_tokens, **APIS[path][2], **more)
    assert ("New York" in json.dumps(whole)) == (max_tokens == 200) and len(events) > 1


def test_a_plain_completion_fits_too(server):
    reply = server.http.post(
        "/v1/completions", json={"prompt": "A", "max_tokens": 3, "logprobs": 1}
    )
    assert openai.types.Completion.model_validate(reply.json(), strict=True).choices[0].logprobs


def test_a_cut_off_call_is_not_completed(server):
    size = len(server.engine.tokenize(CALLING.partition(" York")[0]))
    path = "/v1/responses"
    whole, events = server.ask(path, CALLING, max_output_tokens=size, **APIS[path][2])
    for response in whole, events[-1]["response"]:
        statuses = [item["status"] for item in (response, *response["output"])]
        assert statuses == ["incomplete", "completed", "completed", "incomplete"]
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(
            server.engine.tokenize("Hm.")
        )


def test_the_last_text_comes_before_the_finish_reason(server):
    _, events = server.ask("/v1/chat/completions", QWEN.think % "Hm." + "One two three")
    _role, *earlier, last = (event["choices"][0] for event in events)
    assert (last["delta"], last["finish_reason"]) == ({}, "stop")
    assert "".join(choice["delta"].get("content", "") for choice in earlier) == "One two three"


def test_a_full_context_is_not_called_max_tokens(server):
    whole, events = server.ask(
        "/v1/messages", "a " * 99, messages=[user("b " * 990)], max_tokens=99
    )
    reasons = {whole["stop_reason"], events[-2]["delta"]["stop_reason"]}
    assert reasons == {"model_context_window_exceeded"}


@pytest.mark.parametrize("stop", [None, "ree"])
def test_logprobs_join_to_the_content(server, stop):
    script, body = QWEN.think % "One." + "One 🦙 two three", {"logprobs": True, "stop": stop}
    whole, events = server.ask("/v1/chat/completions", script, **body)
    content = whole["choices"][0]["message"]["content"]
    for choices in whole["choices"], [event["choices"][0] for event in events[1:]]:
        entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
        assert "".join(entry["token"] for entry in entries) == content != ""
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == content


def call_of(name, **values):
    inside = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return QWEN.think % "Hm." + f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def test_codexs_namespaces_and_custom_tools_round_trip(server):
    tools = [
        {"type": "namespace", "name": "mcp__sky", "tools": [{"type": "function"} | FUNCTION]},
        {"type": "custom", "name": "patch"},
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    ]
    for script, expected in [
        (
            call_of("mcp__sky__weather", city="A", days=1),
            {"name": "weather", "namespace": "mcp__sky"},
        ),
        (call_of("patch", input='+ "a"'), {"type": "custom_tool_call", "input": '+ "a"'}),
        (call_of("tool_search", query="sky"), {"arguments": {"query": "sky"}}),
    ]:
        whole, events = server.ask("/v1/responses", script, tools=tools)
        for output in whole["output"], events[-1]["response"]["output"]:
            assert output[-1].items() >= expected.items()
        later = {"previous_response_id": whole["id"], "input": [], "tools": tools}
        reply = server.http.post("/v1/responses", json=later | {"max_output_tokens": 1}).json()
        assert reply["usage"]["input_tokens"] > whole["usage"]["total_tokens"]


def test_the_older_form_of_functions(server):
    whole, events = server.ask("/v1/chat/completions", CALLING, functions=[FUNCTION])
    (choice,), last = whole["choices"], events[-1]["choices"][0]
    assert json.loads(choice["message"]["function_call"]["arguments"])["city"] == "New York"
    assert choice["finish_reason"] == last["finish_reason"] == "function_call"
