"""The engine thread, which alone touches the scheduler, the prefix cache and the contexts."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from pyllmtp.decode.scheduler import Scheduler
from pyllmtp.errors import PyllmtpError

logger = logging.getLogger("pyllmtp")

Message = Callable[[], object]  # it is run on the engine thread, between two steps
CLOSE_SECONDS = 8.0  # the longest wait for the thread, which leaves a process time to end in ten


def closed_during_request() -> PyllmtpError:
    return PyllmtpError("The engine was closed during this request.")


def _do_nothing() -> None:
    pass


class Shutdown(NamedTuple):
    """The steps of closing an engine, in order."""

    free: Message  # runs last, once no other thread is using the model
    begin: Message = _do_nothing  # runs on the closing thread, since the engine's may be stuck
    save: Message = _do_nothing


class EngineThread(threading.Thread):
    """Runs the messages in its inbox, then one step of the scheduler, and sleeps when idle.

    Other threads may call its public methods from a signal handler too. Only `stop` can block.
    """

    def __init__(self, scheduler: Scheduler, shutdown: Shutdown) -> None:
        super().__init__(name="pyllmtp-engine", daemon=True)
        self._scheduler, self._shutdown = scheduler, shutdown
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._users: list[int] = []  # the ids of the threads that are using the model right now
        self._close_deadline = 0.0
        self.stopping = False
        self.idle = True  # asleep with nothing to do, so that a fork would copy a consistent state
        self.shutdown_error: Exception | None = None

    @property
    def is_stuck_closing(self) -> bool:
        return self.stopping and monotonic() > self._close_deadline

    def send(self, message: Message) -> None:
        self._inbox.put(message)

    def wake(self) -> None:
        """Make the thread check again for work, as after a reader has taken a chunk."""
        self._inbox.put(_do_nothing)

    @contextmanager
    def using_model(self) -> Iterator[None]:
        """Keep the model loaded for the duration of the block. Raises if the engine is closed."""
        me = threading.get_ident()
        try:
            # Register before checking. The engine thread reads `_users` only after `stopping` is
            # set, so either it sees us or we see that.
            self._users.append(me)
            if self.stopping:
                raise PyllmtpError("This engine is closed. Create a new Engine.")
            yield
        finally:
            self._users.remove(me)
            if self.stopping:
                self.wake()

    def stop(self) -> None:
        """Shut down, and wait for that until CLOSE_SECONDS after the first call."""
        with suppress(PyllmtpError), self.using_model():
            self._close_deadline, self.stopping = monotonic() + CLOSE_SECONDS, True
            self._shutdown.begin()
        # A signal handler can run in the middle of `using_model`, and the collector on any thread.
        # Waiting there would deadlock, so the shutdown then finishes after we return.
        if self is threading.current_thread() or threading.get_ident() in self._users:
            return
        if (seconds := self._close_deadline - monotonic()) > 0:
            self.join(seconds)
            if self.is_alive():
                logger.warning(
                    "The engine is still waiting for a device or a disk after %.0f seconds. It "
                    "will finish closing in the background, unless the process ends first.",
                    CLOSE_SECONDS,
                )

    def run(self) -> None:
        while not self.stopping:
            self._guarded(self._take_turn)
        # Preempting first records the slots as intact, so that their conversations can be saved.
        self._guarded(self._scheduler.preempt_all)
        self._scheduler.fail_all(closed_during_request())
        self._shutdown_step(self._shutdown.save)
        # A user sends its messages before it leaves, so after this loop no request can arrive.
        while self._users or not self._inbox.empty():
            self._guarded(self._inbox.get())
            self._scheduler.fail_all(closed_during_request())
        self._shutdown_step(self._shutdown.free)

    def _take_turn(self) -> None:
        """Messages that arrive meanwhile wait for the next turn, or they could starve steps."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        if self.stopping:
            return
        if self._scheduler.has_work():
            self._scheduler.step()
            return
        timeout = self._scheduler.idle()
        self.idle = self._inbox.empty()
        try:
            message = self._inbox.get(timeout=timeout)
        except Empty:
            message = _do_nothing
        self.idle = False
        message()

    def _guarded(self, work: Message) -> None:
        """If this thread died, every reader would wait forever. So they get the error instead."""
        try:
            work()
        except BaseException as error:
            self._scheduler.fail_all(error)

    def _shutdown_step(self, step: Message) -> None:
        try:
            step()
        except Exception as error:
            self.shutdown_error = error
