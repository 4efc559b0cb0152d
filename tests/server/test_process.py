"""The server as a process: it ends when told, stays responsive, and listens as its flags say."""

import signal
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from pyllmtp.frontend.inputs import InputProcessor
from tests.conftest import load, user
from tests.devices.workers import Worker
from tests.makers import synthetic
from tests.programs import program
from tests.server.running import client_for, launched, serving, wait_until

FLAGS = "-c", 1024, "--port", 0
SHORT = {"prompt": list(range(1000, 1100)), "n_predict": 2}


@pytest.fixture
def without_nohup():
    """A server keeps ignoring SIGHUP if it inherits that."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.mark.usefixtures("without_nohup")
@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL], ids=str)
def test_a_conversation_outlasts_the_process(tmp_path, ending):
    flags = synthetic(), *FLAGS, "-dev", "none", "--cache-dir", tmp_path
    with launched(*flags) as process, client_for(process.url) as http:
        http.post("/completion", json=SHORT).raise_for_status()
        if ending == signal.SIGKILL:
            wait_until(lambda: list(tmp_path.glob("*.session")))
        process.send_signal(ending)
        process.wait(10)
    with launched(*flags) as process, client_for(process.url) as http:
        assert http.post("/completion", json=SHORT).json()["timings"]["cache_n"] > 90


def test_sigterm_ends_a_server_whose_worker_has_stalled():
    with (
        closing(Worker()) as worker,
        launched(synthetic(), *FLAGS, "--rpc", worker.endpoint, "-dev", "RPC0") as process,
        client_for(process.url) as http,
    ):
        endless = {"prompt": "Hi", "ignore_eos": True, "stream": True}
        with http.stream("POST", "/completion", json=endless) as reply:
            next(lines := reply.iter_lines())  # noqa: F841 (dropping it would disconnect)
            worker.process.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            process.terminate()
            process.wait(12)


def test_a_lost_worker_shows_in_the_health_and_then_ends_the_server():
    with (
        closing(Worker()) as worker,
        launched(synthetic(), *FLAGS, "--rpc", worker.endpoint, "-dev", "RPC0") as process,
        client_for(process.url) as http,
    ):
        worker.close()
        assert http.post("/completion", json=SHORT).status_code == 500
        reply = http.get("/health")
        assert reply.status_code == 503 and "went away" in reply.text
        assert process.wait(30) == 1 and "went away" in process.rest.result().splitlines()[-1]


def test_a_slow_input_holds_up_nobody(monkeypatch):
    entered, released = threading.Event(), threading.Event()
    builder = InputProcessor.prompt_builder.func
    slow = property(lambda inputs: entered.set() or (released.wait(30) and builder(inputs)))
    with serving(load()) as url, client_for(url) as http, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(InputProcessor, "prompt_builder", slow)
        counting = pool.submit(
            http.post, "/v1/messages/count_tokens", json={"messages": [user("a")]}
        )
        assert entered.wait(30)
        assert http.get("/health").status_code == 200
        assert (
            "logprob" in http.post("/completion", json=SHORT | {"n_probs": 2, "stream": True}).text
        )
        assert not counting.done()
        released.set()
        assert counting.result().status_code == 200


def test_https_a_unix_socket_and_a_log_file(tmp_path):
    key, certificate, log = (tmp_path / name for name in ("key.pem", "cert.pem", "log"))
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    make = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    secure = "--ssl-key-file", key, "--ssl-cert-file", certificate, "--log-file", log
    with launched(synthetic(), *FLAGS, "-dev", "none", *secure) as process:
        with client_for(process.url, verify=ssl.create_default_context(cafile=certificate)) as http:
            assert process.url.startswith("https:") and "<title>pyllmtp" in http.get("/").text
            http.post("/completion", json=SHORT).raise_for_status()
        wait_until(lambda: "/completion: prompt 100 tokens" in log.read_text())

    with socket.socket(socket.AF_UNIX) as stale:  # as a killed server leaves it
        stale.bind(path := str(tmp_path / "a.sock"))
    with (
        launched(synthetic(), "-c", 512, "-dev", "none", "--host", path),
        client_for("http://localhost", transport=httpx.HTTPTransport(uds=path)) as http,
    ):
        assert http.get("/health").status_code == 200
