"""A llama-server binary, or ik_llama.cpp's, run on loopback."""

import functools
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pyllmtp.errors import InvalidOptionError, PyllmtpError

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOAD_SECONDS = 1800


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@functools.cache
def _usage(binary: Path) -> str:
    try:
        shown = subprocess.run([binary, "--help"], capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InvalidOptionError(f"Cannot run {binary}: {error}. Give a llama-server.") from None
    usage = (shown.stdout + shown.stderr).decode(errors="replace")
    if "--port" not in usage:
        raise InvalidOptionError(f"{binary} has no --port. Give the path of a llama-server.")
    return usage


def peer_name(binary: Path) -> str:
    return "ik_llama.cpp" if "--run-time-repack" in _usage(binary) else "llama-server"


def peer_version(binary: Path) -> str:
    shown = subprocess.run([binary, "--version"], capture_output=True, timeout=60, check=False)
    found = re.search(rb"^version: *(.+)", shown.stdout + shown.stderr, re.MULTILINE)
    return found[1].decode(errors="replace").strip() if found else "unknown"


def best_flags(binary: Path, depth: int, sampled: bool = False) -> list[str]:
    """The fastest way that we know to run this peer with a draft depth."""
    if peer_name(binary) == "ik_llama.cpp":
        return ["-rtr", *["--spec-type", f"mtp:n_max={depth},p_min=0.0"] * bool(depth)]
    drafts = ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(depth)]
    if sampled and "--spec-draft-sampling" in _usage(binary):
        drafts += ["--spec-draft-sampling", "probabilistic"]
    return ["--load-mode", "none"] * ("--load-mode" in _usage(binary)) + drafts * bool(depth)


class Peer:
    def __init__(self, binary: Path, model: Path, *flags: object) -> None:
        self._binary, port = binary, free_port()
        self._completions = 0
        self.url = f"http://127.0.0.1:{port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the peer)
        slots = [] if "-np" in flags else ["-np", 1]
        command = [binary, "-m", model, "--host", "127.0.0.1", "--port", port, *slots, *flags]
        plain = {
            k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_ARG", "LLAMA_API"))
        }
        self.process = subprocess.Popen(
            list(map(str, command)), stdout=self._log, stderr=self._log, env=plain
        )
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def post(self, route: str, **body: Any) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with DIRECT.open(request) as response:
            return json.loads(response.read().decode(errors="replace"))

    def complete(self, prompt: list[int], max_tokens: int, **request: Any) -> Any:
        defaults = {"temperature": 0, "cache_prompt": False, "return_tokens": True}
        self._completions += 1
        return self.post("/completion", prompt=prompt, n_predict=max_tokens, **defaults | request)

    def timings(self, prompt: list[int], max_tokens: int, **request: Any) -> dict[str, float]:
        """A peer may refuse to send text that is not UTF-8. Its log has the timings even so."""
        try:
            return dict(self.complete(prompt, max_tokens, **request)["timings"])
        except OSError as error:
            time.sleep(0.2)
            times = re.findall(r"eval time = +([\d.]+) ms / +(\d+) tokens", self.log())
            times = times[2 * (self._completions - 1) :]  # each completion logs two
            if len(times) != 2:
                raise PyllmtpError(f"The peer failed ({error}):\n{self.log()[-1500:]}") from None
        figures = map(float, (figure for pair in times for figure in pair))
        return dict(
            zip(("prompt_ms", "prompt_n", "predicted_ms", "predicted_n"), figures, strict=True)
        )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _LOAD_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), DIRECT.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.02)
        raise PyllmtpError(f"{self._binary} did not start:\n{self.log()[-1500:]}")
