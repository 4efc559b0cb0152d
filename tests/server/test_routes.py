"""llama-server's routes and fields, beyond one plain answer."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from langchain_openai import OpenAI

from pyllmtp import PyllmtpError
from tests.conftest import PROMPT, load, needs_our_kernels, user
from tests.makers import synthetic
from tests.peer import Peer
from tests.server.running import client_for, events_of, serving, wait_until

GREEDY = {"temperature": 0, "max_tokens": 8}
LONG = list(range(1000, 1200))


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    settings = {"slot_folder": tmp_path_factory.mktemp("slots")}
    with serving(load(n_parallel=2, n_ubatch=32), **settings) as url, client_for(url) as client:
        yield client


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for entry in value for path in key_paths(entry, prefix)}
    entries = value.items() if isinstance(value, dict) else ()
    return {p for k, v in entries for p in {prefix + k} | key_paths(v, f"{prefix}{k}.")}


def test_replies_have_the_fields_of_llama_servers(http, tmp_path):
    text, chat = {"prompt": PROMPT} | GREEDY, {"messages": [user("Hi")]} | GREEDY
    requests = [
        ("/completion", text | {"n_probs": 2}),
        ("/completions", text | {"n_probs": 2, "post_sampling_probs": True}),
        ("/completion", text | {"prompt": [PROMPT, "Two"]}),
        ("/v1/completions", text),
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions/input_tokens", chat),
        ("/v1/messages/count_tokens", chat),
        ("/tokenize", {"content": PROMPT, "with_pieces": True}),
        ("/apply-template", chat),
        ("/slots/0?action=save", {"filename": "a"}),
        ("/slots/0?action=restore", {"filename": "a"}),
        ("/slots/0?action=erase", {}),
    ]
    flags = "-c", 1024, "-np", 2, "-dev", "none", "--slot-save-path", tmp_path
    with Peer(synthetic(), *flags) as peer:
        for path, body in requests:
            lacking = key_paths(peer.post(path, **body)) - key_paths(post(http, path, **body))
            # Those settings that we lack are refused or ignored by name in test_fields.py.
            assert not {p for p in lacking if not p.startswith("generation_settings.")}, path


@needs_our_kernels
def test_several_answers_and_several_prompts(http):
    sampled = {"temperature": 1, "max_tokens": 12, "seed": 3}
    reply = post(http, "/v1/completions", prompt=["One", "Two"], n=3, echo=True, **sampled)
    texts = [choice["text"] for choice in reply["choices"]]
    assert [text[:3] for text in texts] == ["One"] * 3 + ["Two"] * 3 and len({*texts[3:]}) > 1
    assert reply["usage"]["completion_tokens"] == 6 * 12
    for seed, text in enumerate(texts[3:], 3):
        alone = post(http, "/completion", prompt="Two", **sampled | {"seed": seed})
        assert "Two" + alone["content"] == text

    chat = sampled | {"messages": [user("Hi")], "n": 2, "enable_thinking": False}
    streamed = ["", ""]
    for event in events_of(http.post("/v1/chat/completions", json=chat | {"stream": True})):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["delta"].get("content") or ""
    whole = post(http, "/v1/chat/completions", **chat)["choices"]
    assert streamed == [choice["message"]["content"] for choice in whole]


@needs_our_kernels
def test_langchains_batch(http):
    chain = OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http, **GREEDY)
    expected = [post(http, "/completion", prompt=p, **GREEDY)["content"] for p in ("One", "Two")]
    assert chain.batch(["One", "Two"]) == expected


def test_a_previous_response(http):
    how = {"max_output_tokens": 6, "temperature": 0}
    first = post(http, "/responses", input="Hi", **how)
    second = post(http, "/v1/responses", input="More", previous_response_id=first["id"], **how)
    history = [user("Hi"), *first["output"], user("More")]
    counted = post(http, "/v1/responses/input_tokens", input=history)
    assert second["usage"]["input_tokens"] == counted["input_tokens"]
    assert http.get(f"/v1/responses/{first['id']}").json() == first
    http.delete(f"/v1/responses/{first['id']}").raise_for_status()
    gone = http.post("/v1/responses", json={"input": "x", "previous_response_id": first["id"]})
    assert gone.status_code == 400 and "whole history" in gone.text


def test_the_oldest_response_leaves_a_full_store(http, monkeypatch):
    monkeypatch.setattr("pyllmtp.server.response_store.MAX_RESPONSES", 2)
    ids = [post(http, "/responses", input="Hi", max_output_tokens=1)["id"] for _ in range(3)]
    assert [http.get(f"/v1/responses/{each}").status_code for each in ids] == [404, 200, 200]


def test_progress_and_timings_in_a_stream(http):
    body = {"prompt": LONG, "stream": True, "return_progress": True, "timings_per_token": True}
    events = events_of(http.post("/completion", json=GREEDY | body | {"cache_prompt": False}))
    done = [e["prompt_progress"]["processed"] for e in events if "prompt_progress" in e]
    assert (done[0], done[-1], done) == (0, len(LONG), sorted({*done}))
    assert max(after - before for before, after in pairwise(done)) <= 32 + 1  # a batch
    assert [event["timings"]["prompt_n"] for event in events[: len(done)]] == done
    assert all("timings" in event for event in events)
    assert events[-1]["generation_settings"]["n_predict"] == 8


def test_slots_are_saved_erased_and_restored(http):
    def cached():
        return post(http, "/completion", prompt=prompt, id_slot=1, **GREEDY)["timings"]["cache_n"]

    prompt = [7, *LONG]
    cached()
    saved = post(http, "/slots/1?action=save", filename="é 1.bin")["n_saved"]
    assert saved == http.get("/slots").json()[1]["n_prompt_tokens"] >= len(prompt)
    assert post(http, "/slots/1?action=erase")["n_erased"] == saved
    assert cached() == 0
    post(http, "/slots/1?action=erase")
    assert post(http, "/slots/1?action=restore", filename="é 1.bin")["n_restored"] == saved
    assert cached() == len(prompt) - 1
    for action, name in (
        ("1?action=save", "../a"),
        ("1?action=restore", "b"),
        ("2?action=erase", ""),
    ):
        assert http.post(f"/slots/{action}", json={"filename": name}).status_code == 400


def test_one_model_and_llama_servers_metrics(http):
    assert http.get("/v1/models/tiny").json() == http.get("/v1/models").json()["data"][0]
    assert http.get("/v1/models/other").status_code == 404

    def predicted():
        text = http.get("/metrics").text
        return float(re.search(r"^llamacpp:tokens_predicted_total (.*)", text, re.M)[1])

    before = predicted()
    post(http, "/completion", prompt=PROMPT, **GREEDY)
    wait_until(lambda: predicted() == before + 8)


def test_one_log_line_for_each_request_with_none_of_its_text(http, caplog):
    caplog.set_level(logging.INFO, "pyllmtp.requests")
    post(http, "/completion", prompt="A secret", adaptive=False, **GREEDY)
    wait_until(lambda: caplog.messages)
    http.post("/v1/chat/completions", json={"messages": [user("x")], "grammar": 'a secret "'})
    http.post("/v1/embeddings", json={"input": "A secret"})
    answered, *refused = [r.getMessage() for r in caplog.records if r.name == "pyllmtp.requests"]
    assert re.search(r"prompt 2 tokens .0 cached.*prefill.*decode.*head \d+/\d+", answered)
    assert [re.search(r"refused with (\d+)", line)[1] for line in refused] == ["400", "501"]
    assert "secret" not in "".join([answered, *refused])


def test_the_log_gives_no_prefill_speed_for_a_prompt_that_was_all_cached(http, caplog):
    caplog.set_level(logging.INFO, "pyllmtp.requests")
    for _ in range(2):
        post(http, "/completion", prompt=PROMPT, **GREEDY | {"cache_prompt": True})
    wait_until(lambda: any("cached), no prefill |" in line for line in caplog.messages))


def is_closed(engine):
    try:
        return engine.check_health()
    except PyllmtpError:
        return True


def test_a_sleeping_server_frees_the_model_and_keeps_the_conversations():
    engine = load()
    with serving(engine, sleep_after=0.3, reload=load) as url, client_for(url) as http:
        first = post(http, "/completion", prompt=LONG, **GREEDY)
        wait_until(lambda: is_closed(engine))
        for path in "/health", "/metrics", "/slots", "/v1/models", "/props":
            reply = http.get(path).raise_for_status()
        assert reply.json()["is_sleeping"]
        with ThreadPoolExecutor() as pool:
            again = [*pool.map(lambda _: post(http, "/completion", prompt=LONG, **GREEDY), "ab")]
        for reply in again:
            assert reply["tokens_predicted"] == first["tokens_predicted"]
            assert reply["timings"]["cache_n"] == len(LONG) - 1


def test_a_failed_wake_shows_in_the_health_until_one_succeeds():
    engine, models = load(), iter([Path("absent.gguf"), "tiny"])
    with (
        serving(engine, sleep_after=0.3, reload=lambda: load(next(models))) as url,
        client_for(url) as http,
    ):
        wait_until(lambda: is_closed(engine))
        for status in 503, 200:
            assert http.post("/tokenize", json={}).status_code == status
            assert (reply := http.get("/health")).status_code == status
            assert ("absent.gguf" in reply.text) == (status == 503)
