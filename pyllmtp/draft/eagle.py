"""EAGLE-3: a head that starts from the inputs of three of the model's layers."""

from collections.abc import Sequence

from pyllmtp.draft.head import Head
from pyllmtp.draft.source import Draft, SequenceView
from pyllmtp.llama.context import Span
from pyllmtp.llama.hidden import HiddenRows


class Eagle3(Head):
    """Its encoder turns those three rows into one, which it then uses as a head does."""

    name = "eagle3"

    @property
    def state_prefix(self) -> str:
        return f"{self.name}."

    def _rows_of(self, hidden: HiddenRows) -> list[bytes]:
        return hidden.features()

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        # After a prompt of one token, the model has computed no row yet.
        has_rows = all(self._backlogs[sequence.slot].rows for sequence in sequences)
        return super().draft(sequences, limit, min_confidence) if has_rows else []

    def _take_backlogs(
        self, sequences: Sequence[SequenceView], n_rows: int | None = None
    ) -> tuple[list[Span], HiddenRows]:
        spans, features = super()._take_backlogs(sequences, n_rows)
        return spans, self.context.encode(features)
