"""The callers' side of the engine thread: submitting requests, and reading their chunks.

The threading rule:

1. The engine thread alone touches the scheduler, the sequences, the prefix cache, the draft
   sources and llama.cpp's contexts.
2. Other threads reach it only by messages (submit, cancel, call), and hear from it only through a
   request's `OutputQueue` or a call's reply.
3. Templates and tokenizing only read the model, so they run on the caller's thread, inside
   `using_model`. That keeps the model loaded, and does not exclude other threads.
4. The prefix cache hands copies of conversations to a thread that writes them to `cache_dir`.

Nothing here takes a lock.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from pyllmtp.decode.engine_thread import EngineThread, Shutdown, closed_during_request
from pyllmtp.decode.output import OutputQueue, Progress, Status
from pyllmtp.decode.request import Request
from pyllmtp.decode.scheduler import MAX_UNREAD_CHUNKS, Scheduler
from pyllmtp.errors import PyllmtpError
from pyllmtp.llama import flush_log
from pyllmtp.results import Chunk, Slot, Stats

Result = TypeVar("Result")

_POLL_SECONDS = 0.1  # how often a waiting reader updates its progress bar and checks for Ctrl-C


class EngineLoop:
    """Any thread may call it. If it is collected, or the interpreter exits, its thread stops."""

    def __init__(
        self, scheduler: Scheduler, shutdown: Shutdown, survives_fork: bool = False
    ) -> None:
        """`survives_fork` is true if llama.cpp needs no other thread or device for this model."""
        self._scheduler, self._shutdown, self._survives_fork = scheduler, shutdown, survives_fork
        self._open_outputs: set[OutputQueue] = set()  # each reader adds and removes its own
        self._start_thread()

    @property
    def load(self) -> tuple[int, int]:
        """How many requests are running, and how many are waiting for a slot."""
        statuses = [output.progress.status for output in self._open_outputs.copy()]
        return statuses.count(Status.RUNNING), statuses.count(Status.WAITING)

    @property
    def pass_counts(self) -> tuple[int, int]:
        return self._scheduler.pass_counts

    def using_model(self) -> AbstractContextManager[None]:
        """Keep the model loaded for the duration of the block. Raises if the engine is closed."""
        return self._thread.using_model()

    @contextmanager
    def submitted(
        self, requests: Sequence[Request], outputs: Sequence[OutputQueue]
    ) -> Iterator[None]:
        """Queue requests together. Leaving the block cancels those that have not ended."""
        scheduler = self._scheduler

        def submit_all() -> None:
            for request, output in zip(requests, outputs, strict=True):
                scheduler.submit(request, output)

        try:
            self._open_outputs.update(outputs)
            self._send(submit_all)
            yield
        finally:
            for output in outputs:
                self._open_outputs.discard(output)
                self._thread.send(partial(scheduler.cancel, output))
            flush_log()

    def read(
        self, request: Request, output: OutputQueue, on_wait: Callable[[], object]
    ) -> Iterator[Chunk]:
        """The chunks of a submitted request, up to its last. Raises the request's error."""
        while True:
            if chunk := self._take(request, output, _POLL_SECONDS):
                yield chunk
                if chunk.finish_reason:
                    return
            else:
                on_wait()

    async def read_async(
        self, request: Request, output: OutputQueue
    ) -> AsyncGenerator[Chunk, None]:
        """Submit a request, and yield its chunks without blocking the event loop."""
        arrived = asyncio.Event()
        output.on_put = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        with self.submitted([request], [output]):
            while True:
                arrived.clear()
                if chunk := self._take(request, output, 0):
                    yield chunk
                    if chunk.finish_reason:
                        return
                else:
                    await arrived.wait()

    def call_between_requests(self, function: Callable[[], Result]) -> Result:
        """Run `function` on the engine thread with every slot empty. Requests resume afterwards."""

        def with_empty_slots() -> Result:
            self._scheduler.preempt_all()
            return function()

        return self.call(with_empty_slots)

    def slots(self) -> list[Slot]:
        return self.call(self._scheduler.slots)

    def call(self, function: Callable[[], Result]) -> Result:
        """Run `function` on the engine thread, between two steps."""
        self._revive_after_fork()
        thread = self._thread
        reply: SimpleQueue[tuple[Result] | BaseException] = SimpleQueue()

        def run() -> None:
            try:
                if thread.stopping:
                    raise closed_during_request()
                reply.put((function(),))
            except BaseException as error:
                reply.put(error)

        self._send(run)
        if isinstance(result := reply.get(), BaseException):
            raise result
        return result[0]

    def close(self) -> None:
        """End all requests with an error, and wait until the engine thread has shut down."""
        _stop(self._thread, self._pid)
        flush_log()
        error, self._thread.shutdown_error = self._thread.shutdown_error, None
        if error:
            raise error

    def _take(self, request: Request, output: OutputQueue, timeout: float) -> Chunk | None:
        chunk = output.take(timeout)
        if not chunk:
            self._revive_after_fork()  # or we would wait forever for a thread that is not there
            if self._thread.is_stuck_closing:
                raise closed_during_request()
        elif output.n_unread >= MAX_UNREAD_CHUNKS - 1 or output.progress.status is Status.WAITING:
            self._thread.wake()  # it may have paused or preempted the request for this reader
        return request.check(chunk) if chunk and request.check else chunk

    def _send(self, message: Callable[[], None]) -> None:
        if self._thread.stopping:
            raise closed_during_request()
        if threading.current_thread() is self._thread:
            raise PyllmtpError("A callback cannot make requests of its own engine. Use another.")
        self._revive_after_fork()
        with self.using_model():
            self._thread.send(message)

    def _start_thread(self) -> None:
        self._pid = os.getpid()
        self._thread = EngineThread(self._scheduler, self._shutdown)
        self._thread.start()
        weakref.finalize(self, _stop, self._thread, self._pid)

    def _revive_after_fork(self) -> None:
        """A forked child inherits the engine's memory, but none of its threads."""
        if self._pid == os.getpid():
            return
        if not self._survives_fork or not self._thread.idle or self._thread.stopping:
            raise PyllmtpError(
                "This engine's threads stayed in the parent process when it forked. Create the "
                "Engine in the child, or use multiprocessing's 'spawn' start method."
            )
        self._start_thread()


def _stop(thread: EngineThread, pid: int) -> None:
    if pid == os.getpid():
        thread.stop()
    else:  # in a forked child there is no thread to stop, and the devices are the parent's
        thread.stopping = True


class AsyncStream:
    """Chunks for `async for`. Cancelling the reader, or calling `aclose`, stops the work."""

    def __init__(self, loop: EngineLoop, request: Request) -> None:
        self.stats: Stats = request.new_stats()  # they are updated while the request runs
        self.warnings = request.warnings
        self._request, self._output = request, OutputQueue(self.stats)
        self._chunks = loop.read_async(request, self._output)

    def watch_prefill(self, report: Callable[[Stats], object]) -> None:
        """The event loop calls `report` when the prefill starts, and after each of its batches.

        It gets a copy of the stats, in which `prompt_tokens` are those that are done.
        """
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

        def on_progress(progress: Progress) -> None:
            if progress.status is Status.RUNNING:
                n_done = self._request.n_cells(progress.n_prefilled)
                call_soon(report, replace(self.stats, prompt_tokens=n_done))

        self._output.on_progress = on_progress

    @property
    def slot(self) -> int:
        """The slot that it last had, or -1."""
        return self._output.progress.slot

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()
