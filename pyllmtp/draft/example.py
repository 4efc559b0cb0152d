"""A sequence outside any request, for trying a source while the engine loads."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyllmtp.draft.source import Draft, DraftSource
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.sampler import Sampler
from pyllmtp.options import MAX_DEPTH


@dataclass(frozen=True)
class _Request:
    sampler: Sampler
    prompt: Sequence[int]
    prediction: Sequence[int] = ()
    cache_scope: object = None
    starts_afresh: bool = False
    n_max: int = MAX_DEPTH


@dataclass(frozen=True)
class _Sequence:
    request: _Request
    tokens: Sequence[int]
    slot: int = 0
    n_uncomputed: int = 0
    began_alone: bool = True


def draft_example(
    source: DraftSource, sampler: Sampler, tokens: Sequence[int], hidden: HiddenRows, limit: int
) -> list[Draft]:
    """Slot 0 of the model holds all but the last of `tokens`, which gave these hidden rows."""
    sequence = _Sequence(_Request(sampler, tokens), tokens)
    source.rewind(0, 0)
    source.begin(sequence)
    source.prefill(sequence, hidden)
    return source.draft([sequence], limit)
