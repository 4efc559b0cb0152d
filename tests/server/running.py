"""A real server on loopback: in this process, where a script can stand in for the model, or not."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from pyllmtp.server.run import Server
from pyllmtp.server.service import Settings


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def client_for(url, **more):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, **more)


@contextmanager
def serving(engine, **settings):
    """Gives the URL, and closes the engine at the end. `engine` may be a future."""
    if not isinstance(loading := engine, Future):
        (loading := Future()).set_result(engine)
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = Server(loading, Settings(["tiny"], **settings))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def launched(*flags, **popen):
    """`pyllmtp serve` once it has loaded. It has `url`, and its log in `said` and `rest`."""
    command = [sys.executable, "-m", "pyllmtp", "serve", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            process.said = ""
            while not re.search("Loaded|Ready to load", process.said):
                line = process.stderr.readline()
                assert line, process.said
                process.said += line
            process.url = re.search(r"https?://\S+|\S+\.sock", process.said)[0]
            process.rest = ThreadPoolExecutor(1).submit(process.stderr.read)  # or the pipe fills
            yield process
        finally:
            process.kill()


def events_of(reply):
    lines = reply.raise_for_status().text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
