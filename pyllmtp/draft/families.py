"""The heads that draft in another way than one block on its own cache."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from pyllmtp.draft.head import Head
from pyllmtp.draft.scorer import Scorer, Text
from pyllmtp.llama import Floats
from pyllmtp.llama.context import Context, HiddenRows, Span, State
from pyllmtp.llama.sampler import Guess


class ChainedHeads(Head):
    """A block for each draft position, as in Step 3.5. Each has to read every entry itself."""

    def __init__(self, scorer: Scorer, target: Context, window: int | None, blocks: int) -> None:
        super().__init__(scorer, target, window)
        self.most_steps = blocks

    def guesses(self, texts: Sequence[Text]) -> Iterator[list[Guess]]:
        spans, first = self._take(texts)
        rows = first[:, None]
        # A block that a short draft never reaches would miss this entry, so it is read again.
        for text, row in zip(texts, first, strict=True):
            backlog = self._backlogs[text.slot]
            backlog.start, backlog.rows[:] = backlog.start - 1, [row]
        for step in range(self.most_steps):
            self._select(step, spans)
            guesses, own = self._scorer.step(texts, spans, np.concatenate(list(rows)), step)
            yield guesses
            rows = np.concatenate([rows, own[:, None]], axis=1)
            spans = [
                span._replace(tokens=[*span.tokens, guess.token])
                for span, guess in zip(spans, guesses, strict=True)
            ]

    def _read(self, spans: list[Span], rows: HiddenRows) -> None:
        for block in range(self.most_steps):
            self._select(block, spans)
            self._context.decode(spans, rows)

    def _select(self, block: int, spans: list[Span]) -> None:
        for span in spans:
            self._context.remove(span.slot, span.start)
        self._context.select_head(block)


class SharedCacheHead(Head):
    """Gemma 4's assistant. It reads the model's cache, so it needs only the newest row."""

    def __init__(self, scorer: Scorer, target: Context) -> None:
        super().__init__(scorer, target, None)
        self._newest: dict[int, Floats] = {}

    def rewind(self, slot: int, position: int) -> None:
        self._newest.pop(slot, None)

    def save(self, slot: int) -> State:
        return {}

    def restore(self, slot: int, state: State) -> None:
        pass

    def absorb(self, text: Text, rows: HiddenRows, written: Sequence[int]) -> None:
        if len(rows):  # a prefill exports none
            self._newest[text.slot] = rows[-1].copy()

    def catch_up(self, text: Text) -> None:
        pass

    def guesses(self, texts: Sequence[Text]) -> Iterator[list[Guess]]:
        if any(text.slot not in self._newest for text in texts):
            return
        rows = np.array([self._newest[text.slot] for text in texts])
        tokens = [text.tokens[-1] for text in texts]
        for step in count():
            # It was trained with every draft step at the same position.
            spans = [
                Span(text.slot, len(text.tokens) - 1, [token], 0)
                for text, token in zip(texts, tokens, strict=True)
            ]
            guesses, rows = self._scorer.step(texts, spans, rows, step)
            yield guesses
            tokens = [guess.token for guess in guesses]
