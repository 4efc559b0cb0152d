"""Plans for a request whose text must repeat, on a device that rounds differently at each width.

Such a request gets a planner of its own. That reads costs from a stored table and never from the
clock, and learns acceptance from this request alone.
"""

from collections.abc import Callable, Sequence

from pyllmtp.decode.planner import Bucket, Planner
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.context import State
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS

# A cost model's state for a context that has doubled so often. It may be measured at the sequence's
# end first, which needs room for the longest draft.
CostTable = Callable[[int, SequenceState], Sequence[float]]


class _OwnPlanner(Planner):
    learns_costs = False

    def __init__(
        self,
        sources: Sequence[DraftSource],
        max_rollback: int,
        table: CostTable,
        sequence: SequenceState,
    ) -> None:
        super().__init__(sources, max_rollback)
        self._table, self.sequence = table, sequence

    def _first_costs(self, bucket: Bucket) -> tuple[Sequence[float], int]:
        doublings = bucket[1] if self.sequence.room > MAX_DRAFT_TOKENS else 0
        return self._table(doublings, self.sequence), 4


class RepeatablePlanners:
    def __init__(self, sources: Sequence[DraftSource], max_rollback: int, table: CostTable) -> None:
        self._sources, self._max_rollback, self._table = sources, max_rollback, table
        self._by_slot: dict[int, _OwnPlanner] = {}
        self._prompt: object = None
        self._states: list[State] = []  # the sources' at the end of that prompt

    def planner_for(self, sequence: SequenceState) -> Planner:
        planner = self._by_slot.get(sequence.slot)
        if not planner or planner.sequence is not sequence:
            planner = _OwnPlanner(self._sources, self._max_rollback, self._table, sequence)
            self._by_slot[sequence.slot] = planner
            if sequence.request.cache_prompt and sequence.request.n_max:
                self._start_sources_alike(sequence)
        return planner

    def _start_sources_alike(self, sequence: SequenceState) -> None:
        """The prefix cache cannot always take a source back to the very end of a prompt.

        Its drafts would then differ when a request is sent again, and with them the widths.
        """
        prompt = sequence.key(len(sequence.tokens)).tobytes(), sequence.request.cache_scope
        if not sequence.n_cached or prompt != self._prompt:
            self._states = [source.save(sequence.slot) for source in self._sources]
            self._prompt = prompt
        for source, state in zip(self._sources, self._states, strict=True):
            source.restore(sequence.slot, state)
