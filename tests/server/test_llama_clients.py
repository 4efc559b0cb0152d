"""What llama-server's own clients rely on."""

import pytest

from pyllmtp.options import EngineOptions, resolve
from tests.chat.test_templates import LEVELS
from tests.conftest import load, user
from tests.server.running import client_for, events_of, serving, wait_until

CHAT = {"messages": [user("Hello")], "temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def http():
    engine = load(n_ctx=256, n_batch=16, embeddings=True, pooling="mean", chat_template=LEVELS)
    with serving(engine, tags=["code"]) as url, client_for(url) as client:
        yield client


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/completion"])
def test_a_full_context_has_its_own_type_of_error(http, path):
    body = {"messages": [user("a " * 300)]} if "chat" in path else {"prompt": "a " * 300}
    assert http.post(path, json=body).json()["error"]["type"] == "exceed_context_size_error"


@pytest.mark.parametrize("with_progress", [False, True])
def test_the_role_comes_first_alone_and_once(http, with_progress):
    body = CHAT | {"stream": True, "n": 2, "return_progress": with_progress}
    choices = [e["choices"][0] for e in events_of(http.post("/v1/chat/completions", json=body))]
    for index in 0, 1:
        first, *rest = [choice["delta"] for choice in choices if choice["index"] == index]
        assert first == {"role": "assistant", "content": None}
        assert any(d.get("content") for d in rest) and not any("role" in d for d in rest)


def test_a_small_batch_is_raised_and_tags_are_listed(http):
    assert resolve(EngineOptions, {"n_batch": "16"})["n_batch"] == 32
    assert http.get("/v1/models").json()["data"][0]["tags"] == ["code"]


def test_a_message_is_either_continued_or_followed(http):
    body = CHAT | {"messages": [user("Hi"), {"role": "assistant", "content": "Ho"}]}
    for both in False, True:
        more = {"continue_final_message": True, "add_generation_prompt": both}
        assert http.post("/v1/chat/completions", json=body | more).status_code == 200 + 200 * both


def test_verbose_shows_the_prompt(http):
    def ask(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    reply = ask("/v1/chat/completions", **CHAT, verbose=True)
    assert reply["__verbose"]["prompt"] == ask("/apply-template", **CHAT)["prompt"]
    assert reply["__verbose"]["content"] == reply["choices"][0]["message"]["content"]
    assert "__verbose" not in ask("/v1/chat/completions", **CHAT)
    reply = ask("/v1/completions", prompt="Hello", max_tokens=2, verbose=True)
    assert reply["__verbose"]["prompt"] == "Hello" and "Hello" not in reply["choices"][0]["text"]


def test_an_embeddings_input_may_have_text_parts(http):
    parts = [{"type": "text", "text": text} for text in ("hello ", "world")]
    reply = http.post("/v1/embeddings", json={"input": ["hello world", {"content": parts}]})
    plain, joined = (row["embedding"] for row in reply.json()["data"])
    assert joined == pytest.approx(plain, abs=1e-5)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    refused = http.post("/v1/embeddings", json={"input": {"content": [*parts, image]}})
    assert refused.status_code == 400 and "text parts" in refused.text


@pytest.mark.parametrize("effort", ["high", "max"])
def test_a_count_refuses_an_effort_that_the_template_lacks(http, effort):
    chat = {"messages": [user("Hello")]}
    for path, body in {
        "/v1/chat/completions/input_tokens": chat | {"reasoning_effort": effort},
        "/v1/responses/input_tokens": {"input": "Hello", "reasoning": {"effort": effort}},
        "/v1/messages/count_tokens": chat | {"output_config": {"effort": effort}},
    }.items():
        reply = http.post(path, json=body)
        assert reply.status_code == (400 if effort == "max" else 200)
        assert ("low, high" in reply.text) == (effort == "max")


def test_a_responses_stream_has_progress_and_timings(http):
    body = {"input": "word " * 100, "max_output_tokens": 2, "stream": True, "return_progress": True}
    events = events_of(http.post("/v1/responses", json=body | {"cache_prompt": False}))
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert sum("prompt_progress" in event for event in events) > 3
    assert events[-1]["timings"]["predicted_n"] == 2


def test_metrics_say_when_the_server_started_and_do_not_change_in_a_sleep():
    with serving(load(), sleep_after=0.5, reload=load) as url, client_for(url) as http:
        http.post("/completion", json={"prompt": "Hi", "n_predict": 2}).raise_for_status()
        awake = http.get("/metrics")
        wait_until(lambda: http.get("/props").json()["is_sleeping"])
        assert http.get("/metrics").text == awake.text
        assert int(awake.headers["Process-Start-Time-Unix"]) > 1e9
