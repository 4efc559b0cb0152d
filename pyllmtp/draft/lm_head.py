"""The steps of a head or a draft model, by the fastest way that works where it runs."""

import logging
from collections.abc import Sequence
from itertools import starmap

from pyllmtp.draft.source import Draft, SequenceView
from pyllmtp.draft.vocabulary import DraftVocabulary
from pyllmtp.errors import DecodeError
from pyllmtp.llama.context import Span
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.lm_head import LMHead, Scoring, Steps

logger = logging.getLogger("pyllmtp")


class DraftLMHead:
    """Scores tokens with the trimmed output matrix if there is one, or else with the whole."""

    def __init__(self, native: LMHead, tolerance: float, host_works_between_steps: bool) -> None:
        self.context, self.native = native.context, native
        self._host_works_between_steps = host_works_between_steps
        self.vocabulary = DraftVocabulary(native, tolerance) if native.common else None
        # The warm-up changes these to suit the device.
        self.untrimmed_scoring = Scoring.ALL
        self.may_queue = False
        self.is_warming_up = False

    @property
    def can_queue(self) -> bool:
        return self.native.can_queue and not self._host_works_between_steps

    @property
    def queues_steps(self) -> bool:
        return self.may_queue and self._scoring() is Scoring.TRIMMED

    def draft(
        self,
        sequences: Sequence[SequenceView],
        spans: list[Span],
        rows: HiddenRows | None,
        limit: int,
        min_confidence: float = 0.0,
        n_drafted: int = 0,
        advance: bool = True,
    ) -> list[Draft]:
        """`spans` and `rows` are the first step's input, which follows `n_drafted` draft tokens.

        Unless `advance`, every step goes to the same position of the drafter's cache.
        """
        samplers = [sequence.request.sampler for sequence in sequences]
        positions = [len(sequence.tokens) + n_drafted for sequence in sequences]
        scoring = self._scoring()
        are_queued = self.may_queue and scoring is Scoring.TRIMMED
        steps = Steps(limit, min_confidence, scoring, are_queued, advance)
        try:
            return list(starmap(Draft, self.native.draft(spans, rows, samplers, positions, steps)))
        except DecodeError as error:  # the device may lack an operation at this batch size
            if self.is_warming_up or not are_queued:
                raise
            self.context.wait()
            self.may_queue = False
            logger.warning("%s From now on the host waits for each step of the head.", error)
            return []

    def _scoring(self) -> Scoring:
        trims = self.vocabulary and not self.vocabulary.too_narrow
        return Scoring.TRIMMED if trims else self.untrimmed_scoring
