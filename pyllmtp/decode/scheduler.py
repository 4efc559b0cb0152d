"""Whose turn it is. We have no thread: whichever reader is waiting takes the next step."""

import threading
from collections import deque
from time import perf_counter

from pyllmtp.decode.round import Drafter, Target, run_round
from pyllmtp.decode.sequence import Sequence
from pyllmtp.errors import DecodeError, PyllmtpError

# A reader this many chunks behind gives up its slot to a waiting request, and resumes later.
_MOST_UNREAD_CHUNKS = 32


class Scheduler:
    def __init__(self, target: Target, drafter: Drafter, slots: int = 1) -> None:
        self._target, self._drafter, self._slots = target, drafter, slots
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._turn = threading.Condition()
        self._stepping = self._closed = False

    def submit(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Take one step for everyone, or wait for another thread's, unless there is news."""
        mine = False
        try:
            with self._turn:
                if sequence.chunks or sequence.error:
                    return
                if self._closed:
                    raise PyllmtpError("The engine was closed during this request.")
                if self._stepping:
                    self._turn.wait()
                    return
                self._stepping = mine = True
            self._step()
        finally:
            if mine:
                with self._turn:
                    self._stepping = False
                    self._turn.notify_all()

    def close(self) -> None:
        """Returns once no thread is inside a step, and none will enter one."""
        with self._turn:
            self._closed = True
            self._turn.wait_for(lambda: not self._stepping)

    def _step(self) -> None:
        busy: list[Sequence] = []
        try:
            self._seat(busy)
            if reading := next((s for s in self._running if s.unread), None):
                busy[:] = [reading]
                self._prefill(reading)
            busy[:] = sorted((s for s in self._running if not s.unread), key=lambda s: s.slot)
            if busy:
                self._round(busy)
        except BaseException as error:
            # Even Ctrl-C may leave a cache half changed, so the requests in this step end here.
            ours = isinstance(error, Exception)
            for sequence in busy:
                sequence.error = error if ours else DecodeError("The request was interrupted.")
            if not ours or not busy:
                raise

    def _seat(self, busy: list[Sequence]) -> None:
        self._running = [s for s in self._running if not s.done]
        for _ in range(len(self._waiting)):
            sequence = self._waiting.popleft()
            if sequence.done:
                continue
            if sequence.chunks or (slot := self._free_slot()) is None:
                self._waiting.append(sequence)
                continue
            sequence.slot, busy[:] = slot, [sequence]
            self._running.append(sequence)
            started = perf_counter()
            self._target.begin(sequence)
            self._drafter.begin(sequence)
            sequence.stats.prompt_seconds += perf_counter() - started

    def _free_slot(self) -> int | None:
        if len(self._running) < self._slots:
            return min(set(range(self._slots)) - {s.slot for s in self._running})
        for sequence in self._running:
            if len(sequence.chunks) >= _MOST_UNREAD_CHUNKS:
                self._running.remove(sequence)
                self._waiting.append(sequence)
                return sequence.slot
        return None

    def _prefill(self, sequence: Sequence) -> None:
        started = perf_counter()
        self._drafter.read(sequence, self._target.prefill(sequence))
        sequence.stats.prompt_seconds += perf_counter() - started

    def _round(self, sequences: list[Sequence]) -> None:
        started = perf_counter()
        run_round(self._target, self._drafter, sequences)
        seconds = perf_counter() - started
        for sequence in sequences:
            sequence.stats.decode_seconds += seconds
            sequence.publish()
