"""From samples to rows: medians with their spread, and ratios taken per repetition."""

import statistics
from collections import Counter
from itertools import zip_longest
from typing import Any

from pyllmtp.bench.engines import OFF
from pyllmtp.bench.repetitions import Spread
from pyllmtp.bench.sweep import US, RowKey

Samples = dict[RowKey, list[dict[str, Any]]]
Row = dict[str, Any]
_SPREADS = (
    *("load_seconds", "first_token_seconds", "total_seconds", "prompt_tps", "decode_tps"),
    *("watts", "tokens_per_joule"),
)


def summarize(samples: Samples) -> list[Row]:
    places = list(dict.fromkeys(key.task for key in samples))
    keys = sorted(samples, key=lambda key: (places.index(key.task), key.engine != US))
    return [key._asdict() | _figures(samples[key]) | _ratios(key, samples) for key in keys]


def _figures(taken: list[dict[str, Any]]) -> Row:
    row: Row = {
        name: Spread.of([s[name] for s in taken])
        for name in _SPREADS
        if all(name in s for s in taken)
    }
    rounds, drafted, accepted = (
        sum(s[n] for s in taken) for n in ("rounds", "drafted", "accepted")
    )
    positions = zip_longest(*(s["accepted_per_position"] for s in taken), fillvalue=0)
    drafted_by, accepted_by = (
        sum((Counter(s.get(f"{n}_by_source")) for s in taken), Counter[str]())
        for n in ("drafted", "accepted")
    )
    return row | {
        "prompt_tokens": round(statistics.median(s["prompt_tokens"] for s in taken)),
        "acceptance_rate": accepted / drafted if drafted else None,
        "acceptance_by_position": [sum(counts) / rounds for counts in positions],
        "acceptance_by_source": {name: accepted_by[name] / n for name, n in drafted_by.items()},
        "peak_host_bytes": max(s["host_bytes"] for s in taken),
        "peak_gpu_bytes": max(s["gpu_bytes"] for s in taken),
        "samples": taken,
    }


def _ratios(key: RowKey, samples: Samples) -> Row:
    def speeds(of: RowKey) -> list[float]:
        return [sample["decode_tps"] for sample in samples.get(of, ())]

    row: Row = {"over_plain": Spread.of_ratios(speeds(key), speeds(key._replace(depth=OFF)))}
    if key.context:
        empty = Spread.of_ratios(speeds(key), speeds(key._replace(workload="chat", context=0)))
        row["drop_from_empty"] = empty and 1 - empty.median
    rivals = [
        other for other in samples if other.task == key.task and other.engine != US == key.engine
    ]
    best = {r.engine: r for r in sorted(rivals, key=lambda rival: statistics.median(speeds(rival)))}
    return row | {
        "over_peers": {n: Spread.of_ratios(speeds(key), speeds(r)) for n, r in best.items()}
    }
