"""The official clients, streamed and whole."""

import base64
import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.chat.scripted import CHAT_FAMILIES, WEATHER, scripted
from tests.conftest import load, user
from tests.makers import made
from tests.makers.projector import bitmap, write_projector
from tests.server.running import client_for, serving

pytestmark = pytest.mark.usefixtures("cheap_checkpoints")

ASK, ARGUMENTS = [user("Weather in Zürich?")], {"city": "Zürich", "days": 3}
SCHEMA = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
IMAGE = base64.b64encode(bitmap(1)).decode()
both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module", params=["qwen", "gemma"])
def server(request):
    family = CHAT_FAMILIES[request.param]
    engine = load(family.model(), n_ctx=2048, mmproj=made(write_projector))
    with serving(engine, defaults={"temperature": 0}) as url, client_for(url) as http:
        yield SimpleNamespace(
            engine=engine,
            http=http,
            openai=openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=url, api_key="-", max_retries=0),
            calling=lambda: scripted(
                engine, family.think % "Hm." + "Wait." + family.call % "Zürich"
            ),
            saying=lambda text: scripted(engine, family.think % "So." + text),
        )


def chat(server, streamed, **request):
    completions, request = server.openai.chat.completions, {"model": "m"} | request
    if not streamed:
        return completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(stream=True, stream_options={"include_usage": True}, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(server, streamed, **request):
    if not streamed:
        return server.openai.responses.create(model="m", **request)
    with server.openai.responses.stream(model="m", **request) as stream:
        events = list(stream)
    response = events[-1].response
    assert (
        "".join(e.delta for e in events if e.type.endswith("output_text.delta"))
        == response.output_text
    )
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


def message(server, streamed, **request):
    request = {"model": "m", "max_tokens": 200} | request
    if not streamed:
        return server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        return stream.get_final_message()


@both_ways
def test_a_tool_round_trip_in_chat_completions(server, streamed):
    with server.calling():
        first = chat(server, streamed, messages=ASK, tools=[WEATHER])
    said, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (said.role, said.reasoning_content, said.content) == ("assistant", "Hm.", "Wait.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    assert first.choices[0].finish_reason == "tool_calls"

    history = [
        *ASK,
        said.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "sleet"},
    ]
    second = chat(server, streamed, messages=history, tools=[WEATHER], max_completion_tokens=2)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
    assert (second.usage.completion_tokens, second.choices[0].finish_reason) == (2, "length")
    assert (
        "sleet" in server.http.post("/apply-template", json={"messages": history}).json()["prompt"]
    )


@both_ways
def test_a_tool_round_trip_in_responses(server, streamed):
    tools = [{"type": "function"} | WEATHER["function"], {"type": "web_search"}]
    with server.calling():
        first = respond(server, streamed, instructions="Be brief.", input=ASK, tools=tools)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, first.status) == (
        "Hm.",
        "Wait.",
        "completed",
    )
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sleet"}
    history = [*ASK, *(item.model_dump(exclude_none=True) for item in first.output), result]
    request = {"instructions": "Be brief.", "tools": tools, "max_output_tokens": 2}
    second = respond(server, streamed, input=history, **request)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
    assert second.usage.input_tokens > first.usage.total_tokens - 8
    assert second.incomplete_details.reason == "max_output_tokens"


@both_ways
def test_a_tool_round_trip_in_messages(server, streamed):
    def request(turn):
        lines = f"x-anthropic-billing-header: {turn}", "Be brief."
        return {
            "system": [{"type": "text", "text": line} for line in lines],
            "tools": [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}],
            "thinking": {"type": "enabled", "budget_tokens": 100},
        }

    with server.calling():
        first = message(server, streamed, messages=ASK, **request(1))
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "Wait.", ARGUMENTS)
    assert first.stop_reason == "tool_use"
    counted = server.anthropic.messages.count_tokens(model="m", messages=ASK, **request(1))
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sleet"}
    reminder = {"type": "text", "text": "Remember the task."}
    history = [*ASK, {"role": "assistant", "content": first.content}, user([result, reminder])]
    second = message(server, streamed, messages=history, max_tokens=2, **request(2))
    assert second.usage.cache_read_input_tokens >= counted.input_tokens - 1
    assert second.stop_reason == "max_tokens"


@both_ways
def test_schemas_and_stop_strings(server, streamed):
    shape = {"type": "json_schema", "name": "n", "schema": SCHEMA}
    with server.saying('{"n":7}'):
        wrapped = {"type": "json_schema", "json_schema": shape}
        texts = [
            chat(server, streamed, messages=ASK, response_format=wrapped)
            .choices[0]
            .message.content,
            respond(server, streamed, input="Go.", text={"format": shape}).output_text,
        ]
    assert [json.loads(text) for text in texts] == [{"n": 7}] * 2
    with scripted(server.engine, "one two"):
        stopped = message(server, streamed, messages=ASK, stop_sequences=[" two"])
    assert ([b.text for b in stopped.content], stopped.stop_sequence) == (["one"], " two")


def test_images_in_each_dialect(server):
    url, text = f"data:image/bmp;base64,{IMAGE}", {"type": "text", "text": "What?"}
    parts = [{"type": "image_url", "image_url": {"url": url}}, text]
    size = chat(server, False, messages=[user(parts)], max_tokens=1).usage.prompt_tokens
    assert (
        size > chat(server, False, messages=[user([text])], max_tokens=1).usage.prompt_tokens + 24
    )
    parts[0] = {"type": "input_image", "image_url": url}
    usage = respond(server, False, input=[user(parts)], max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == size - 1
    parts[0] = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": IMAGE},
    }
    usage = message(
        server, False, messages=[user(parts)], max_tokens=1, thinking={"type": "adaptive"}
    ).usage
    assert usage.cache_read_input_tokens == size - 1


@both_ways
def test_logprobs_and_plain_completions(server, streamed):
    request = {"max_tokens": 8, "ignore_eos": True, "temperature": 0, "logprobs": 2}
    expected = server.engine.generate("Once upon", **request)
    how = {"max_tokens": 8, "logprobs": 2, "stream": streamed, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(model="m", prompt=["Once upon"], **how)
    choices = [chunk.choices[0] for chunk in (reply if streamed else [reply])]
    assert "".join(choice.text for choice in choices) == expected.text
    scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
    assert scores == pytest.approx([entry.logprob for entry in expected.logprobs], abs=0.01)

    answer = chat(server, streamed, messages=ASK, max_tokens=5, logprobs=True, top_logprobs=3)
    entries = answer.choices[0].logprobs.content
    assert [(len(e.top_logprobs), e.top_logprobs[0].bytes) for e in entries[-5:]] == [
        (3, e.bytes) for e in entries[-5:]
    ]


def test_llama_servers_routes_with_a_depth_for_each_request(server):
    post = lambda route, **body: server.http.post(route, json=body).json()  # noqa: E731
    tokens = post("/tokenize", content="Ünd so weiter")["tokens"]
    assert post("/detokenize", tokens=tokens)["content"] == "Ünd so weiter"
    assert post("/tokenize", content="a", with_pieces=True)["tokens"][0]["piece"] == "a"
    for turn, depth in enumerate([0, 3, 0, 3]):
        with scripted(server.engine, " a b c d e f g h"):
            asked = {"speculative.n_max": depth, "n_predict": 8, "return_tokens": True}
            reply = post("/completion", prompt=tokens, **asked)
        timings = reply["timings"]
        assert (timings["draft_n"], timings["draft_n_accepted"]) == (2 * depth, 2 * depth)
        assert (reply["content"], reply["stop_type"]) == (" a b c d e f g h", "limit")
        assert timings["prompt_n"] == 1 or not turn
        tokens += reply["tokens"]

    lines = server.http.post(
        "/completion", json={"prompt": "a", "n_predict": 4, "stream": True}
    ).text
    assert json.loads(lines.rpartition("data: ")[2])["tokens_predicted"] == 4
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048 and props["modalities"]["vision"]
    assert [model.id for model in server.openai.models.list()] == ["tiny"]

    families = text_string_to_metric_families(server.http.get("/metrics").text)
    metrics = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert metrics["pyllmtp_accepted_by_position_total", "2"] >= 4
    assert metrics["pyllmtp_accepted_by_source_total", "script"] >= 12
    assert metrics["pyllmtp_rounds_total", "3"] >= 4 <= metrics["pyllmtp_rounds_total", "0"]
    assert metrics["pyllmtp_requests_total", "hit"] >= 3
    assert metrics["pyllmtp_requests_waiting",] == 0


@both_ways
def test_a_prediction_is_counted_in_usage(server, streamed, gpu_costs):
    request = {"messages": ASK, "max_tokens": 40, "extra_body": {"cache_prompt": False}}
    without = chat(server, streamed, **request)
    assert without.usage.completion_tokens_details.accepted_prediction_tokens == 0
    text = server.engine.detokenize(server.engine.chat(ASK, max_tokens=20, temperature=0).token_ids)
    prediction = {"type": "content", "content": text + " and then something else"}
    answer = chat(server, streamed, prediction=prediction, **request)
    assert answer.choices[0].message == without.choices[0].message
    details = answer.usage.completion_tokens_details
    assert 0 < details.accepted_prediction_tokens <= 20 and details.rejected_prediction_tokens > 0


def test_an_overlong_prompt_in_the_words_that_make_agents_compact(server):
    for streamed in False, True:
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 2048"
        ) as caught:
            chat(server, streamed, messages=[user("word " * 3000)])
        assert caught.value.code == "context_length_exceeded"
        with pytest.raises(
            anthropic.BadRequestError, match=r"too long: 30\d\d tokens > 2047 maximum"
        ):
            message(server, streamed, messages=[user("word " * 3000)])
    error = server.http.post("/completion", json={"prompt": "word " * 3_000_000}).json()["error"]
    assert (error["code"], error["type"], error["n_ctx"]) == (
        400,
        "exceed_context_size_error",
        2048,
    )


def test_an_overlong_prompt_fails_a_stream_of_responses_as_codex_expects(server):
    *_, last = server.openai.responses.create(model="m", input="word " * 3000, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_a_response_repeats_its_request_and_lists_its_input(server):
    tools = [{"type": "function"} | WEATHER["function"]]
    request = {"instructions": "Be brief.", "metadata": {"a": "b"}, "max_output_tokens": 1}
    response = respond(server, False, input=[user(text) for text in "abc"], tools=tools, **request)
    assert response.model_dump(include=request.keys()) == request
    assert response.tools[0].parameters == WEATHER["function"]["parameters"]
    items = server.openai.responses.input_items.list(response.id, limit=2)
    assert [item.content[0].text for item in items] == ["c", "b", "a"]


def test_the_models_through_anthropics_sdk(server):
    (model,) = server.anthropic.models.list()
    assert (model.type, model.display_name, model.created_at.year > 2000) == ("model", "tiny", True)
