"""A llama-server, or ik_llama.cpp's, started on loopback for one test or race."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

from tests.makers import ROOT

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def llama_server():
    if named := os.environ.get("LLAMA_SERVER"):
        return ROOT / named
    if built := list(ROOT.glob("build/llama-server-*/bin/llama-server")):
        return max(built, key=os.path.getmtime)
    return pytest.fail("Build the peer with `make llama-server`, or set LLAMA_SERVER.")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mtp_flags(depth):
    return ["--spec-type", "draft-mtp", "--spec-draft-n-max", depth] if depth else []


def peak_memory_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


class Peer:
    def __init__(self, model, *flags, binary=None):
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the peer)
        place = ["-m", model, "--host", "127.0.0.1", "--port", port, "-np", 1]
        command = map(str, [binary or llama_server(), *place, *flags])
        self.process = subprocess.Popen(list(command), stdout=self._log, stderr=self._log)
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def post(self, route, **body):
        request = urllib.request.Request(
            self._url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=3600) as response:
            return json.loads(response.read().decode(errors="replace"))

    def complete(self, prompt, max_tokens, **request):
        defaults = {"temperature": 0, "cache_prompt": False, "return_tokens": True}
        return self.post("/completion", prompt=prompt, n_predict=max_tokens, **defaults | request)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _wait_until_ready(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return _DIRECT.open(f"{self._url}/health", timeout=5).close()
            except OSError:
                time.sleep(0.05)
        raise RuntimeError(f"The peer did not start:\n{self.log()[-3000:]}")
