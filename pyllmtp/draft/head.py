"""The usual MTP head: one block with its own KV cache."""

from collections.abc import Sequence

from pyllmtp.draft.backlog import Backlogs
from pyllmtp.draft.lm_head import DraftLMHead
from pyllmtp.draft.network import MAX_MERGED_TOKENS, NetworkInfo, SteppingSource
from pyllmtp.draft.source import Draft, SequenceView
from pyllmtp.llama.context import Span, State
from pyllmtp.llama.hidden import HiddenRows


class Head(SteppingSource):
    """It drafts by feeding on its own hidden rows.

    Its cache entry at position p is computed from token p and the model's hidden row p - 1.
    """

    name = "head"

    def __init__(
        self, lm_head: DraftLMHead, info: NetworkInfo, backlogs: Backlogs, merges_catch_up: bool
    ) -> None:
        """`merges_catch_up` is true if a step can take several tokens of each sequence."""
        super().__init__(lm_head, info)
        self._backlogs = backlogs
        self._max_left = MAX_MERGED_TOKENS if merges_catch_up else 1

    @property
    def state_prefix(self) -> str:
        return ""  # version 1 of the session format names the head's arrays without one

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        max_left = self._room_in_first_step(len(sequences))
        for sequence in sequences:
            self.catch_up(sequence, max_left)
        spans, rows = self._take_backlogs(sequences)
        return self._lm_head.draft(sequences, spans, rows, limit, min_confidence)

    def save(self, slot: int) -> State:
        return self._backlogs.save(slot)

    def restore(self, slot: int, state: State) -> None:
        self._backlogs.restore(slot, state)

    def rewind(self, slot: int, position: int) -> None:
        self._backlogs.rewind(slot, position)

    def push_hidden_states(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        if self._backlogs.push(sequence.slot, self._rows_of(hidden)):
            self.catch_up(sequence)

    def catch_up(self, sequence: SequenceView, max_left: int = MAX_MERGED_TOKENS) -> None:
        backlog = self._backlogs[sequence.slot]
        while (size := len(backlog.rows)) > min(max_left, self._max_left):
            (span,), rows = self._take_backlogs([sequence], min(size - 1, self.context.n_ubatch))
            self._process([span._replace(outputs=0)], rows)

    def _rows_of(self, hidden: HiddenRows) -> list[bytes]:
        return hidden.split()

    def _process(self, spans: list[Span], rows: HiddenRows) -> None:
        """Add entries to the head's cache, without drafting."""
        self.context.decode(spans, rows)

    def _take_backlogs(
        self, sequences: Sequence[SequenceView], n_rows: int | None = None
    ) -> tuple[list[Span], HiddenRows]:
        """Take the first `n_rows` of each backlog, or all, as one batch for the head."""
        spans, rows = [], []
        for sequence in sequences:
            start, taken = self._backlogs.take(sequence.slot, n_rows)
            spans.append(Span(sequence.slot, start, sequence.tokens[start : start + len(taken)], 1))
            rows += taken
        return spans, HiddenRows.join(rows, self._backlogs.n_embd)
