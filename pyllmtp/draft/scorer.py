"""From a step of the head to a guess: by its whole output matrix, or by a trimmed one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from pyllmtp.draft.vocabulary import DraftVocabulary
from pyllmtp.llama import Floats
from pyllmtp.llama.context import Context, HiddenRows, Span
from pyllmtp.llama.matrix import TrimmedMatrix
from pyllmtp.llama.sampler import Guess, Sampler


class Text(Protocol):
    slot: int
    tokens: list[int]
    sampler: Sampler


class Scorer:
    def __init__(self, context: Context, matrix: TrimmedMatrix | None, tolerance: float) -> None:
        self.context, self._matrix = context, matrix
        self.vocabulary = matrix and DraftVocabulary(matrix, tolerance)

    def step(
        self, texts: Sequence[Text], spans: list[Span], rows: HiddenRows, ahead: int
    ) -> tuple[list[Guess], Floats]:
        """Each text's guess for the token `ahead` past its end, and the head's row behind it."""
        if not self._matrix or not self.vocabulary or self.vocabulary.too_narrow:
            return self._whole_step(texts, spans, rows, ahead)
        self.context.decode(spans, rows)
        own = np.empty((len(texts), self.context.model.width), np.float32)
        guesses, last = [], -1
        for i, text in enumerate(texts):
            last += len(spans[i].tokens)
            guesses.append(self._matrix.guess(last, text.sampler, len(text.tokens) + ahead, own[i]))
        return guesses, own

    def _whole_step(
        self, texts: Sequence[Text], spans: list[Span], rows: HiddenRows, ahead: int
    ) -> tuple[list[Guess], Floats]:
        context = self.context
        context.decode([span._replace(outputs=1) for span in spans], rows)
        guesses = [
            text.sampler.guess(logits, len(text.tokens) + ahead)
            for text, logits in zip(texts, context.logits(), strict=True)
        ]
        last = [end - 1 for end in accumulate(len(span.tokens) for span in spans)]
        exported = context.hidden_rows(last[-1] + 1)
        return guesses, context.fetch(
            exported[last] if context.exports == "all" else exported.copy()
        )
