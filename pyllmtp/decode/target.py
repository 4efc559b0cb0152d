"""The model's side of a round: verifying drafts, and taking back the rejected ones."""

from collections.abc import Callable
from typing import Any

from pyllmtp.decode.round import Rows
from pyllmtp.decode.sequence import Sequence
from pyllmtp.llama.context import Context, HiddenRows, Span
from pyllmtp.options import MOST_DRAFTS

_RING_STEP = 256  # every cache's size is a multiple of this


class ModelTarget:
    def __init__(self, context: Context, before_pass: Callable[[], None]) -> None:
        """`before_pass` is a head's last chance to fetch the rows that a pass overwrites."""
        self._context, self._before_pass = context, before_pass
        # A recurrent state rolls back only as far as its snapshots; beyond, we save and replay.
        self.free_rollback = context.snapshots if context.model.recurrent else MOST_DRAFTS
        self._verified: dict[int, tuple[int, Any]] = {}  # by slot: the end, and a saved state

    def most_drafts(self, sequence: Sequence) -> int:
        most = min(MOST_DRAFTS, sequence.room - 1)
        if not self._context.model.sliding_window:
            return most
        # A window's cache is a ring. A rollback across its end would leave later tokens in other
        # cells than plain decoding does, and attention would add them up in another order.
        return min(most, _RING_STEP - 1 - sequence.cached % _RING_STEP)

    def begin(self, sequence: Sequence) -> None:
        self._context.remove(sequence.slot, 0)
        sequence.cached = 0

    def prefill(self, sequence: Sequence) -> HiddenRows:
        context = self._context
        count = min(sequence.unread, context.n_batch)
        context.use_threads(context.model.prompt_threads)
        try:
            self._cache(sequence, count)
            context.wait()
        finally:
            context.use_threads(context.model.threads)
        return context.hidden_rows(count)

    def verify(self, sequences: list[Sequence], drafts: list[list[int]]) -> list[Rows]:
        spans = []
        for sequence, draft in zip(sequences, drafts, strict=True):
            slot, size = sequence.slot, len(draft) + 1
            saved = self._context.save_recurrent(slot) if len(draft) > self.free_rollback else None
            self._verified[slot] = sequence.cached + size, saved
            spans.append(Span(slot, sequence.cached, [sequence.tokens[-1], *draft], size))
        self._before_pass()
        self._context.decode(spans)
        logits = self._context.logits()
        hidden = self._context.hidden_rows(len(logits))
        outputs, first = [], 0
        for span in spans:
            part = slice(first, first := first + span.outputs)
            outputs.append(Rows(logits[part], hidden[part]))
        return outputs

    def commit(self, sequence: Sequence) -> None:
        end, saved = self._verified.pop(sequence.slot)
        keep = len(sequence.tokens) - 1
        if keep < end and saved is not None:
            self._context.restore_recurrent(sequence.slot, saved)
            self._context.remove(sequence.slot, sequence.cached)
            self._cache(sequence, sequence.unread)
        elif keep < end:
            self._context.remove(sequence.slot, keep)
        sequence.cached = keep

    def _cache(self, sequence: Sequence, count: int) -> None:
        start = sequence.cached
        self._before_pass()
        self._context.decode(
            [Span(sequence.slot, start, sequence.tokens[start : start + count], 0)]
        )
        sequence.cached += count
