"""How the router talks to a model's process, apart from HTTP: by lines on its standard input.

The first line is a `Handover`. UNLOAD asks the process to save its conversations and exit. The end
of the input means that the router is gone, and works as SIGTERM does.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

FLAG = "--behind-router"
UNLOAD = b"unload\n"


class Handover(NamedTuple):
    listener: int  # file descriptors
    conversations: int
    keys: Sequence[str]  # which a command line would show to other users

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def receive(cls, on_unload: Callable[[], object]) -> Self:
        # Python aborts if it exits while another thread waits in the buffered sys.stdin.
        lines = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)

        def watch() -> None:
            try:
                if lines.readline() == UNLOAD:
                    on_unload()
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

        handover = cls(*json.loads(lines.readline()))
        threading.Thread(target=watch, daemon=True).start()
        return handover
