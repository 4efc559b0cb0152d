"""The warm-up on devices. It loads their kernels, and turns on each path that proves to work."""

from collections.abc import Sequence

from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.device_checks import (
    example_tokens,
    gives_the_same_bits_at_every_width,
    keep_logits_on_device,
    keep_undo_states_on_device,
    saves_undo_states_on_device,
    verify_afresh,
)
from pyllmtp.load.kernel_coverage import KernelCoverage
from pyllmtp.models.file import ModelFile
from pyllmtp.options import EngineOptions

_PREFILL_TOKENS = 32  # enough for a GPU to use its matrix kernels, and never more than n_batch
_EXAMPLE_TOKENS = 4


def warm_up(context: Context, sources: Sequence[DraftSource], options: EngineOptions) -> list[str]:
    """Returns a warning for each path that was given up. The slots are left empty."""
    tokens = example_tokens(context, _PREFILL_TOKENS)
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


def is_width_invariant(context: Context, file: ModelFile) -> bool:
    """Whether a token's logits are the same to the bit in a pass of any width."""
    model = context.model
    if not model.placement.uses_devices:  # measuring would take seconds, and we know our kernels
        return not KernelCoverage.of(file, model.kernels).other_tensors
    try:
        return gives_the_same_bits_at_every_width(context)
    finally:
        context.remove(0, 0)
