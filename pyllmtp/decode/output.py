"""The queue that carries one request's output from the engine thread to its reader."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from queue import Empty, SimpleQueue
from typing import NamedTuple

from pyllmtp.results import Chunk, Stats


class Status(Enum):
    WAITING = auto()  # for a slot: it is new, or it was preempted
    RUNNING = auto()
    FINISHED = auto()
    CANCELLED = auto()
    FAILED = auto()


class Progress(NamedTuple):
    status: Status
    n_prefilled: int
    slot: int = -1


class OutputQueue:
    """The engine thread puts and the reader takes. The last item is a final chunk or an error.

    Only the engine thread writes `progress` and `stats`. Any thread may read them.
    """

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.progress = Progress(Status.WAITING, 0)
        self._items: SimpleQueue[Chunk | BaseException] = SimpleQueue()
        self.on_put: Callable[[], object] | None = None
        self.on_progress: Callable[[Progress], object] | None = None

    @property
    def n_unread(self) -> int:
        return self._items.qsize()

    def put(self, item: Chunk | BaseException) -> None:
        self._items.put(item)
        if self.on_put:
            with suppress(RuntimeError):  # the reader's event loop has closed
                self.on_put()

    def set_progress(self, progress: Progress) -> None:
        self.progress = progress
        if self.on_progress:
            with suppress(RuntimeError):
                self.on_progress(progress)

    def take(self, timeout: float) -> Chunk | None:
        """The next chunk, or None if none comes in time. Raises the request's error."""
        try:
            item = self._items.get(timeout=timeout)
        except Empty:
            return None
        if isinstance(item, BaseException):
            raise item
        return item
