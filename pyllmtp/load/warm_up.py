"""The warm-up on devices. It loads their kernels, and turns on each path that proves to work."""

from collections.abc import Sequence

from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.device_checks import (
    keep_logits_on_device,
    keep_undo_states_on_device,
    saves_undo_states_on_device,
    verify_afresh,
)
from pyllmtp.options import EngineOptions

_PREFILL_TOKENS = 32  # enough for a GPU to use its matrix kernels, and never more than n_batch
_EXAMPLE_TOKENS = 4


def warm_up(context: Context, sources: Sequence[DraftSource], options: EngineOptions) -> list[str]:
    """Returns a warning for each path that was given up. The slots are left empty."""
    tokens = [(1000 + 37 * i) % context.model.n_vocab for i in range(_PREFILL_TOKENS)]
    example, warnings = tokens[:_EXAMPLE_TOKENS], list[str]()
    if context.model.placement.uses_devices:
        context.decode([Span(0, 0, tokens, 0)])
        warnings += keep_logits_on_device(context, example)
        for length in range(options["n_max"] + 1 if sources else 1):  # each has its own kernels
            verify_afresh(context, tokens[: length + 1])

    hidden = verify_afresh(context, example)[1]
    for source in sources:
        warnings += source.warm_up(example, hidden)
        source.rewind(0, 0)
    context.remove(0, 0)
    if sources and saves_undo_states_on_device(context):
        warnings += keep_undo_states_on_device(context, example)
    if warnings:  # a path that failed may have taken the device with it
        verify_afresh(context, example)
        context.remove(0, 0)
    return warnings
