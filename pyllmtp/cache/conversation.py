"""One entry of the prefix cache: some tokens, and the states from which the model can resume."""

import hashlib
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pyllmtp.llama.context import State

TokenKey = NDArray[np.int32]  # token ids, with each image's signature in its place

COPY_SPEEDUP = 32  # copying a token's state is at least this many times faster than prefilling it
_RECENT_CHECKPOINTS = 8  # this many are kept, however close together they are


class Scope(NamedTuple):
    """Requests share cached work only within one of these."""

    salt: str = ""  # a hash, since it is saved
    adapter_scales: tuple[float, ...] = ()  # empty for the engine's own

    @classmethod
    def of(cls, cache_salt: str | None, adapter_scales: tuple[float, ...]) -> Self:
        data = (cache_salt or "").encode(errors="surrogatepass")
        return cls(hashlib.sha256(data).hexdigest() if data else "", adapter_scales)


UNSCOPED = Scope()


@dataclass(eq=False)
class Conversation:
    key: TokenKey = field(default_factory=lambda: np.zeros(0, np.int32))
    prompt_length: int = 0  # the tokens after these are an answer
    # False after an error. A recurrent state may then be ahead of `key`, so the model can resume
    # only from a checkpoint.
    intact: bool = True
    # Copies of the state that cannot be truncated, by position, least recently used first.
    checkpoints: dict[int, State] = field(default_factory=dict)
    state: State = field(default_factory=dict)  # the whole state; empty while it is in a slot
    # Where the answer's turn opens. A template may rewrite what follows in the next turn.
    answer_start: int = 0
    last_used: float = field(default_factory=time.time)
    scope: Scope = UNSCOPED
    stays_in_memory: bool = False  # it is never written to the cache folder

    @property
    def arrays(self) -> list[NDArray[Any]]:
        states = self.state, *self.checkpoints.copy().values()
        return [array for state in states for array in state.values()]

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def common_prefix_len(self, key: TokenKey, scope: Scope) -> int:
        size = min(len(key), len(self.key)) if scope == self.scope else 0
        differences = np.flatnonzero(key[:size] != self.key[:size])
        return int(differences[0]) if len(differences) else size

    def resume_position(self, n_common: int, can_truncate: bool) -> int:
        """The last position, up to `n_common`, from which the model can resume."""
        if can_truncate or self.ends_at(n_common):
            return n_common
        return self._checkpoint_before(n_common)

    def ends_at(self, position: int) -> bool:
        """True if the whole state is exactly the state after `position` tokens."""
        return self.intact and position == len(self.key)

    def is_continued_by(self, key: TokenKey, scope: Scope) -> bool:
        """True if `key` is a later turn of this conversation, or a retry of its last turn."""
        return self.common_prefix_len(key, scope) >= min(len(self.key), max(1, self.answer_start))

    def replaces(self, older: "Conversation") -> bool:
        """True if `older` is an earlier turn of this conversation, and need not be kept."""
        if not self.intact or self.last_used < older.last_used:
            return False
        is_cut_short = (
            older.common_prefix_len(self.key, self.scope) == len(self.key) < len(older.key)
        )
        return older.is_continued_by(self.key, self.scope) and not is_cut_short

    def touch(self, position: int) -> None:
        """Mark the checkpoint that serves `position` as the most recently used."""
        if nearest := self._checkpoint_before(position):
            self.checkpoints[nearest] = self.checkpoints.pop(nearest)

    def evict_checkpoint(self) -> None:
        """Among the less recently used checkpoints, drop the one closest to its predecessor."""
        positions = sorted(self.checkpoints)
        gaps = {p: p - before for before, p in zip([0, *positions], positions, strict=False)}
        older = list(self.checkpoints)[: max(1, len(positions) - _RECENT_CHECKPOINTS)]
        del self.checkpoints[min(older, key=gaps.__getitem__)]

    def _checkpoint_before(self, position: int) -> int:
        return max((p for p in self.checkpoints if p <= position), default=0)
