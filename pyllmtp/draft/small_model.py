"""A small model with the same vocabulary, as a draft source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from operator import add, eq
from statistics import fmean

import numpy as np

from pyllmtp.draft.lm_head import DraftLMHead
from pyllmtp.draft.network import MAX_MERGED_TOKENS, NetworkInfo, SteppingSource
from pyllmtp.draft.source import Draft, SequenceView
from pyllmtp.errors import DecodeError
from pyllmtp.llama.context import Span, State
from pyllmtp.llama.device_checks import keep_undo_states_on_device, saves_undo_states_on_device
from pyllmtp.llama.hidden import HiddenRows


@dataclass
class _Cached:
    """What the small model's cache holds for one slot."""

    offset: int = 0  # the position in the text of the first token
    tokens: list[int] = field(default_factory=list)  # of the text
    drafted: list[int] = field(default_factory=list)  # the draft tokens that follow them
    undo: Callable[[], None] | None = None  # takes those back out of a recurrent state


class SmallModel(SteppingSource):
    """It sees at most `window` recent tokens. When they are full it starts again from their second
    half, since a model writes badly once the first tokens of its cache are dropped.
    """

    name = "draft-model"
    is_in_checkpoints = False  # its cache is large, and quick to make again

    def __init__(self, lm_head: DraftLMHead, info: NetworkInfo, window: int | None) -> None:
        super().__init__(lm_head, info)
        model = self.context.model
        self._window, self._is_recurrent = window, model.recurrent
        self._can_truncate = not model.recurrent and not model.sliding_window
        self._cached: dict[int, _Cached] = defaultdict(_Cached)

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        # llama.cpp gives a recurrent model one pass only if each sequence has as many tokens.
        is_even = self._is_recurrent and len(sequences) > 1
        max_left = 1 if is_even else self._room_in_first_step(len(sequences))
        for sequence in sequences:
            self.catch_up(sequence, max_left)
        spans = [self._take(sequence) for sequence in sequences]
        if self._is_recurrent:
            return self._draft_with_undo(sequences, spans, limit, min_confidence)
        drafts = self._lm_head.draft(sequences, spans, None, limit, min_confidence)
        for sequence, draft in zip(sequences, drafts, strict=False):
            self._cached[sequence.slot].drafted = draft.tokens[:-1]  # all that were fed
        return drafts

    def begin(self, sequence: SequenceView) -> None:
        super().begin(sequence)
        cached = self._cached[sequence.slot]
        cached.drafted = []
        n_common = _common_length(cached.tokens, sequence.tokens[cached.offset : -1])
        if n_common and (self._can_truncate or n_common == len(cached.tokens)):
            del cached.tokens[n_common:]
        else:
            self._clear(sequence.slot)

    def observe(self, sequence: SequenceView, new_tokens: list[int], hidden: HiddenRows) -> None:
        super().observe(sequence, new_tokens, hidden)
        cached = self._cached[sequence.slot]
        cached.tokens += new_tokens[: _common_length(cached.drafted, new_tokens[:-1])]
        cached.drafted = []

    def push_hidden_states(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        """It reads only tokens."""

    def catch_up(self, sequence: SequenceView, max_left: int = MAX_MERGED_TOKENS) -> None:
        slot, length = sequence.slot, len(sequence.tokens)
        if self._window and length - self._cached[slot].offset > self._window:
            self._clear(slot, offset=length - self._window // 2)
        cached = self._drop_drafts(slot)
        while (n_left := length - cached.offset - len(cached.tokens)) > max_left:
            span = self._take(sequence, min(n_left - 1, self.context.n_ubatch))
            self.context.decode([span._replace(outputs=0)])

    def save(self, slot: int) -> State:
        if not (cached := self._drop_drafts(slot)).tokens:
            return {}
        state = self.context.save(slot, whole=True)
        return {
            "offset": np.array(cached.offset),
            "tokens": np.array(cached.tokens),
            "cache": state,
        }

    def restore(self, slot: int, state: State) -> None:
        self._clear(slot)
        with suppress(KeyError, DecodeError):
            self.context.restore(slot, state["cache"], whole=True)
            self._cached[slot] = _Cached(int(state["offset"]), state["tokens"].tolist())

    def rewind(self, slot: int, position: int) -> None:
        if not position:  # otherwise `begin` keeps whatever still matches
            self._clear(slot)

    def warm_up(self, tokens: Sequence[int], hidden: HiddenRows) -> Iterable[str]:
        if saves_undo_states_on_device(self.context):
            yield from keep_undo_states_on_device(self.context, list(tokens))
        yield from super().warm_up(tokens, hidden)

    def _draft_with_undo(
        self,
        sequences: Sequence[SequenceView],
        spans: list[Span],
        limit: int,
        min_confidence: float,
    ) -> list[Draft]:
        """The first step reads only the text, so the state after it is the one to come back to."""
        firsts = self._lm_head.draft(sequences, spans, None, 1)
        if limit == 1 or fmean(first.confidences[0] for first in firsts) < min_confidence:
            return firsts
        for sequence in sequences:
            self._cached[sequence.slot].undo = self.context.save_for_undo(sequence.slot)
        spans = [
            Span(span.slot, span.start + len(span.tokens), first.tokens, 1)
            for span, first in zip(spans, firsts, strict=True)
        ]
        rests = self._lm_head.draft(sequences, spans, None, limit - 1, min_confidence, n_drafted=1)
        return [Draft(*map(add, first, rest)) for first, rest in zip(firsts, rests, strict=True)]

    def _take(self, sequence: SequenceView, count: int | None = None) -> Span:
        """The next `count` tokens that the cache lacks, or all."""
        cached = self._cached[sequence.slot]
        start = len(cached.tokens)
        first = cached.offset + start
        cached.tokens += (tokens := sequence.tokens[first : count and first + count])
        return Span(sequence.slot, start, self._known(tokens), 1)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The model's vocabulary may be padded further than the small model's."""
        n_vocab = self.context.model.n_vocab
        return [token if token < n_vocab else 0 for token in tokens]

    def _drop_drafts(self, slot: int) -> _Cached:
        cached = self._cached[slot]
        if undo := cached.undo:
            cached.undo = None
            undo()
        self.context.remove(slot, len(cached.tokens))
        return cached

    def _clear(self, slot: int, offset: int = 0) -> None:
        self._cached[slot] = _Cached(offset)
        self.context.remove(slot, 0)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
