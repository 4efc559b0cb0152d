"""The prefix cache: picks a slot for a prompt, and fills it with the longest reusable prefix."""

import logging
from bisect import insort
from dataclasses import replace
from time import monotonic, perf_counter, time
from typing import NamedTuple

from pyllmtp.cache.checkpoint_costs import CheckpointCosts
from pyllmtp.cache.checkpoints import CheckpointPlan, CheckpointSchedule, PromptLayout
from pyllmtp.cache.conversation import COPY_SPEEDUP, UNSCOPED, Conversation, Scope, TokenKey
from pyllmtp.cache.folder import Folder
from pyllmtp.cache.slots import SlotMemory
from pyllmtp.cache.writer import FolderWriter, idle_seconds_before_writing
from pyllmtp.errors import DecodeError

logger = logging.getLogger("pyllmtp")
_MAX_STORED = 256  # conversations in host memory; each is compared with every prompt
# Over budget, conversations are thinned to this many checkpoints before a whole one is evicted.
_MIN_CHECKPOINTS = 4
_SLOW_COPY_BYTES = 256 << 20  # copying a larger state delays the first token noticeably


class CacheMatch(NamedTuple):
    slot: int
    n_cached: int  # the slot holds this many tokens of the prompt
    checkpoints: CheckpointPlan


class PrefixCache:
    """Conversations live in the slots, then in `budget` bytes of host memory, then in a folder.

    A slot is busy from `admit` until `release`. The cache knows token ids, and nothing of requests.
    """

    def __init__(
        self,
        memory: SlotMemory,
        n_slots: int,
        budget: int,
        folder: Folder | None = None,
        max_checkpoints: int = 32,
        n_shared_cells: int = 0,
        checkpoint_costs: CheckpointCosts | None = None,
    ) -> None:
        """`n_shared_cells` is the size of the context, if the slots share it."""
        self._memory, self._budget = memory, budget
        self._max_checkpoints, self.n_shared_cells = max_checkpoints, n_shared_cells
        self._writer = FolderWriter(folder) if folder else None
        # These two are ordered from least to most recently used.
        self._in_slot = {slot: Conversation() for slot in range(n_slots)}
        self._stored: list[Conversation] = []
        self._busy: dict[int, CheckpointSchedule | None] = {}  # None if it takes no checkpoints
        # By busy slot: the stored turn that it continues, which returns if the request fails.
        self._earlier_turns: dict[int, Conversation] = {}
        self._write_times: dict[int, float] = {}  # by idle slot: when it is due in the folder
        self.checkpoint_costs = checkpoint_costs or CheckpointCosts()

    @property
    def bytes(self) -> int:
        """The host memory in use. Conversations can share a checkpoint, which counts once."""
        held = [*self._in_memory, *self._earlier_turns.values()]
        return sum({id(array): array.nbytes for c in held for array in c.arrays}.values())

    @property
    def is_backlogged(self) -> bool:
        """True if no prompt should be admitted until the disk has caught up with evictions."""
        return bool(self._writer and self._writer.is_backlogged)

    @property
    def has_unwritten_slots(self) -> bool:
        return bool(self._write_times)

    def admit(
        self,
        key: TokenKey,
        layout: PromptLayout,
        reuse: bool = True,
        slot: int | None = None,
        n_reserved: int = 0,
        scope: Scope = UNSCOPED,
        stays_in_memory: bool = False,
        is_repeatable: bool = False,
    ) -> CacheMatch:
        """Take a free slot, and load as long a prefix of `key` into it as is cached anywhere.

        `n_reserved` is the number of cells that the busy slots need. If `is_repeatable`, no
        timing decides where its checkpoints go.
        """
        key = key if reuse else key[:0]
        source = self._best_source(key, scope)
        if slot is None and source:
            slot = self._slot_of(source)
        if slot is None or slot in self._busy:
            slot = min(self._in_slot.keys() - self._busy.keys(), key=self._cost_of_taking)
        if source in self._stored and source.is_continued_by(key, scope):
            self._stored.remove(source)
            self._earlier_turns[slot] = source
        try:
            found = self._load_into(slot, source, key, scope, n_reserved)
            can_truncate, n_common = self._memory.can_truncate, found.common_prefix_len(key, scope)
            position = found.resume_position(n_common, can_truncate)
            if position and not can_truncate and not found.ends_at(position):
                self._memory.restore(slot, found.checkpoints[position], whole=False)
            self._memory.truncate(slot, position)
        except BaseException:
            self._settle_earlier_turn(slot)
            raise
        kept = {p: state for p, state in found.checkpoints.items() if p <= position}
        entry = self._in_slot[slot] = Conversation(
            key[:position],
            layout.length,
            checkpoints=kept,
            answer_start=layout.answer_start,
            scope=scope,
            stays_in_memory=stays_in_memory,
        )

        self._busy[slot] = None
        if reuse and self._budget > 0 and self._max_checkpoints and not can_truncate:
            costs, most = self.checkpoint_costs, self._max_checkpoints
            self._busy[slot] = CheckpointSchedule(
                entry, layout, n_common, costs, most, is_repeatable
            )
        return CacheMatch(slot, position, self.plan_checkpoints(slot))

    def plan_checkpoints(self, slot: int) -> CheckpointPlan:
        """A busy slot's plan. It can change as `checkpoint_costs` learns."""
        return schedule.plan() if (schedule := self._busy[slot]) else CheckpointPlan()

    def maybe_checkpoint(
        self, slot: int, position: int, planned: bool, decode_seconds: float = 0.0
    ) -> bool:
        """Call this whenever a busy slot has grown to `position`. Returns true if one was saved.

        `decode_seconds` is the time that its answer has taken so far.
        """
        schedule = self._busy[slot]
        if not schedule or not schedule.is_due(position, planned, decode_seconds):
            return False
        schedule.make_room()
        started = perf_counter()
        self._in_slot[slot].checkpoints[position] = self._memory.save(slot, whole=False)
        schedule.record_save(position, perf_counter() - started)
        self._enforce_budget()
        return True

    def update(self, slot: int, key: TokenKey) -> None:
        """Record the tokens that a busy slot holds by now, so that `admit` can copy from it."""
        self._in_slot[slot].key = key

    def release(self, slot: int, key: TokenKey, intact: bool = True) -> None:
        """Free a slot, which keeps the tokens `key`. After an error, `intact` must be false."""
        del self._busy[slot]
        conversation = self._in_slot[slot] = self._in_slot.pop(slot)  # now the most recently used
        conversation.key, conversation.intact, conversation.last_used = key, intact, time()
        self._settle_earlier_turn(slot)
        self._schedule_write(slot)

    def write_idle_slots(self) -> None:
        """Call this often. It hands at most one conversation to the folder's writer."""
        if not self._write_times or not self._writer or self._writer.is_writing:
            return
        slot = min(self._write_times, key=self._write_times.__getitem__)
        if self._write_times[slot] <= monotonic():
            del self._write_times[slot]
            self._write_slot(slot)

    def evict_idle_slots(self, n_reserved: int, keep: int = -1) -> None:
        """Where the slots share the context, store idle ones until this many cells are left."""
        for slot, held in reversed(self._in_slot.copy().items()) if self.n_shared_cells else ():
            if slot in self._busy or slot == keep or not len(held.key):
                continue
            if n_reserved + (n_cells := self._n_cells(held)) <= self.n_shared_cells:
                n_reserved += n_cells
            else:
                self._store(slot)
                self._empty(slot)

    def erase(self, slot: int) -> int:
        """Forget an idle slot's conversation, on the disk too. Returns its number of tokens."""
        held = self._in_slot[slot]

        def is_part_of_it(other: Conversation) -> bool:
            return len(held.key) > 0 and other.is_continued_by(held.key, held.scope)

        self._empty(slot)
        self._stored = [other for other in self._stored if not is_part_of_it(other)]
        if self._writer:
            self._writer.erase(is_part_of_it)
        return len(held.key)

    def n_tokens_in(self, slot: int) -> int:
        return len(self._in_slot[slot].key)

    def export(self, slot: int | None = None) -> list[Conversation]:
        """One slot's conversation or all in memory, with states, oldest first. None may be busy."""
        if slot is not None:
            return [self._export(slot)] if self.n_tokens_in(slot) else []
        stored = [replace(c, checkpoints=c.checkpoints.copy()) for c in self._stored]
        return stored + [self._export(s) for s, held in self._in_slot.items() if len(held.key)]

    def adopt(self, conversation: Conversation, slot: int | None = None) -> bool:
        """Put it in a slot. Returns false if its state cannot be restored. No slot may be busy."""
        slot = min(self._in_slot, key=self._cost_of_taking) if slot is None else slot
        if not conversation.state:
            return False
        found = self._load_into(slot, conversation, conversation.key, conversation.scope)
        if not len(found.key):
            return False
        del self._in_slot[slot]
        self._in_slot[slot] = replace(found, state={}, last_used=time())
        self._drop_earlier_turns_of(self._in_slot[slot])
        self._schedule_write(slot)
        self._enforce_budget()
        return True

    def start_writing(self) -> None:
        """Write host memory's conversations to the folder without delay. Any thread may call it."""
        if self._writer:
            self._writer.write_all_now()

    def close(self) -> None:
        """Write every conversation to the folder, if there is one, and free the memory."""
        if self._writer:
            for slot in reversed(self._in_slot):
                self._write_slot(slot)
                self._writer.wait()  # so that only one copy is in memory at a time
            for conversation in self._stored:
                self._writer.write_now(conversation)
            self._writer.write_all_now()
            self._writer.wait()
        self._stored, self._in_slot, self._write_times = [], {}, {}

    @property
    def _in_memory(self) -> list[Conversation]:
        return [*self._in_slot.values(), *self._stored]

    def _empty(self, slot: int) -> None:
        self._in_slot[slot] = Conversation()
        self._write_times.pop(slot, None)
        self._memory.truncate(slot, 0)

    def _n_cells(self, conversation: Conversation) -> int:
        """An upper bound. After an image or an error there can be more cells than tokens."""
        is_known = conversation.intact and conversation.key[1:].min(initial=0) >= 0
        return len(conversation.key) if is_known else self.n_shared_cells

    def _slot_of(self, conversation: Conversation) -> int | None:
        return next((slot for slot, held in self._in_slot.items() if held is conversation), None)

    def _best_source(self, key: TokenKey, scope: Scope) -> Conversation | None:
        """The conversation that saves the most prefill, after the cost of copying it."""
        idle = [held for slot, held in self._in_slot.items() if slot not in self._busy]

        def tokens_saved(conversation: Conversation) -> int:
            n_common = conversation.common_prefix_len(key, scope)
            in_place = conversation in idle and conversation.is_continued_by(key, scope)
            copy_cost = 0 if in_place else len(conversation.key) // COPY_SPEEDUP
            return conversation.resume_position(n_common, self._memory.can_truncate) - copy_cost

        # Idle slots come first so that they win ties.
        written = [*self._writer.pending, *self._writer.folder] if self._writer else []
        best = max([*idle, *self._in_memory, *written], key=tokens_saved)
        return best if tokens_saved(best) > 0 else None

    def _cost_of_taking(self, slot: int) -> tuple[bool, bool, int]:
        """Prefer a slot beside a busy one, then an empty one, then the least recently used."""
        isolated = not {slot - 1, slot + 1} & self._busy.keys()  # only adjacent slots share a pass
        occupied = len(self._in_slot[slot].key) > 0
        return isolated, occupied, list(self._in_slot).index(slot) if occupied else slot

    def _load_into(
        self,
        slot: int,
        source: Conversation | None,
        key: TokenKey,
        scope: Scope,
        n_reserved: int = 0,
    ) -> Conversation:
        """Restore `source` into the slot, for the prompt `key`. Returns what the slot then holds.

        The slot's old conversation is stored first, unless the prompt continues it.
        """
        old = self._in_slot[slot]
        if not self._can_overwrite(slot, key, scope):
            self._store(slot)
        self._write_times.pop(slot, None)
        if source and source is not old and not source.state:
            if (other_slot := self._slot_of(source)) is not None:
                source = self._copy(other_slot)
            elif self._writer:
                source = self._writer.folder.read(source)
        self._in_slot[slot] = Conversation()  # if a later call raises, the slot counts as empty
        if not source or source is old:
            return old
        self.evict_idle_slots(n_reserved + self._n_cells(source), keep=slot)
        try:
            self._memory.restore(slot, source.state, whole=True)
        except DecodeError as error:
            logger.info("%s Its tokens will be prefilled again.", error)
            return Conversation()
        return source

    def _copy(self, slot: int) -> Conversation:
        held, state = self._in_slot[slot], self._memory.save(slot, whole=True)
        return replace(held, checkpoints=held.checkpoints.copy(), state=state)

    def _export(self, slot: int) -> Conversation:
        try:
            return self._copy(slot)
        except DecodeError:  # its device has failed, but the tokens can be prefilled again
            return replace(self._in_slot[slot], checkpoints={})

    def _can_overwrite(self, slot: int, key: TokenKey, scope: Scope) -> bool:
        """True if the prompt `key` may take the slot without a copy of what is there."""
        old = self._in_slot[slot]
        if old.is_continued_by(key, scope):
            return True
        # A copy is of no use if all that differs is quicker to prefill again than it is to restore.
        n_lost = len(old.key) - old.common_prefix_len(key, scope)
        is_useless = not self._writer and n_lost <= len(old.key) // COPY_SPEEDUP
        return is_useless and self._memory.size(slot) > _SLOW_COPY_BYTES

    def _store(self, slot: int) -> None:
        """Copy a slot's conversation to host memory, or to the folder if it is too large."""
        if self._memory.size(slot) > self._budget:
            self._write_slot(slot)
            return
        try:
            copy = self._copy(slot)
        except MemoryError:
            logger.warning("No memory is left to keep a conversation. Lower cache_ram_mib.")
            return
        self._drop_earlier_turns_of(copy)
        insort(self._stored, copy, key=_last_used)
        if self._writer:
            self._writer.write_when_idle(copy)
        self._enforce_budget()

    def _drop_earlier_turns_of(self, conversation: Conversation) -> None:
        for old in [old for old in self._stored if conversation.replaces(old)]:
            self._stored.remove(old)
            if self._writer and not conversation.stays_in_memory:
                self._writer.cancel(old)

    def _settle_earlier_turn(self, slot: int) -> None:
        """Once a request has ended: drop the turn that it continued, unless it failed."""
        if not (earlier := self._earlier_turns.pop(slot, None)):
            return
        if not self._in_slot[slot].replaces(earlier):
            insort(self._stored, earlier, key=_last_used)
        elif self._writer:
            self._writer.cancel(earlier)

    def _enforce_budget(self) -> None:
        while len(self._stored) > _MAX_STORED:
            self._evict(self._stored.pop(0))
        while self.bytes > self._budget:
            fullest = max(self._in_memory, key=lambda conversation: len(conversation.checkpoints))
            if self._earlier_turns:
                self._evict(self._earlier_turns.popitem()[1])
            elif len(fullest.checkpoints) > _MIN_CHECKPOINTS or not self._stored:
                fullest.evict_checkpoint()
            else:
                self._evict(self._stored.pop(0))

    def _evict(self, conversation: Conversation) -> None:
        if self._writer:
            self._writer.write_now(conversation)

    def _schedule_write(self, slot: int) -> None:
        if self._writer:
            n_bytes = self._memory.size(slot) + self._in_slot[slot].n_bytes
            self._write_times[slot] = monotonic() + idle_seconds_before_writing(n_bytes)

    def _write_slot(self, slot: int) -> None:
        held = self._in_slot[slot]
        if not self._writer or not len(held.key) or held.stays_in_memory:
            return
        if self._writer.folder.touch(held):
            return
        try:
            self._writer.write_now(self._copy(slot))
        except (DecodeError, MemoryError) as error:
            logger.warning("A conversation could not be saved to cache_dir. %s", error)


def _last_used(conversation: Conversation) -> float:
    return conversation.last_used
