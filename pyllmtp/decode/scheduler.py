"""The scheduler: gives requests slots, prefills their prompts, and runs their rounds.

It has no thread or lock of its own. Only the engine thread calls it.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from time import perf_counter

from pyllmtp.cache.prefix import PrefixCache
from pyllmtp.decode.drafter import Drafter
from pyllmtp.decode.output import OutputQueue, Status
from pyllmtp.decode.planner import Planner
from pyllmtp.decode.repeatable import RepeatablePlanners
from pyllmtp.decode.request import Request
from pyllmtp.decode.round import run_round
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.decode.target import Target
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.results import Slot

# A stream with this many unread chunks no longer keeps the engine running, and gives up its slot
# if another request is waiting. It resumes from the prefix cache when its reader has caught up.
MAX_UNREAD_CHUNKS = 32
_MAX_PREFILL_SECONDS = 0.5  # for which prompts may delay the rounds of other requests
_CACHE_POLL_SECONDS = 0.1


class Scheduler:
    def __init__(
        self,
        planner: Planner,
        drafter: Drafter,
        target: Target,
        cache: PrefixCache,
        n_slots: int,
        repeatable: RepeatablePlanners | None = None,
    ) -> None:
        self._planner, self._repeatable = planner, repeatable
        self._target, self._drafter, self._cache, self._n_slots = target, drafter, cache, n_slots
        self._waiting: list[SequenceState] = []  # in order of arrival
        self._running: list[SequenceState] = []
        self._prefill_tps = 0.0
        self._prefill_seconds = 0.0  # since the last round
        self.pass_counts = 0, 0  # passes, and the sequences in them. Any thread may read it.

    def submit(self, request: Request, output: OutputQueue) -> None:
        sequence = SequenceState(request, output)
        self._enqueue(sequence)
        if not sequence.room:  # max_tokens=0
            sequence.finish_reason = "length"
            self._publish(sequence)

    def cancel(self, output: OutputQueue) -> None:
        """Stop the request that writes to `output`, unless it has ended already."""
        for sequence in [*self._running, *self._waiting]:
            if sequence.output is output:
                self._remove(sequence, Status.CANCELLED)

    def has_work(self) -> bool:
        """False if there is no request, or if all are waiting for their readers."""
        for sequence in self._running:
            if sequence.output.n_unread < MAX_UNREAD_CHUNKS:
                return True
        is_any_ready = any(not sequence.output.n_unread for sequence in self._waiting)
        return is_any_ready and not self._cache.is_backlogged

    def idle(self) -> float | None:
        """Call this when there is no work. Returns the longest sleep, if there is a limit."""
        self._cache.write_idle_slots()
        return _CACHE_POLL_SECONDS if self._waiting or self._cache.has_unwritten_slots else None

    def step(self) -> None:
        """Admit what fits, prefill at most one batch, and run a round if it is time for one.

        An error ends the requests that were being worked on, and the others go on.
        """
        if self._waiting:
            self._admit_waiting()
        if self._cache.n_shared_cells:
            self._make_room_to_grow()
        self._cache.write_idle_slots()
        prefilling = [sequence for sequence in self._running if sequence.n_uncomputed]
        if prefilling:
            # The prompt that has had the least time goes next, so short ones overtake long ones.
            sequence = min(prefilling, key=lambda s: s.stats.prompt_seconds)
            try:
                self._prefill(sequence)
            except Exception as error:
                self._fail([sequence], error)
            more_to_prefill = any(sequence.n_uncomputed for sequence in self._running)
            if more_to_prefill and self._prefill_seconds < _MAX_PREFILL_SECONDS:
                return
        self._prefill_seconds = 0.0
        is_simple = len(self._running) == 1 and not prefilling
        for batch in [self._running.copy()] if is_simple else self._decode_batches():
            try:
                self._decode(batch)
            except Exception as error:
                self._fail(batch, error)

    def slots(self) -> list[Slot]:
        running = {sequence.slot: sequence for sequence in self._running}
        return [
            Slot(slot, len(running[slot].tokens), replace(running[slot].stats))
            if slot in running
            else Slot(slot, self._cache.n_tokens_in(slot), None)
            for slot in range(self._n_slots)
        ]

    def preempt_all(self) -> None:
        """Empty the slots. The requests in them will resume from the prefix cache."""
        for sequence in self._running.copy():
            self._preempt(sequence)

    def fail_all(self, error: BaseException) -> None:
        self._fail([*self._running, *self._waiting], error)

    def _admit_waiting(self) -> None:
        for sequence in self._waiting.copy():
            if sequence.output.n_unread:  # preempted, and its reader is still behind
                continue
            if self._cache.is_backlogged or not self._make_room_for(sequence):
                return
            if any(other.slot == sequence.request.slot for other in self._running):
                continue
            try:
                self._admit(sequence)
            except Exception as error:
                self._fail([sequence], error)

    def _make_room_for(self, new: SequenceState) -> bool:
        """Preempt streams whose readers are far behind, until there are a slot and cells for it."""
        stalled = [s for s in self._running if s.output.n_unread >= MAX_UNREAD_CHUNKS]
        for sequence in stalled:
            if sequence.slot == new.request.slot or not self._fit([*self._running, new]):
                self._preempt(sequence)
        return self._fit([*self._running, new])

    def _fit(self, sequences: list[SequenceState]) -> bool:
        n_shared = self._cache.n_shared_cells
        return len(sequences) <= self._n_slots and (not n_shared or _n_cells(sequences) <= n_shared)

    def _make_room_to_grow(self) -> None:
        """Where the slots share the context, the newest requests wait until the others are done."""
        while not self._fit(self._running):
            self._preempt(max(self._running, key=lambda s: s.request.arrival_time))
        self._cache.evict_idle_slots(_n_cells(self._running))

    def _admit(self, sequence: SequenceState) -> None:
        started, request = perf_counter(), sequence.request
        for other in self._running:  # the new prompt may share a prefix with these
            self._cache.update(other.slot, other.key(other.n_computed))
        reuse = request.cache_prompt or sequence.was_preempted
        key, n_reserved = sequence.key(len(sequence.tokens) - 1), _n_cells(self._running)
        match = self._cache.admit(
            key,
            request.layout,
            reuse,
            request.slot,
            n_reserved,
            request.cache_scope,
            not request.cache_prompt,
            request.is_repeatable,
        )
        self._waiting.remove(sequence)
        sequence.began_alone = not self._running
        self._running.append(sequence)
        if not sequence.was_preempted:
            sequence.stats.cached_tokens = request.n_cells(match.n_cached)
        sequence.take_slot(match.slot, match.n_cached, match.checkpoints)
        self._maybe_checkpoint(sequence)
        self._drafter.begin(sequence)
        sequence.stats.prompt_seconds += perf_counter() - started

    def _prefill(self, sequence: SequenceState) -> None:
        started, start = perf_counter(), sequence.n_computed
        to_checkpoints = (p - start for p in sequence.checkpoint_positions if p > start)
        max_tokens = min([sequence.n_uncomputed, *to_checkpoints])
        if len(self._running) > 1:
            affordable = int(self._prefill_tps * _MAX_PREFILL_SECONDS)
            max_tokens = min(max_tokens, max(self._target.min_prefill_batch, affordable))

        self._count_pass(1)
        count, hidden = self._target.prefill(sequence, max_tokens)
        sequence.n_computed += count
        if start not in sequence.request.image_chunks:
            self._cache.checkpoint_costs.record_prefill(count, perf_counter() - started)
        self._drafter.prefill(sequence, hidden)
        self._maybe_checkpoint(sequence)
        if start == sequence.n_cached and sequence.n_uncomputed:  # the costs are now better known
            sequence.checkpoint_positions = {*self._cache.plan_checkpoints(sequence.slot).positions}

        seconds = perf_counter() - started
        sequence.stats.prompt_seconds += seconds
        sequence.publish_progress()
        self._prefill_seconds += seconds
        if max_tokens >= self._target.min_prefill_batch:
            self._prefill_tps = count / seconds

    def _decode_batches(self) -> list[list[SequenceState]]:
        """llama.cpp verifies in one pass only adjacent slots whose drafts have one length."""
        ready = [sequence for sequence in self._running if not sequence.n_uncomputed]
        ready.sort(key=lambda s: s.slot)
        # Slot minus rank is constant along a run of adjacent slots.
        runs = groupby(ready, lambda s: (s.slot - ready.index(s), _pass_settings(s.request)))
        return [list(run) for _, run in runs]

    def _decode(self, batch: list[SequenceState]) -> None:
        started = perf_counter()
        self._count_pass(len(batch))
        planner = self._planner
        if self._repeatable and len(batch) == 1 and batch[0].request.is_repeatable:
            planner = self._repeatable.planner_for(batch[0])
        if failures := run_round(planner, self._drafter, self._target, batch):
            for sequence, error in failures.items():
                self._fail([sequence], error)
            batch = [sequence for sequence in batch if sequence not in failures]
        for sequence in batch:
            if not sequence.finish_reason:
                self._maybe_checkpoint(sequence)
        seconds = perf_counter() - started
        for sequence in batch:
            sequence.stats.decode_seconds += seconds
            if sequence.request.streamed or sequence.finish_reason:
                self._publish(sequence)

    def _count_pass(self, n_sequences: int) -> None:
        self.pass_counts = self.pass_counts[0] + 1, self.pass_counts[1] + n_sequences

    def _maybe_checkpoint(self, sequence: SequenceState) -> None:
        position, seconds = sequence.n_computed, sequence.stats.decode_seconds
        planned = position in sequence.checkpoint_positions
        saved = self._cache.maybe_checkpoint(sequence.slot, position, planned, seconds)
        # After a periodic one, which the clock spaces: a longer answer has more false stop strings.
        if saved and not planned and not sequence.request.is_repeatable:
            sequence.allow_another_stop_checkpoint()

    def _publish(self, sequence: SequenceState) -> None:
        chunk = sequence.take_chunk()
        if sequence.finish_reason:
            self._remove(sequence, Status.FINISHED)
        sequence.output.put(chunk)

    def _fail(self, sequences: Iterable[SequenceState], error: BaseException) -> None:
        for sequence in sequences:
            if sequence.status in (Status.WAITING, Status.RUNNING):
                self._remove(sequence, Status.FAILED)
                sequence.output.put(error)

    def _preempt(self, sequence: SequenceState) -> None:
        self._remove(sequence, Status.WAITING)
        sequence.was_preempted = True
        self._enqueue(sequence)

    def _enqueue(self, sequence: SequenceState) -> None:
        insort(self._waiting, sequence, key=lambda s: s.request.arrival_time)

    def _remove(self, sequence: SequenceState, new_status: Status) -> None:
        """Take the sequence out of the queue, or out of its slot."""
        if sequence.status is Status.RUNNING:
            key = sequence.key(sequence.n_computed)
            self._cache.release(sequence.slot, key, intact=new_status is not Status.FAILED)
            self._running.remove(sequence)
        else:
            self._waiting.remove(sequence)
        sequence.set_status(new_status)


def _n_cells(sequences: list[SequenceState]) -> int:
    """The most KV cells that they can hold after the next round."""
    lengths = ((s.request, len(s.tokens) + min(s.room, MAX_DRAFT_TOKENS)) for s in sequences)
    return sum(request.n_cells(length) for request, length in lengths)


def _pass_settings(request: Request) -> object:
    return request.n_max, request.adaptive, request.adapter_scales
