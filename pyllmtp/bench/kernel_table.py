"""The results of a GPU's kernel trials, as the rows of a table."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import inf

from pyllmtp.llama.trial import OK, STOCK, Result
from pyllmtp.llama.trial_operations import operation_of
from pyllmtp.load.kernel_choice import KernelChoice

_SHOWN_WIDTHS = 1, 4, 8
HEADINGS = "Operation", "Kernel", "Result", "Same bits", "At 1, 4 and 8 tokens", "Used at widths"


def kernel_rows(choices: Sequence[KernelChoice]) -> Iterator[tuple[str, ...]]:
    for device, signature, results, variants in choices:
        for variant, result in results.items():
            same_bits = "" if result.verdict != OK else "yes" if result.has_same_bits else "no"
            operation = f"{device.name}: {operation_of(signature)}"
            times, used = _times(variant, result), _widths_of(variant, variants)
            yield operation, variant, result.verdict, same_bits, times, used


def _times(variant: str, result: Result) -> str:
    """Microseconds for ggml's choice, and each other's time over that. Attention has two sizes."""

    def shown(own: float, stock: float) -> str:
        return (
            "-"
            if own == inf
            else f"{1e6 * own:.0f} µs"
            if variant == STOCK
            else f"{own / stock:.2f}"
        )

    sizes = [
        ", ".join(shown(own[width - 1], stock[width - 1]) for width in _SHOWN_WIDTHS)
        for own, stock in zip(result.seconds, result.stock_seconds, strict=True)
    ]
    return "short: {}; long: {}".format(*sizes) if len(sizes) > 1 else "".join(sizes)


def _widths_of(variant: str, variants: Sequence[str]) -> str:
    runs = []
    for name, widths in groupby(range(1, len(variants) + 1), lambda width: variants[width - 1]):
        first, *more = widths
        if name == variant:
            runs.append(f"{first} to {more[-1]}" if more else str(first))
    return ", ".join(runs)
