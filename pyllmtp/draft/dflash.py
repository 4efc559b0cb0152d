"""DFlash and its variants, which draft a whole block of tokens in one forward pass."""

from collections.abc import Iterable, Sequence

from pyllmtp.draft.backlog import Backlogs
from pyllmtp.draft.network import MAX_MERGED_TOKENS, NetworkInfo, NetworkSource
from pyllmtp.draft.source import Draft, SequenceView
from pyllmtp.llama import Floats
from pyllmtp.llama.context import Context, Span, State
from pyllmtp.llama.device_checks import keep_logits_on_device
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.options import MAX_DEPTH

_DEFAULT_BLOCK_SIZE = 16


class DFlash(NetworkSource):
    """Its cache is made from the inputs of some of the model's layers.

    A block is the newest token followed by mask tokens, and each mask's logits give a draft token.
    DSpark files work the same way, but most of them also draft from the newest token's logits.
    """

    name = "dflash"

    def __init__(self, context: Context, info: NetworkInfo, backlogs: Backlogs) -> None:
        super().__init__(context, info)
        self._backlogs, file = backlogs, info.file
        self._mask = int(file.values["tokenizer.ggml.mask_token_id"])
        is_dspark = "markov_w1.weight" in file.tensor_bytes
        self._first_row = int(
            not (is_dspark and file.values.get("dflash.sample_from_anchor", True))
        )
        self._block_size = file.number("block_size") or _DEFAULT_BLOCK_SIZE
        self.max_tokens = self.tokens_per_step = min(self._block_size - self._first_row, MAX_DEPTH)
        if not file.values.get("dflash.attention.causal"):
            context.attend_both_ways()

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        for sequence in sequences:
            self.catch_up(sequence)
        # After a prompt of one token, the model has computed no row yet.
        has_rows = all(self._backlogs[sequence.slot].rows for sequence in sequences)
        return self._draft(sequences, limit) if has_rows else []

    def save(self, slot: int) -> State:
        return self._backlogs.save(slot)

    def restore(self, slot: int, state: State) -> None:
        self._backlogs.restore(slot, state)

    def rewind(self, slot: int, position: int) -> None:
        self._backlogs.rewind(slot, position)

    def push_hidden_states(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        if self._backlogs.push(sequence.slot, hidden.features()):
            self.catch_up(sequence)

    def catch_up(self, sequence: SequenceView) -> None:
        while (size := len(self._backlogs[sequence.slot].rows)) > MAX_MERGED_TOKENS:
            self._add_to_cache(sequence.slot, min(size - 1, self.context.n_ubatch))

    def warm_up(self, tokens: Sequence[int], hidden: HiddenRows) -> Iterable[str]:
        if self.context.model.placement.uses_devices:
            yield from keep_logits_on_device(self.context, [tokens[0], self._mask])

    def _add_to_cache(self, slot: int, count: int | None = None) -> int:
        start, rows = self._backlogs.take(slot, count)
        self.context.decode_rows(slot, start, HiddenRows.join(rows, self._backlogs.n_embd))
        return len(rows)

    def _spans(self, sequences: Sequence[SequenceView], size: int, outputs: int) -> list[Span]:
        masks = [self._mask] * (size - 1)
        return [Span(s.slot, len(s.tokens), [s.tokens[-1], *masks], outputs) for s in sequences]

    def _draft(self, sequences: Sequence[SequenceView], limit: int) -> list[Draft]:
        for sequence in sequences:
            self._add_to_cache(sequence.slot)
        size = self._first_row + limit
        logits, _ = self.context.verify(self._spans(sequences, size, outputs=size))
        drafts = []
        for i, sequence in enumerate(sequences):
            sample, start = sequence.request.sampler.sample_draft, len(sequence.tokens)
            drafted = [
                sample(logits, start + k, i * size + self._first_row + k) for k in range(limit)
            ]
            drafts.append(Draft([d.token for d in drafted], [d.confidence for d in drafted]))
        return drafts


class LatticeDFlash(DFlash):
    """DFlash2 and LiLiCorr, which score each position's candidates given the one chosen before it.

    A position's row holds its k candidate tokens, and then k scores for each candidate before it.
    """

    def __init__(self, context: Context, info: NetworkInfo, backlogs: Backlogs) -> None:
        super().__init__(context, info, backlogs)
        lilicorr_k = int(info.file.values.get("lilicorr.candidate_topk", 0))
        self._is_lilicorr, self._k = (
            bool(lilicorr_k),
            lilicorr_k or info.file.number("selector_top_k"),
        )
        context.export_hidden_rows("all")

    def warm_up(self, tokens: Sequence[int], hidden: HiddenRows) -> Iterable[str]:
        return ()  # it reads no logits

    def _draft(self, sequences: Sequence[SequenceView], limit: int) -> list[Draft]:
        # LiLiCorr always reads a whole block, and the newest cache entry's row with each token.
        size, states = self._block_size if self._is_lilicorr else 1 + limit, list[bytes]()
        for sequence in sequences:
            count = self._add_to_cache(sequence.slot)
            if self._is_lilicorr:
                states += self.context.hidden_rows(count).split()[-1:] * size
        rows = HiddenRows.join(states, self.context.model.n_embd) if states else None
        self.context.decode(self._spans(sequences, size, outputs=0), rows)
        lattice = self.context.hidden_rows(size * len(sequences)).to_array()
        return [self._walk(s, lattice[i * size + 1 :][:limit]) for i, s in enumerate(sequences)]

    def _walk(self, sequence: SequenceView, lattice: Floats) -> Draft:
        draft, k, previous = Draft([], []), self._k, 0
        for position, row in enumerate(lattice, len(sequence.tokens)):
            tokens, scores = row[:k].astype(int).tolist(), row[k * (1 + previous) :][:k].tolist()
            drafted = sequence.request.sampler.sample_draft_among(tokens, scores, position)
            draft.tokens.append(drafted.token)
            draft.confidences.append(drafted.confidence)
            previous = tokens.index(drafted.token) if drafted.token in tokens else 0
        return draft
