"""One model of the router over time: its process, and the requests that use it."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import IO

from starlette.exceptions import HTTPException

from pyllmtp.apis.requests.fields import Json
from pyllmtp.router.entry import ModelEntry
from pyllmtp.router.process import ModelProcess

logger = logging.getLogger("pyllmtp")
Ticket = asyncio.Future[ModelProcess]  # one request's


class Model:
    def __init__(self, entry: ModelEntry, on_change: Callable[[], object]) -> None:
        self.entry, self._on_change = entry, on_change
        self.process: ModelProcess | None = None  # from its start to its end
        self.is_ready = False  # the process has loaded, and has not been told to stop
        self.stopping: asyncio.Task[None] | None = None
        self.loading: asyncio.Task[None] | None = None  # from when it joins the queue
        self.is_pinned = False  # that load goes on even if no request waits for it
        self.waiting: set[Ticket] = set()
        self.answering: set[Ticket] = set()
        self.n_drains = 0
        self.last_use, self.is_asleep = monotonic(), False
        self.exit_code = 0  # of a process that ended unasked
        self.facts: Json = {}  # what its last process gave for /v1/models
        self._conversations: IO[bytes] | None = None  # a file with no name

    @property
    def status(self) -> str:
        if self.is_ready or (self.stopping and not self.loading):
            return "loaded"
        return "loading" if self.loading else "sleeping" if self.is_asleep else "unloaded"

    @property
    def is_starting(self) -> bool:
        return bool(self.process) and not (self.is_ready or self.stopping)

    @contextmanager
    def draining(self) -> Iterator[None]:
        """New requests wait, so that the running ones can end."""
        self.n_drains += 1
        try:
            yield
        finally:
            self.n_drains -= 1
            self._on_change()

    def admit_waiting(self) -> None:
        assert self.process
        for ticket in filter(lambda ticket: not ticket.done(), self.waiting):
            ticket.set_result(self.process)
            self.answering.add(ticket)
        self.waiting.clear()

    def refuse_waiting(self, status: int, reason: str) -> None:
        for ticket in filter(lambda ticket: not ticket.done(), self.waiting):
            ticket.set_exception(HTTPException(status, reason))
        self.waiting.clear()

    def cancel_load(self) -> None:
        if self.loading:
            self.loading.cancel()
        self.loading, self.is_pinned = None, False

    async def start(self, folder: Path, keys: Sequence[str]) -> None:
        self.exit_code, self.is_asleep = 0, False
        self._conversations = self._conversations or tempfile.TemporaryFile()  # noqa: SIM115
        process = await ModelProcess.start(self.entry, folder, self._conversations, keys)
        self.process = process
        process.ended.add_done_callback(self._after_exit)
        key = {b"x-api-key": keys[0].encode()} if keys else {}
        self.facts = await process.facts_once_loaded(key)
        self.is_ready, self.last_use = True, monotonic()

    async def stop(self, keeps_conversations: bool = True) -> None:
        self.begin_stop(keeps_conversations)
        if self.stopping:
            await asyncio.wait([self.stopping])  # which goes on if the caller is cancelled

    def begin_stop(self, keeps_conversations: bool = True) -> None:
        if self.process and not self.stopping:
            logger.info("Unloading %s.", self.entry.name)
            work = self.process.stop(keeps_conversations and self.is_ready)
            self.stopping, self.is_ready = asyncio.create_task(work), False

    def forget_conversations(self) -> None:
        if self._conversations:
            self._conversations.close()

    def _after_exit(self, ended: asyncio.Task[int]) -> None:
        if not (self.stopping or ended.cancelled()):
            self.exit_code = ended.result()
            logger.error("%s ended with the exit code %d.", self.entry.name, self.exit_code)
        self.process, self.stopping, self.is_ready = None, None, False
        self._on_change()
