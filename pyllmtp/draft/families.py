"""MTP heads that differ from the usual single block with its own cache."""

from collections.abc import Iterator, Sequence

from pyllmtp.draft.backlog import Backlogs
from pyllmtp.draft.head import Head
from pyllmtp.draft.lm_head import DraftLMHead
from pyllmtp.draft.network import NetworkInfo, SteppingSource
from pyllmtp.draft.source import Draft, DraftSource, SequenceView
from pyllmtp.llama.context import Span
from pyllmtp.llama.hidden import HiddenRows


class ChainedHeads(Head):
    """A separate block for each draft position, as in Step 3.5.

    Each block has its own cache, so each must process the backlog and the draft so far.
    """

    def __init__(self, lm_head: DraftLMHead, info: NetworkInfo, backlogs: Backlogs) -> None:
        super().__init__(lm_head, info, backlogs, merges_catch_up=False)
        self.max_tokens = self._n_blocks = len(info.file.head_layers)

    draft = DraftSource.draft  # a step at a time, since the host works between them

    def propose(self, sequences: Sequence[SequenceView], limit: int) -> Iterator[list[Draft]]:
        for sequence in sequences:
            self.catch_up(sequence)
        # After catching up, each backlog holds exactly one row.
        spans, newest = self._take_backlogs(sequences)
        inputs = [[row] for row in newest.split()]
        # Put it back: a short draft never reaches the later blocks, which still need this entry.
        for sequence, rows in zip(sequences, inputs, strict=True):
            backlog = self._backlogs[sequence.slot]
            backlog.start, backlog.rows = backlog.start - 1, rows.copy()

        for block in range(self._n_blocks):
            self._select_block(block, spans)
            batch = HiddenRows.join([row for rows in inputs for row in rows], newest.n_embd)
            yield (drafts := self._lm_head.draft(sequences, spans, batch, 1, n_drafted=block))
            for i, row in enumerate(self._lm_head.native.own_rows(len(sequences)).split()):
                inputs[i].append(row)
            spans = [
                span._replace(tokens=[*span.tokens, *draft.tokens])
                for span, draft in zip(spans, drafts, strict=True)
            ]

    def _process(self, spans: list[Span], rows: HiddenRows) -> None:
        for block in range(self._n_blocks):
            self._select_block(block, spans)
            self.context.decode(spans, rows)

    def _select_block(self, block: int, spans: list[Span]) -> None:
        for span in spans:
            self.context.remove(span.slot, span.start)
        self.context.select_head(block)


class SharedCacheHead(SteppingSource):
    """Gemma 4's assistant. It attends to the model's KV cache, and needs only the newest row."""

    name = "head"

    def __init__(self, lm_head: DraftLMHead, info: NetworkInfo) -> None:
        super().__init__(lm_head, info)
        self._newest_rows: dict[int, bytes] = {}  # by slot

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        # A prefill exports no rows for this head, so a request's first round has no draft.
        if any(sequence.slot not in self._newest_rows for sequence in sequences):
            return []
        newest = [self._newest_rows[sequence.slot] for sequence in sequences]
        rows = HiddenRows.join(newest, self.context.model.n_embd)
        spans = [Span(s.slot, len(s.tokens) - 1, s.tokens[-1:], 1) for s in sequences]
        # It was trained with every draft step at the same position.
        return self._lm_head.draft(sequences, spans, rows, limit, min_confidence, advance=False)

    def push_hidden_states(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        if count := len(hidden):
            self._newest_rows[sequence.slot] = hidden.part(count - 1, count).data

    def catch_up(self, sequence: SequenceView) -> None:
        """It has no cache of its own."""

    def rewind(self, slot: int, position: int) -> None:
        self._newest_rows.pop(slot, None)
