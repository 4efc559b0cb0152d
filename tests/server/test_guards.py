"""Keys, origins, limits, and clients that wait, stall or leave."""

import gzip
import json
import socket
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from pyllmtp.decode.target import ModelTarget
from pyllmtp.llama.model import Model
from pyllmtp.server import bodies
from tests.cache.test_prefix import words
from tests.conftest import load, user
from tests.makers import made
from tests.makers.projector import bitmap, write_projector
from tests.server.running import client_for, serving, wait_until

HELLO = {"messages": [user("Hi")], "max_tokens": 2}
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "stream": True, "n_probs": 100}


@pytest.fixture(scope="module")
def engine():
    return load(n_ctx=16_384, n_ubatch=64, mmproj=made(write_projector))


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, max_queue=1, keep_alive=0.01) as url, client_for(url) as client:
        yield client


@pytest.fixture
def gate(monkeypatch):
    """Each batch of a prompt waits for one release of this."""
    batches, prefill = threading.Semaphore(0), ModelTarget.prefill
    monkeypatch.setattr(
        ModelTarget, "prefill", lambda *a: batches.acquire(timeout=60) and prefill(*a)
    )
    yield batches
    batches.release(1000)


def test_health_while_loading_and_keys_on_every_other_route():
    loading = Future()
    with serving(loading, keys=["sesame", "other"]) as url, client_for(url) as http:
        key = {"x-api-key": "sesame"}
        assert http.get("/health").status_code == 503
        assert http.post("/v1/messages", json=HELLO, headers=key).status_code == 503
        loading.set_result(load())
        assert http.get("/health").json() == {"status": "ok"}
        paths = http.get("/openapi.json", headers=key).json()["paths"]
        for path in {*paths, "/openapi.json", "/absent"} - {"/health"}:
            for wrong in {}, {"authorization": "Bearer sesam"}, {"x-api-key": "é".encode()}:
                method = next(iter(paths.get(path, ["get"])))
                assert http.request(method, path, headers=wrong).status_code == 401
        assert http.get("/props", headers={"authorization": "bearer other"}).status_code == 200


def test_other_origins_are_refused_unless_allowed(http):
    def status(client, **headers):
        return client.post("/tokenize", json={}, headers=headers).status_code

    assert (
        status(http, origin=str(http.base_url)) == status(http, origin="http://localhost:1") == 200
    )
    assert status(http, origin="http://localhost.example") == status(http, origin="null") == 403
    assert status(http, origin="http://192.0.2.1:80", host="192.0.2.1:80") == 200  # our own page
    assert status(http, origin="http://page.example", host="page.example") == 403
    page = {"origin": "http://page.example", "access-control-request-method": "POST"}
    with serving(load(), origins=[page["origin"]], keys=["k"]) as url, client_for(url) as other:
        assert other.options("/tokenize", headers=page).headers["access-control-allow-origin"]
        assert status(other, **page, authorization="Bearer k") == 200
        assert status(other, origin="http://else.example", authorization="Bearer k") == 403


def test_no_url_is_fetched_and_no_file_is_read(http, tmp_path):
    (tmp_path / "a.bmp").write_bytes(bitmap(1))
    with socket.create_server(("127.0.0.1", 0)) as ours:
        ours.setblocking(False)
        places = f"http://127.0.0.1:{ours.getsockname()[1]}/a", f"file://{tmp_path}/a.bmp"
        for place in *places, f"{tmp_path}/a.bmp":
            for part in (
                {"type": "image_url", "image_url": {"url": place}},
                {"type": "image", "image": place},
            ):
                reply = http.post("/v1/chat/completions", json=HELLO | {"messages": [user([part])]})
                assert reply.status_code == 400 and "data URL" in reply.text
            schema = {"json_schema": {"$ref": place}}
            assert http.post("/v1/chat/completions", json=HELLO | schema).status_code == 400
        with pytest.raises(BlockingIOError):
            ours.accept()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"messages": [', 400, "JSON"),
        (b"\xff\xfe\xfd", 400, "JSON"),
        (b"[]", 400, "The body"),
        (b'{"a":' * 100_000, 400, "200 deep"),
        (b" " * (1 << 20) + b"{}", 413, "MiB"),
        ({"temperature": -1}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": 7}]}, 400, "messages.0.content"),
        ({"json_schema": {"type": "wrong"}}, 400, "wrong"),
        ({"grammar": 'root ::= "a"', "logit_bias": [[64, False]]}, 400, "bans every"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_bodies_in_the_dialects_own_form(http, monkeypatch, path, body, status, cause):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 1 << 20)
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    data = body if isinstance(body, bytes) else json.dumps(HELLO | no_thinking | body).encode()
    for content in data, iter([data]):  # with a length, and without
        reply = http.post(path, content=content)
        assert reply.status_code == status and cause in reply.json()["error"]["message"]
        assert reply.json().get("type") == ("error" if "messages" in path else None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_bodies_as_curl_powershell_and_javascript_send_them(http, encoding):
    body = json.dumps({"messages": [user("é 🦙 \ud83d \\ud83d")]}).encode(encoding)
    assert "é 🦙 \ufffd \\ud83d" in http.post("/apply-template", content=body).json()["prompt"]


@pytest.mark.parametrize(
    ("path", "ping"),
    [
        ("/v1/chat/completions", ":"),
        ("/v1/messages", "event: ping"),
        ("/v1/responses", "event: response.in_progress"),
    ],
)
def test_keep_alives_during_prefill(http, gate, path, ping):
    body = HELLO | {"input": "Hi", "stream": True, "cache_prompt": False}
    with http.stream("POST", path, json=body) as reply:
        lines = reply.iter_lines()
        assert len([next(line for line in lines if line == ping) for _ in range(3)]) == 3
        gate.release(9)
        assert any("length" in line or "max_" in line for line in lines)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_work_and_keeps_the_prefix(http, engine, gate, stream):
    body = {"prompt": words(stream, 640), "n_predict": 1, "stream": stream}
    gate.release(3)
    with http.stream("POST", "/completion", json=body):  # a whole reply begins in time too
        wait_until(
            lambda: any(o.progress.n_prefilled == 3 * 64 for o in [*engine._loop._open_outputs])
        )
    wait_until(lambda: engine.load == (0, 0))
    gate.release(100)
    cached = http.post("/completion", json=body | {"stream": False}).json()["timings"]["cache_n"]
    assert 3 * 64 <= cached <= 4 * 64


def test_a_full_queue_is_refused_at_once(http, engine, gate):
    with ThreadPoolExecutor(2) as pool:
        ask = lambda: http.post("/v1/messages", json=HELLO | {"cache_prompt": False})  # noqa: E731
        waiting = [pool.submit(ask) for _ in range(2)]
        wait_until(lambda: engine.load == (1, 1))
        refused = ask()
        gate.release(9)
        assert [reply.result().status_code for reply in waiting] == [200, 200]
    assert (refused.status_code, refused.json()["error"]["type"]) == (503, "overloaded_error")


def test_a_reader_that_stalls_holds_up_nobody(http, engine):
    with ExitStack() as stack:
        stack.enter_context(http.stream("POST", "/completion", json=ENDLESS))
        wait_until(lambda: engine.load == (1, 0))
        assert http.post("/v1/messages", json=HELLO).json()["usage"]["output_tokens"] == 2
        assert sum(engine.load) == 1
    wait_until(lambda: engine.load == (0, 0))


def test_a_body_in_an_encoding_that_is_not_read_is_refused_by_name(http):
    body = json.dumps({"content": "Café"}, ensure_ascii=False)
    assert (
        "UTF-8" in http.post("/tokenize", content=body.encode("latin-1")).json()["error"]["message"]
    )
    packed = http.post(
        "/tokenize", content=gzip.compress(body.encode()), headers={"content-encoding": "gzip"}
    )
    assert packed.status_code == 415 and "gzip" in packed.text


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": [1, "ab cd " * 500_000]}, "context"),
        ("/v1/completions", {"prompt": ["Hi", "ab cd " * 40_000], "n": 128}, "context"),
        ("/v1/completions", {"prompt": "a" * 300_000, "n": 256}, "times its n"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"a" * 300: 1}}, "256 characters"),
        ("/v1/messages", {"messages": [user("a")] * 9000}, "8192 messages"),
        (
            "/v1/responses",
            {"input": "a", "tools": [{"name": f"t{i}"} for i in range(3000)]},
            "1024 tools",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_request_is_refused_before_the_work(
    http, engine, monkeypatch, path, body, cause
):
    sizes, tokenize = [], Model.tokenize
    monkeypatch.setattr(
        Model, "tokenize", lambda m, text, *a: sizes.append(len(text)) or tokenize(m, text, *a)
    )
    reply = http.post(path, json=body)
    assert reply.status_code in (400, 413) and cause in reply.text
    assert sum(sizes) < 200_000 and len(sizes) < 50


@pytest.mark.parametrize(
    "texts", [["a few words"] * 5000, [list(range(1000, 1900))] * 200], ids=["many", "long"]
)
def test_embeddings_hold_up_nobody_and_stop_with_their_clients(texts):
    engine = load(embeddings=True, pooling="mean", n_ubatch=32)
    body, embedder = json.dumps({"input": texts}).encode(), engine._loaded.resources.embedder
    head = (
        f"POST /v1/embeddings HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n".encode()
    )
    with engine, serving(engine) as url, client_for(url) as http:
        with ExitStack() as clients:
            for _ in range(12):
                address = http.base_url.host, http.base_url.port
                clients.enter_context(socket.create_connection(address)).sendall(head + body)
            wait_until(lambda: embedder.n_decodes > 5)
            http.post("/completion", json={"prompt": "Hi", "n_predict": 2}).raise_for_status()
        wait_until(lambda: not any(map(is_embedding, sys._current_frames().values())))
        assert embedder.n_decodes < 5000  # one client's whole work


def is_embedding(frame):
    return any(
        f.f_code.co_filename.endswith("routes/embeddings.py")
        for f, _ in traceback.walk_stack(frame)
    )
