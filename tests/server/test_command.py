import os
import shlex
import signal
import socket

import pytest

from pyllmtp.cli import main
from pyllmtp.cli.listening import listen
from tests.conftest import user
from tests.makers import made, synthetic
from tests.makers.projector import write_projector
from tests.server.running import client_for, launched

LINE = """--n-gpu-layers 99 --cpu-moe --cpu-moe-draft --parallel 1
--ctx-size 163840 --threads 8 --threads-batch 16 --cache-type-k q8_0 --cache-type-v q8_0
--flash-attn on --no-mmap --seed 3407 --port 0 --host 127.0.0.1 --temp 0.6 --top-p 0.95 --top-k 20
--min-p 0.00 --spec-type draft-mtp --spec-draft-n-max 2
--chat-template-kwargs '{"preserve_thinking": true}' --jinja"""


def test_a_llama_server_line_works_and_sigterm_ends_it(tmp_path):
    files = "--model", synthetic("tiny-moe"), "--mmproj", made(write_projector)
    flags = *files, *shlex.split(LINE), "--cache-dir", tmp_path
    with launched(*flags) as process, client_for(process.url) as http:
        body = {"messages": [user("Hi")], "max_tokens": 24, "adaptive": False}
        replies = [http.post("/v1/chat/completions", json=body).json() for _ in range(2)]
        assert replies[0]["choices"] == replies[1]["choices"]
        assert replies[0]["timings"]["draft_n_accepted"] and replies[0]["model"] == "model.gguf"
        settings = http.get("/props").json()["default_generation_settings"]
        assert (settings["n_ctx"], settings["params"]["top_k"]) == (163840, 20)

        endless = {"prompt": "Hi", "ignore_eos": True, "stream": True}
        with http.stream("POST", "/completion", json=endless) as reply:
            next(lines := reply.iter_lines())
            process.send_signal(signal.SIGTERM)
            assert "shutting down" in [*filter(None, lines)][-1]
        assert process.wait(30) == 0
        assert "Traceback" not in process.rest.result() and "anyone" not in process.said
    assert list(tmp_path.glob("*.session"))


def test_short_forms_and_variables():
    variables = {"MODEL": synthetic(only="trunk"), "SPEC_DRAFT_MODEL": synthetic(only="head")}
    variables |= {
        "CTX_SIZE": 512,
        "N_PARALLEL": 2,
        "ALIAS": "a,b",
        "NO_MMAP": 1,
        "CPU_MOE": "false",
    }
    environment = {f"LLAMA_ARG_{name}": str(value) for name, value in variables.items()}
    environment |= os.environ | {"LLAMA_API_KEY": "k"}
    flags = "--port 0 -c 2048 -t 2 -tb 2 -b 256 -ub 128 -ngl 0 -fa auto -ctk f16 -ctv f16"
    flags += " -ot x=CPU -ts 1"
    with launched(*flags.split(), env=environment) as process, client_for(process.url) as http:
        assert f"MTP head: {synthetic(only='head')}" in process.said
        assert "2 x 1024 tokens" in process.said and "127.0.0.1" in process.url
        assert http.get("/v1/models").status_code == 401
        models = http.get("/v1/models", headers={"x-api-key": "k"}).json()["data"]
        assert [model["id"] for model in models] == ["a", "b"]


def test_what_we_lack_is_refused_by_name(capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main(["serve", "-m", "x.gguf", "--tools", "a", "-nkvx", "--absent"])
    said = capsys.readouterr().err
    assert "has no -nkvx, --absent" in said and "--tools is not supported" in said
    monkeypatch.setenv("LLAMA_ARG_CONTEXT_SHIFT", "1")
    assert main(["serve", "-m", "x.gguf"]) == 1
    assert "LLAMA_ARG_CONTEXT_SHIFT" in capsys.readouterr().err


def test_a_missing_model_or_a_taken_port_ends_it():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, cause in (
            (0, "Cannot read absent.gguf"),
            (taken.getsockname()[1], "another --port"),
        ):
            with (
                pytest.raises(AssertionError, match=cause),
                launched("absent.gguf", "--port", port),
            ):
                pass


def test_exposure_with_no_key_warns(capsys, monkeypatch):
    class Exposed:
        def setsockopt(self, *_): ...
        def getsockname(self):
            return "0.0.0.0", 8080

    monkeypatch.setattr(socket, "create_server", lambda *_, **__: Exposed())
    for guarded in False, True:
        listen("0.0.0.0", 8080, guarded)
        assert ("Set --api-key" in capsys.readouterr().err) != guarded
