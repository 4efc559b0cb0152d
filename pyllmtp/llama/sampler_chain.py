"""Which samplers a request applies, in what order, and how many logits they need."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyllmtp.options import RequestOptions

_MAX_WINDOW = 1 << 20  # tokens
_BREAKERS = "\n", ":", '"', "*"
_MIN_TEMPERATURE = 1e-6  # below this, dividing overflows the logits, and the draw is greedy anyway
# These move only recent tokens, so the best logits and those tokens still hold the top k.
_LOCAL = {"penalties", "dry"}
_KEEP_THE_BEST = {"top_k", "top_p", "min_p", "top_n_sigma", "temperature"}


class Chain(NamedTuple):
    steps: list[tuple[Any, ...]]  # a name and arguments, for native/sampling/sampler_chain.cpp
    n_candidates: int  # 0 is all
    temperature: float
    is_greedy: bool
    penalty_window: int = 0  # how many recent tokens a sampler looks at, or 0 if it is off
    dry_window: int = 0


def make_chain(request: RequestOptions) -> Chain:
    temperature = request["temperature"] if request["temperature"] > _MIN_TEMPERATURE else 0.0
    if request["mirostat"]:
        mirostat = "mirostat", request["mirostat"], request["mirostat_tau"], request["mirostat_eta"]
        return Chain([("temperature", temperature, 0.0, 1.0), mirostat], 0, temperature, False)

    active = _active_steps(request, temperature)
    steps = [(name, *active[name]) for name in request["samplers"] if name in active]
    names = [step[0] for step in steps]
    n_local = next((i for i, name in enumerate(names) if name not in _LOCAL), len(names))
    rest = names[n_local:]
    windows = (
        _window(request["repeat_last_n"]) * ("penalties" in names),
        _window(request["dry_penalty_last_n"]) * ("dry" in names),
    )
    is_cold = "temperature" in rest and not (temperature or request["dynatemp_range"])
    if is_cold and {*rest} <= _KEEP_THE_BEST:
        return Chain(steps[:n_local], 1, 0.0, True, *windows)
    n_candidates = request["top_k"] if rest[:1] == ["top_k"] else 0
    return Chain(
        steps, n_candidates, temperature if "temperature" in rest else 1.0, False, *windows
    )


def _active_steps(r: RequestOptions, temperature: float) -> dict[str, Sequence[Any]]:
    """The arguments of each sampler that these settings turn on."""
    penalties = r["repeat_penalty"], r["frequency_penalty"], r["presence_penalty"]
    breakers = _BREAKERS if r["dry_sequence_breakers"] is None else r["dry_sequence_breakers"]
    dry = r["dry_multiplier"], r["dry_base"], r["dry_allowed_length"]
    keep = max(1, r["min_keep"])
    steps: dict[str, tuple[bool, list[Any]]] = {
        "penalties": (penalties != (1, 0, 0), [_window(r["repeat_last_n"]), *penalties]),
        "dry": (dry[0] > 0, [*dry, _window(r["dry_penalty_last_n"]), list(breakers)]),
        "top_n_sigma": (r["top_n_sigma"] > 0, [r["top_n_sigma"]]),
        "top_k": (r["top_k"] > 0, [r["top_k"]]),
        "typ_p": (r["typical_p"] < 1, [r["typical_p"], keep]),
        "top_p": (r["top_p"] < 1, [r["top_p"], keep]),
        "min_p": (r["min_p"] > 0, [r["min_p"], keep]),
        "xtc": (r["xtc_probability"] > 0, [r["xtc_probability"], r["xtc_threshold"], keep]),
        "temperature": (True, [temperature, r["dynatemp_range"], r["dynatemp_exponent"]]),
        "infill": (True, []),
    }
    return {name: arguments for name, (is_on, arguments) in steps.items() if is_on}


def _window(n_tokens: int) -> int:
    return _MAX_WINDOW if n_tokens < 0 else min(n_tokens, _MAX_WINDOW)
