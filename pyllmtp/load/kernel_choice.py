"""Which of its kernels each GPU runs, for each operation of a model and each width of a pass."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from pyllmtp.llama.context import Operation
from pyllmtp.llama.devices import Device
from pyllmtp.llama.trial import OK, STOCK, Result
from pyllmtp.llama.trial_operations import VERIFY_WIDTHS, Attention, operation_of
from pyllmtp.load.kernel_trials import Results, trial_results

FIRST_LOAD_SECONDS = 5.0
_MIN_GAIN = 0.03  # less than this over ggml's choice may be noise
_SAME_BITS_COST = 0.03  # of the time, which is worth paying so that drafts never change the text


class KernelChoice(NamedTuple):
    device: Device
    signature: str
    results: Mapping[str, Result]  # by variant
    variants: Sequence[str]  # for 1, 2, ... tokens


def choose_gpu_kernels(
    devices: Sequence[Device],
    operations: Sequence[Operation],
    seconds: float = FIRST_LOAD_SECONDS,
    afresh: bool = False,
) -> list[KernelChoice]:
    """Cards of one kind share their results, and the kinds share the `seconds` for trials."""
    choices, n_kinds = [], len({d.description for d in devices if d.has_variants})
    for device in devices:
        counts = Counter(op.signature for op in operations if op.runs_on == device.name)
        del counts[""]
        if counts and device.has_variants:
            results = trial_results(device, _by_importance(counts), seconds / n_kinds, afresh)
            for signature, variants in best_variants(results, counts).items():
                choices.append(
                    KernelChoice(device, signature, results.get(signature, {}), variants)
                )
    return choices


def _by_importance(counts: Mapping[str, int]) -> list[str]:
    def importance(signature: str) -> tuple[bool, int]:
        operation = operation_of(signature)
        return isinstance(operation, Attention), counts[signature] * operation.n_bytes

    return sorted(counts, key=importance, reverse=True)


def best_variants(results: Results, counts: Mapping[str, int]) -> dict[str, list[str]]:
    """The fastest at each width, unless a set with the same bits at every width is nearly as fast.

    `counts` says how often a pass runs each operation.
    """
    times = {signature: _seconds(results.get(signature, {})) for signature in counts}
    fastest, same_bits = {}, {}
    for signature, by_variant in times.items():
        n_widths = len(operation_of(signature).widths)
        fastest[signature] = [_fastest(by_variant, slice(i, i + 1)) for i in range(n_widths)]
        steady = {v: t for v, t in by_variant.items() if results[signature][v].has_same_bits}
        if steady:
            same_bits[signature] = [_fastest(steady, slice(len(VERIFY_WIDTHS)))] * n_widths

    def total(chosen: Mapping[str, Sequence[str]]) -> float:
        return sum(
            counts[signature] * times[signature][variants[i]][i]
            for signature, variants in chosen.items()
            for i in range(len(VERIFY_WIDTHS))
        )

    is_complete = same_bits.keys() == counts.keys()
    is_cheap = is_complete and total(same_bits) <= (1 + _SAME_BITS_COST) * total(fastest)
    chosen = same_bits if is_cheap else fastest
    return {signature: _for_each_width(signature, chosen[signature]) for signature in counts}


def _seconds(results: Mapping[str, Result]) -> dict[str, list[float]]:
    """Of each variant that was right, at each width, summed over the timed sizes.

    A card's speed drifts, so each is scaled by what ggml's choice took in the same turns.
    """
    right = {variant: result for variant, result in results.items() if result.verdict == OK}
    if STOCK not in right:
        return {}

    def scaled(result: Result, width: int) -> float:
        sizes = zip(result.seconds, result.stock_seconds, right[STOCK].seconds, strict=True)
        if result.seconds[0][width] == inf:
            return inf
        return sum(own[width] / beside[width] * stock[width] for own, beside, stock in sizes)

    widths = range(len(right[STOCK].seconds[0]))
    return {variant: [scaled(result, i) for i in widths] for variant, result in right.items()}


def _fastest(times: Mapping[str, Sequence[float]], widths: slice) -> str:
    def seconds(variant: str) -> float:
        return sum(times[variant][widths]) * (1 - _MIN_GAIN * (variant == STOCK))

    return min(times, key=seconds, default=STOCK)


def _for_each_width(signature: str, variants: Sequence[str]) -> list[str]:
    """A width that was not tried takes the choice of the next one that was."""
    chosen: list[str] = []
    for width, variant in zip(operation_of(signature).widths, variants, strict=True):
        chosen += [variant] * (width - len(chosen))
    return chosen
