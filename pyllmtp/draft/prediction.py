"""Predicted outputs: draft from a text that the caller expects the answer to resemble."""

from collections.abc import Sequence

from pyllmtp.draft.lookup import MATCH_PRIOR, draft_of
from pyllmtp.draft.source import Draft, DraftSource, RequestView, SequenceView, SourceSetup
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.lookup import MAX_MATCH_LENGTH, NO_MATCH, Lookup
from pyllmtp.options import spec_types


class PredictionSource(DraftSource):
    """It starts at the prediction's first token, and finds its place again after a difference."""

    name = "prediction"
    is_free = True
    prior = MATCH_PRIOR

    def __init__(self) -> None:
        self._indexes: dict[int, Lookup] = {}  # for the slots whose request has a prediction

    def serves(self, request: RequestView) -> bool:
        return bool(request.prediction)

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        indexes = (self._indexes.get(sequence.slot) for sequence in sequences)
        return [draft_of(index.find(limit) if index else NO_MATCH) for index in indexes]

    def begin(self, sequence: SequenceView) -> None:
        self._indexes.pop(sequence.slot, None)
        if prediction := sequence.request.prediction:
            index = Lookup((len(prediction) + 2 * MAX_MATCH_LENGTH).bit_length() + 2)
            index.add(prediction, comes_next=True)
            index.follow(sequence.tokens[len(sequence.request.prompt) :], add=False)
            self._indexes[sequence.slot] = index

    def observe(self, sequence: SequenceView, new_tokens: list[int], hidden: HiddenRows) -> None:
        if index := self._indexes.get(sequence.slot):
            index.follow(new_tokens, add=False)


def load_prediction(setup: SourceSetup) -> PredictionSource | None:
    return None if "none" in spec_types(setup.options) else PredictionSource()
