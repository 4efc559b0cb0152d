"""The MTP head. Its entry at position p pairs token p with the model's hidden row p - 1."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pyllmtp.draft.vocabulary import CAPACITY, COMMON, DraftVocabulary
from pyllmtp.errors import MTPUnavailableError
from pyllmtp.llama import Floats
from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.matrix import TrimmedMatrix
from pyllmtp.llama.sampler import Guess, Sampler
from pyllmtp.models.file import ModelFile
from pyllmtp.options import MOST_DRAFTS, EngineOptions

logger = logging.getLogger("pyllmtp")

WINDOW = 2048
_MERGED_ROWS = 8  # a longer backlog gets a pass of its own, which keeps step times comparable
# Heads whose exported row is exactly the input of the output matrix, for any token of a batch.
_TRIMMABLE = {"qwen35", "qwen35moe", "glm4moe", "hy_v3"}


class Text(Protocol):
    slot: int
    tokens: list[int]
    sampler: Sampler


@dataclass
class _Backlog:
    """Hidden rows that the head has not read. The first belongs to its entry at `start`."""

    rows: list[Floats]
    start: int = 0
    stale: bool = True  # the cache holds nothing that leads up to `start`


class Head:
    def __init__(
        self, file: ModelFile, target: Context, options: EngineOptions, n_ctx: int, owner: ExitStack
    ) -> None:
        model, window = target.model, options["draft_window"]
        self._window = min(n_ctx, WINDOW if window == "auto" else window or n_ctx)
        self._windowed = self._window < n_ctx
        cells = min(n_ctx, self._window + target.n_batch + MOST_DRAFTS)
        self._context = Context.for_head(model, options, cells, target)
        owner.callback(self._context.close)
        self._all_rows = file.architecture in _TRIMMABLE
        target.export_hidden_rows(outputs_only=False)
        self._context.export_hidden_rows(outputs_only=not self._all_rows)
        self._backlogs: dict[int, _Backlog] = {}

        self._matrix: TrimmedMatrix | None = None
        self._vocabulary: DraftVocabulary | None = None
        size = options["draft_vocab"]
        common = min(COMMON, model.n_vocab // 4) if size == "auto" else size
        if self._all_rows and common and common < model.n_vocab:
            try:
                self._matrix = TrimmedMatrix(model, common, CAPACITY)
            except MTPUnavailableError as error:
                logger.info("%s The head scores every token.", error)
                return
            owner.callback(self._matrix.close)
            tolerance = 2 * file.output_share if size == "auto" else np.inf
            self._vocabulary = DraftVocabulary(self._matrix, model.n_vocab, tolerance)

    def begin(self, text: Text, reuse: bool) -> None:
        self._backlogs[text.slot] = _Backlog([np.zeros(self._context.model.width, np.float32)])
        if self._vocabulary:
            if not reuse:
                self._vocabulary.forget()
            self._vocabulary.learn(text.tokens)

    def absorb(self, text: Text, rows: Floats, written: Sequence[int]) -> None:
        """Take the hidden rows of newly cached tokens. They are read only if a draft needs them."""
        backlog = self._backlogs[text.slot]
        backlog.rows.extend(rows.copy())
        if (excess := len(backlog.rows) - self._window) > 0:
            del backlog.rows[:excess]
            backlog.start, backlog.stale = backlog.start + excess, True
        elif not self._windowed and len(backlog.rows) > WINDOW:
            self.catch_up(text)
        if self._vocabulary and written:
            self._vocabulary.follow(written)

    def catch_up(self, text: Text) -> None:
        """Read the backlog, unless it is short enough to go with the first draft step."""
        backlog = self._backlogs[text.slot]
        while len(backlog.rows) > (_MERGED_ROWS if self._all_rows else 1):
            span, rows = self._take(text, min(len(backlog.rows) - 1, self._context.n_batch), 0)
            self._context.decode([span], rows)

    def guesses(self, texts: Sequence[Text]) -> Iterator[list[Guess]]:
        """One more guess for each text at every step, for as long as the caller asks."""
        narrow = self._vocabulary and not self._vocabulary.too_narrow
        matrix = self._matrix if narrow else None
        outputs = 0 if matrix else 1
        taken = [self._take(text, len(self._backlogs[text.slot].rows), outputs) for text in texts]
        spans, rows = [span for span, _ in taken], np.concatenate([rows for _, rows in taken])
        while True:
            self._context.decode(spans, rows)
            rows = self._last_rows(spans)
            ends = [span.start + len(span.tokens) for span in spans]
            guesses = [
                text.sampler.guess(*matrix.best(rows[i]), ends[i])
                if matrix
                else text.sampler.guess(self._context.logits()[i], None, ends[i])
                for i, text in enumerate(texts)
            ]
            yield guesses
            spans = [
                Span(text.slot, end, [guess.token], outputs)
                for text, end, guess in zip(texts, ends, guesses, strict=True)
            ]

    def _last_rows(self, spans: Sequence[Span]) -> Floats:
        last, count = [], 0
        for span in spans:
            count += len(span.tokens)
            last.append(count - 1)
        return self._context.hidden_rows(count)[last]

    def _take(self, text: Text, count: int, outputs: int) -> tuple[Span, Floats]:
        """The backlog's first entries, with the cache made ready for them."""
        backlog = self._backlogs[text.slot]
        start = backlog.start
        self._context.remove(text.slot, 0 if backlog.stale else start)
        if self._windowed and start > self._window:
            self._context.remove(text.slot, 0, start - self._window)
        rows = np.array(backlog.rows[:count])
        del backlog.rows[:count]
        backlog.start, backlog.stale = start + count, False
        return Span(text.slot, start, text.tokens[start : start + count], outputs), rows
