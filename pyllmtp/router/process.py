"""One model's `pyllmtp serve`, and the `pyllmtp inspect` that plans it."""

import asyncio
import json
import logging
import secrets
import signal
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

import psutil

from pyllmtp.apis.requests.fields import Json
from pyllmtp.errors import ModelLoadError
from pyllmtp.router.client import FAILURES, ask
from pyllmtp.router.entry import ModelEntry
from pyllmtp.router.handover import FLAG, UNLOAD, Handover

logger = logging.getLogger("pyllmtp.models_log")
logger.setLevel(logging.INFO)  # each process has already chosen what to log
_COMMAND = sys.executable, "-P", "-m", "pyllmtp"  # -P keeps the current folder's modules out
_POLL_SECONDS = 0.05
_PLAN_SECONDS = 120


class ModelProcess:
    """It listens on a socket in a folder that only this user can open."""

    def __init__(self, entry: ModelEntry, process: Process, socket_file: Path) -> None:
        self._entry, self._process, self.socket_file = entry, process, socket_file
        self._last_line = ""  # of its log, which is the reason if it fails
        self.ended = asyncio.create_task(self._relay_log())  # its result is the exit code

    @classmethod
    async def start(
        cls, entry: ModelEntry, folder: Path, conversations: IO[bytes], keys: Sequence[str]
    ) -> Self:
        socket_file = folder / secrets.token_hex(4)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(socket_file))
            listener.listen()
            handover = Handover(listener.fileno(), conversations.fileno(), keys)
            process = await asyncio.create_subprocess_exec(
                *(*_COMMAND, "serve", *entry.arguments, FLAG, f"--alias={entry.name}"),
                stdin=PIPE,
                stderr=PIPE,
                env=entry.environment,
                pass_fds=(handover.listener, handover.conversations),
                start_new_session=True,  # Ctrl-C reaches the router alone
            )
        assert process.stdin
        process.stdin.write(handover.encode())
        return cls(entry, process, socket_file)

    async def facts_once_loaded(self, headers: dict[bytes, bytes]) -> Json:
        """Its entry of /v1/models. Raises if it ends first."""
        while not self.ended.done():
            asking = ask(self.socket_file, "GET", "/v1/models", headers.items(), b"")
            with suppress(*FAILURES):
                async with asking as reply:
                    body = b"".join([part async for part in reply.body])
                if reply.status == 200 and not self.ended.done():
                    return dict(json.loads(body)["data"][0])
            await asyncio.wait([self.ended], timeout=_POLL_SECONDS)
        raise ModelLoadError(self.why_it_ended())

    def why_it_ended(self) -> str:
        if (exit_code := self._process.returncode) is not None and exit_code < 0:
            cause = " A system that runs out of memory does that." * (-exit_code == signal.SIGKILL)
            return f"Its process was ended by the signal {-exit_code}.{cause}"
        return self._last_line.removeprefix("pyllmtp: ") if exit_code else "Its process stopped."

    @property
    def mapped_bytes(self) -> int:
        """The system counts these as free, since it could drop them and read them again."""
        try:
            return int(getattr(psutil.Process(self._process.pid).memory_info(), "shared", 0))
        except psutil.Error:
            return 0

    async def stop(self, keeps_conversations: bool) -> None:
        assert self._process.stdin
        if keeps_conversations and not self.ended.done():
            self._process.stdin.write(UNLOAD)
        else:
            self._process.stdin.close()
        await asyncio.wait([self.ended], timeout=self._entry.stop_timeout)
        if self._process.returncode is None:
            logger.warning("[%s] is killed, since it did not exit in time.", self._entry.name)
            self._process.kill()
        await asyncio.wait([self.ended])

    async def _relay_log(self) -> int:
        assert self._process.stderr and self._process.stdin
        rest = b""
        while data := await self._process.stderr.read(1 << 16):
            *lines, rest = (rest + data).replace(b"\r", b"\n").split(b"\n")
            for line in filter(bytes.strip, lines):
                self._last_line = line.decode(errors="replace")
                logger.info("[%s] %s", self._entry.name, self._last_line)
        self.socket_file.unlink(missing_ok=True)
        exit_code = await self._process.wait()
        self._process.stdin.close()
        return exit_code


async def has_room(entry: ModelEntry, free_host_bytes: int) -> bool:
    """Whether its plan would lack no memory now. False if it cannot even be planned."""
    planning = await asyncio.create_subprocess_exec(
        *(*_COMMAND, "inspect", *entry.arguments, "--json"),
        f"--host-memory={max(1, free_host_bytes >> 20)}M",
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=DEVNULL,
        env=entry.environment,
    )
    try:
        output, _ = await asyncio.wait_for(planning.communicate(), _PLAN_SECONDS)
        return json.loads(output).get("lacks_memory") is False
    except (TimeoutError, ValueError):
        return False
    finally:
        with suppress(ProcessLookupError):
            planning.kill()
