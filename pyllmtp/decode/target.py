"""The target model's side of the loop: prefilling, verifying drafts, and rolling them back."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from pyllmtp.decode.sequence import SequenceState
from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.logits import Logits
from pyllmtp.llama.vision import ImageChunk

_MIN_PREFILL_BATCH = 32


class TargetOutput(NamedTuple):
    """One row for a sequence's newest token, and one for each of its draft tokens."""

    logits: Logits
    hidden: HiddenRows


class Target(Protocol):
    """The model whose text we want. It changes its own cache, and never a sequence."""

    min_prefill_batch: int  # tokens; smaller batches are much slower for each token

    def prefill(self, sequence: SequenceState, max_tokens: int) -> tuple[int, HiddenRows]:
        """Compute the next image chunk or batch of tokens. Returns their number and hidden rows."""

    def verify(self, sequences: list[SequenceState], drafts: list[list[int]]) -> list[TargetOutput]:
        """Compute each sequence's newest token and its draft, all in one pass."""

    def roll_back(self, sequence: SequenceState) -> None:
        """After `verify` and sampling: make the cache hold all but the sequence's newest token."""


class ModelTarget:
    def __init__(self, context: Context, uploads_experts: bool = False) -> None:
        self._context = context
        # An upload of the experts takes as long for a short batch as for a long one.
        self.min_prefill_batch = max(_MIN_PREFILL_BATCH, uploads_experts * context.n_ubatch // 4)
        # A recurrent state rolls back only as far as llama.cpp keeps snapshots of it. For a longer
        # draft we save the state first, and after a rejection decode the accepted tokens again.
        self.max_rollback = context.snapshots if context.model.recurrent else MAX_DRAFT_TOKENS
        # By slot: where the last verified draft ends, and what undoes it if llama.cpp cannot.
        self._verified: dict[int, tuple[int, Callable[[], None] | None]] = {}

    def prefill(self, sequence: SequenceState, max_tokens: int) -> tuple[int, HiddenRows]:
        context, start, images = self._context, sequence.n_computed, sequence.request.image_chunks
        context.scale_adapters(sequence.request.adapter_scales)
        context.use_threads(context.model.prompt_threads)
        try:
            if start in images:
                return self._decode_image(sequence, images[start])
            distances_to_images = (position - start for position in images if position > start)
            count = min([max_tokens, context.n_batch, *distances_to_images])
            self._decode_tokens(sequence, count)
            context.wait()
            return count, context.hidden_rows(count)
        finally:
            context.use_threads(context.model.threads)

    def verify(self, sequences: list[SequenceState], drafts: list[list[int]]) -> list[TargetOutput]:
        context, size = self._context, len(drafts[0]) + 1
        context.scale_adapters(sequences[0].request.adapter_scales)
        spans = []
        for i, sequence in enumerate(sequences):
            slot, start = sequence.slot, sequence.n_computed
            undo = context.save_for_undo(slot) if size - 1 > self.max_rollback else None
            self._verified[slot] = start + size, undo
            spans.append(Span(slot, start, [sequence.tokens[-1], *drafts[i]], size))
        logits, hidden = context.verify(spans)
        if len(spans) == 1:
            return [TargetOutput(logits, hidden)]
        return [
            TargetOutput(logits.part(first, first + size), hidden.part(first, first + size))
            for first in range(0, len(logits), size)
        ]

    def roll_back(self, sequence: SequenceState) -> None:
        end, undo = self._verified.pop(sequence.slot)
        n_kept = len(sequence.tokens) - 1
        if n_kept == end:
            return
        if undo is None:
            self._context.remove(sequence.slot, n_kept)
        else:
            undo()
            self._context.remove(sequence.slot, sequence.n_computed)
            self._decode_tokens(sequence, sequence.n_uncomputed)
            self._context.wait()  # so that the policy charges this pass to the rejection

    def _decode_tokens(self, sequence: SequenceState, count: int) -> None:
        start = sequence.n_computed
        self._context.decode(
            [Span(sequence.slot, start, sequence.tokens[start : start + count], 0)]
        )

    def _decode_image(self, sequence: SequenceState, chunk: ImageChunk) -> tuple[int, HiddenRows]:
        last_batch_size = chunk.decode(self._context, sequence.slot, sequence.n_computed)
        self._context.wait()
        rows = self._context.hidden_rows(last_batch_size, with_outputs=False)
        n_positions = len(chunk.signature)
        # A head needs one row for each position, and an image can have more rows than positions.
        evenly_spaced = np.linspace(0, last_batch_size - 1, n_positions).round().astype(int)
        return n_positions, rows.select(evenly_spaced.tolist())
