"""Drafts of what the request's grammar forces, such as the keys of a schema and a tool's tags."""

from collections.abc import Iterator, Sequence

from pyllmtp.draft.source import (
    AcceptancePrior,
    Draft,
    DraftSource,
    RequestView,
    SequenceView,
    SourceSetup,
)
from pyllmtp.options import spec_types

# The grammar fixes characters, and not tokens. The last token may merge with the text after it.
_LAST_TOKEN_CONFIDENCE = 0.4


class GrammarSource(DraftSource):
    name = "grammar"
    is_free = continues_drafts = True
    prior = AcceptancePrior(scale=4.0, offset=-2.0, bias=0.5, slope=1.0)  # 92%, and 52% if last

    def serves(self, request: RequestView) -> bool:
        return request.sampler.has_grammar

    def propose(self, sequences: Sequence[SequenceView], limit: int) -> Iterator[list[Draft]]:
        yield [_forced(sequence, [], limit) for sequence in sequences]

    def propose_after(
        self, sequence: SequenceView, draft: list[int], limit: int
    ) -> Iterator[list[Draft]]:
        yield [_forced(sequence, draft, limit)]


def _forced(sequence: SequenceView, draft: list[int], limit: int) -> Draft:
    tokens = sequence.request.sampler.forced_tokens(draft)
    confidences = [1.0] * (len(tokens) - 1) + [_LAST_TOKEN_CONFIDENCE] * bool(tokens)
    return Draft(tokens[:limit], confidences[:limit])


def load_grammar(setup: SourceSetup) -> GrammarSource | None:
    return GrammarSource() if spec_types(setup.options) & {"auto", "ngram"} else None
