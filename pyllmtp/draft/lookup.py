"""N-gram lookup: draft the tokens that followed the same text earlier."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from pyllmtp.draft.numbered_lines import unnumbered_blocks
from pyllmtp.draft.source import AcceptancePrior, Draft, DraftSource, SequenceView, SourceSetup
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.lookup import MAX_MATCH_LENGTH, NO_MATCH, Lookup, Match, index_bytes
from pyllmtp.llama.model import Model
from pyllmtp.options import spec_types

# A token's confidence, by the length of the match before it. Each doubling adds the same amount.
_CONFIDENCE = [math.log(max(n, 1), MAX_MATCH_LENGTH) for n in range(MAX_MATCH_LENGTH + 1)]
# The feature is log2(match length / 8). This gives 21% after a match of 2 tokens, 62% after 8, and
# 96% after 64.
MATCH_PRIOR = AcceptancePrior(scale=6.0, offset=-3.0, bias=0.5, slope=0.9)
_REMEMBERED_BLOCKS = 64  # an agent sends the same files again in every turn


def draft_of(match: Match) -> Draft:
    return Draft(match.continuation, list(map(_CONFIDENCE.__getitem__, match.evidence)))


class LookupSource(DraftSource):
    """Keeps an index for each slot. It outlives a request, so later ones can copy from it."""

    name = "lookup"
    is_free = True
    prior = MATCH_PRIOR

    def __init__(self, model: Model, n_slots: int) -> None:
        self._model, self._n_slots = model, n_slots
        self._indexes: dict[int, Lookup] = defaultdict(Lookup)
        self._scopes: dict[int, object] = {}  # by slot, of the requests whose text is indexed
        self._tokenize = lru_cache(_REMEMBERED_BLOCKS)(lambda t: model.tokenize(t, False, False))

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        matches = [self._indexes[sequence.slot].find(limit) for sequence in sequences]
        return [] if matches == [NO_MATCH] else list(map(draft_of, matches))

    def begin(self, sequence: SequenceView) -> None:
        scope = sequence.request.cache_scope
        if sequence.request.starts_afresh or self._scopes.get(sequence.slot) != scope:
            self._scopes[sequence.slot] = scope
            self._indexes.pop(sequence.slot, None)
            self._tokenize.cache_clear()
        index, tokens = self._indexes[sequence.slot], list(sequence.tokens)
        index.follow(tokens)
        if sequence.request.n_max:
            # These are indexed last, so that they win over the numbered lines.
            for block in unnumbered_blocks(self._model.detokenize(tokens, special=True)):
                index.add(self._tokenize(block))

    def observe(self, sequence: SequenceView, new_tokens: list[int], hidden: HiddenRows) -> None:
        self._indexes[sequence.slot].follow(new_tokens)

    def memory(self) -> Mapping[str, int]:
        return {"CPU": self._n_slots * index_bytes()}


def load_lookup(setup: SourceSetup) -> LookupSource | None:
    wanted = spec_types(setup.options) & {"auto", "ngram"}
    return LookupSource(setup.target.model, setup.options["n_parallel"]) if wanted else None
