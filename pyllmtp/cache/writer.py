"""Writes conversations to the folder on a thread of its own, so that no stream waits for a disk."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from pyllmtp.cache.conversation import Conversation
from pyllmtp.cache.folder import Folder

logger = logging.getLogger("pyllmtp")

# A conversation is written once it has been idle for a second, and for longer if it is large. An
# agent's long one would otherwise be copied and written again after every tool call.
_MIN_IDLE_SECONDS, _BYTES_PER_IDLE_SECOND = 1.0, 250e6
_MAX_BACKLOG_BYTES = 1 << 30
_NOW = 0.0


def idle_seconds_before_writing(n_bytes: int) -> float:
    return max(_MIN_IDLE_SECONDS, n_bytes / _BYTES_PER_IDLE_SECOND)


class FolderWriter:
    """Any thread may call it. Its own thread runs only while something is to be written."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._due_times: dict[Conversation, float]  # an entry stays until it is on the disk
        self._reset()

    @property
    def pending(self) -> list[Conversation]:
        return list(self._due_times.copy())

    @property
    def is_writing(self) -> bool:
        return self._current is not None or _NOW in self._due_times.copy().values()

    @property
    def is_backlogged(self) -> bool:
        """True if much memory is held only because the disk is slow."""
        queued = (c for c, due in self._due_times.copy().items() if due == _NOW)
        return sum(c.n_bytes for c in queued if c is not self._current) > _MAX_BACKLOG_BYTES

    def write_when_idle(self, conversation: Conversation) -> None:
        self._schedule(
            conversation, monotonic() + idle_seconds_before_writing(conversation.n_bytes)
        )

    def write_now(self, conversation: Conversation) -> None:
        self._schedule(conversation, _NOW)

    def cancel(self, conversation: Conversation) -> None:
        with self._lock():
            self._due_times.pop(conversation, None)
            self._changed.notify_all()

    def erase(self, is_erased: Callable[[Conversation], bool]) -> None:
        """From the disk, and from what is still to be written."""
        with self._lock():
            self._due_times = {c: due for c, due in self._due_times.items() if not is_erased(c)}
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._current and is_erased(self._current)))
        self.folder.erase(is_erased)

    def write_all_now(self) -> None:
        with self._lock():
            self._due_times = dict.fromkeys(self._due_times, _NOW)
            self._changed.notify_all()

    def wait(self) -> None:
        """Until everything that was to be written now has been."""
        with self._lock():
            self._changed.wait_for(lambda: not self.is_writing)

    def _reset(self) -> None:
        self._pid, self._changed = os.getpid(), threading.Condition()
        self._due_times = {}
        self._current: Conversation | None = None
        self._has_thread = False

    def _lock(self) -> threading.Condition:
        if self._pid != os.getpid():  # after a fork, the thread and its work are the parent's
            self._reset()
        return self._changed

    def _schedule(self, conversation: Conversation, due_time: float) -> None:
        if conversation.stays_in_memory:
            return
        with self._lock():
            self._due_times[conversation] = due_time
            self._changed.notify_all()
            if self._has_thread:
                return
            self._has_thread = True
        try:
            threading.Thread(target=self._run, name="pyllmtp-cache-writer", daemon=True).start()
        except RuntimeError:  # Python starts no thread once it is exiting
            self.write_all_now()
            self._run()

    def _run(self) -> None:
        while conversation := self._take_next():
            try:
                # The engine thread may drop checkpoints meanwhile.
                self.folder.write(
                    replace(conversation, checkpoints=conversation.checkpoints.copy())
                )
            except Exception:
                logger.exception("A conversation could not be saved to cache_dir.")
            with self._changed:
                self._current = None
                self.cancel(conversation)
            del conversation  # its memory is free before the next wait

    def _take_next(self) -> Conversation | None:
        """The most recently used goes first, since the process may end before the last is done."""
        with self._changed:
            while self._due_times:
                now = monotonic()
                if due := [c for c, due_time in self._due_times.items() if due_time <= now]:
                    self._current = max(due, key=lambda conversation: conversation.last_used)
                    return self._current
                self._changed.wait(min(self._due_times.values()) - now)
            self._has_thread = False
            return None
