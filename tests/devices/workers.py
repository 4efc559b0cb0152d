"""RPC workers on loopback. They stand in for GPUs wherever there is none."""

import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

from pyllmtp.bench.peer import free_port
from tests.makers import ROOT


class Worker:
    def __init__(self, port=None):
        self.port = port or free_port()
        self.endpoint = f"127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "pyllmtp", "worker", "--port", str(self.port), "-t", "1"]
        self.process = subprocess.Popen(
            [*command, "-dev", "CPU"], cwd=ROOT, stdout=subprocess.DEVNULL
        )
        while self.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.05)
        raise RuntimeError("The worker did not start.")

    def close(self):
        self.process.kill()
        self.process.wait()


class Meter:
    """A relay before a worker, which counts what a loop asks of a device."""

    COMMANDS = {8: "reads", 19: "reads", 10: "graphs built", 16: "graphs reused"}  # noqa: RUF012

    def __init__(self, worker):
        self.counts = Counter()
        self._worker, self._listener = worker, socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                worker = socket.create_connection(("127.0.0.1", self._worker.port))
                for end in client, worker:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for relay in self._commands, self._replies:
                    threading.Thread(target=relay, args=(client, worker), daemon=True).start()

    def _commands(self, client, worker):
        with suppress(OSError), client.makefile("rb") as stream:
            while header := stream.read(9):  # a command byte, and the size of what follows
                self.counts[self.COMMANDS.get(header[0], "other")] += 1
                worker.sendall(header + stream.read(int.from_bytes(header[1:], "little")))
            worker.shutdown(socket.SHUT_WR)

    def _replies(self, client, worker):
        with suppress(OSError), client, worker:
            while data := worker.recv(1 << 20):
                self.counts["bytes read"] += len(data)
                client.sendall(data)
