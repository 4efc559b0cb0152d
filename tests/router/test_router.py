"""`pyllmtp serve` with several models, as processes."""

import asyncio
import os
from contextlib import contextmanager

import psutil
import pytest

from pyllmtp.router.entry import ModelEntry
from pyllmtp.router.process import has_room
from tests.conftest import user
from tests.makers import synthetic
from tests.server.running import client_for, events_of, launched, wait_until

KEY = {"x-api-key": "first"}
LONG = {"prompt": list(range(1000, 1300)), "n_predict": 4, "temperature": 0}
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "stream": True}


@contextmanager
def routing(folder, presets, *flags):
    for name, model in {"dense": synthetic(), "moe": synthetic("tiny-moe")}.items():
        (folder / f"{name}.gguf").symlink_to(model)
    (folder / "models.ini").write_text(f"[*]\nc = 16384\ndev = none\nt = 2\n{presets}")
    flags = "--models-dir", folder, "--models-preset", folder / "models.ini", "--port", 0, *flags
    environment = os.environ | {"HF_HUB_CACHE": str(folder / "hub"), "LLAMA_CACHE": ""}
    with (
        launched(*flags, "--api-key", "first,second", env=environment) as process,
        client_for(process.url, headers=KEY) as process.http,
    ):
        yield process


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    presets = "[dense]\nalias = fast\ntags = small\n[broken]\nmodel = absent.gguf"
    with routing(tmp_path_factory.mktemp("models"), presets, "--models-max", 1) as process:
        yield process


def statuses(router):
    return {model["id"]: model["status"] for model in router.http.get("/models").json()["data"]}


def loaded(router):
    return [name for name, status in statuses(router).items() if status["value"] == "loaded"]


def children(router):
    return psutil.Process(router.pid).children()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_swapped_out_model_comes_back_with_its_conversations(router):
    def ask(model, **headers):
        reply = router.http.post("/completion", json=LONG | {"model": model}, headers=headers)
        return reply.raise_for_status().json()

    first, other = ask("fast"), ask("moe")
    assert (first["model"], other["model"], loaded(router)) == ("dense", "moe", ["moe"])
    assert len(children(router)) == 1 and first["content"] != other["content"]
    back = ask("dense")
    assert back["timings"]["cache_n"] > 290 and back["content"] == first["content"]
    assert ask("dense", **{"x-api-key": "second"})["timings"]["cache_n"] == 0


def test_streams_stored_responses_and_facts_pass_through(router):
    http, chat = router.http, {"model": "dense", "messages": [user("Hi")], "max_tokens": 8}
    assert len(events_of(http.post("/v1/chat/completions", json=chat | {"stream": True}))) > 2
    asked = {"model": "dense", "input": "Hi", "max_output_tokens": 2}
    response = http.post("/v1/responses", json=asked).json()
    assert http.get(f"/v1/responses/{response['id']}").json() == response
    model = http.get("/v1/models/fast").json()
    assert (model["id"], model["tags"], model["max_model_len"]) == ("dense", ["small"], 16384)
    assert router.http.get("/props?model=dense").json()["model_alias"] == "dense"
    assert router.http.get("/props").json()["max_instances"] == 1
    assert "first" not in str([child.cmdline() for child in children(router)])


def test_what_it_refuses(router):
    http = router.http
    for reply, status, cause in [
        (http.post("/v1/chat/completions", json={"model": "gpt-4"}), 404, "dense, broken, moe"),
        (http.post("/models/load", json={"model": "gpt-4"}), 404, "no model 'gpt-4'"),
        (http.post("/completion", json=LONG), 400, "Name a model"),
        (http.post("/completion", content="{"), 400, "must be JSON"),
        (http.post("/completion", json={"model": "dense"}), 400, "prompt"),
        (http.post("/tokenize?autoload=false", json={"model": "moe"}), 400, "is not loaded"),
        (http.post("/absent", json={"model": "moe"}), 404, "Not Found"),
        (http.get("/models", headers={"x-api-key": "no"}), 401, "API key"),
        (http.get("/models", headers={"origin": "http://example.com"}), 403, "cors-origins"),
        (http.get("/models/sse"), 501, "no events"),
    ]:
        assert reply.status_code == status and cause in reply.text, reply.text
    assert loaded(router) == ["dense"]


def test_a_client_that_leaves_frees_its_slot_and_a_crash_ends_only_that_model(router):
    http, body = router.http, ENDLESS | {"model": "dense"}
    with http.stream("POST", "/completion", json=body) as reply:
        next(lines := reply.iter_lines())
    wait_until(lambda: not http.get("/slots?model=dense").json()[0]["is_processing"], 10)
    with http.stream("POST", "/completion", json=body) as reply:
        next(lines := reply.iter_lines())
        children(router)[0].kill()
        assert "dense failed while it answered" in [*filter(None, lines)][-1]
    assert statuses(router)["dense"]["exit_code"] == -9
    assert events_of(http.post("/completion", json=body | {"n_predict": 2}))[-1]["stop"]


def test_a_model_that_cannot_load_says_why(router):
    reply = router.http.post("/completion", json=LONG | {"model": "broken"})
    assert reply.status_code == 500 and "Cannot read absent.gguf" in reply.text
    assert statuses(router)["broken"]["failed"]


def test_two_that_fit_stay_loaded_and_none_outlives_the_router(tmp_path):
    with routing(tmp_path, "[dense]\nload-on-startup = 1", "--no-models-autoload") as router:
        http = router.http
        assert http.post("/completion", json=LONG | {"model": "moe"}).status_code == 400
        assert http.post("/models/load", json={"model": "moe"}).json() == {"success": True}
        wait_until(lambda: loaded(router) == ["dense", "moe"])
        http.post("/models/unload", json={"model": "dense"}).raise_for_status()
        (tmp_path / "new.gguf").symlink_to(synthetic())
        http.get("/models?reload=1").raise_for_status()
        assert (loaded(router), [*statuses(router)]) == (["moe"], ["dense", "moe", "new"])
        (child,) = children(router)
        router.kill()
        wait_until(lambda: has_ended(child), 15)


def test_an_idle_model_sleeps_and_sigterm_ends_a_running_answer(tmp_path):
    with routing(tmp_path, "", "--sleep-idle-seconds", 0.5) as router:
        http, body = router.http, LONG | {"model": "dense"}
        http.post("/completion", json=body).raise_for_status()
        wait_until(lambda: statuses(router)["dense"]["value"] == "sleeping")
        assert http.get("/metrics?model=dense").status_code == 400 and not children(router)
        with http.stream("POST", "/completion", json=body | ENDLESS | {"n_predict": -1}) as reply:
            next(lines := reply.iter_lines())
            router.terminate()
            assert "shutting down" in [*filter(None, lines)][-1]
        assert router.wait(15) == 0 and "Traceback" not in router.rest.result()


def test_a_plan_says_whether_there_is_room():
    entry = ModelEntry("tiny", "preset", [f"--model={synthetic()}", "-dev=none"], os.environ)
    assert [asyncio.run(has_room(entry, free)) for free in (1 << 36, 1 << 20)] == [True, False]
