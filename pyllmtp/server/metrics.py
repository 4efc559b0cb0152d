"""Counters for Prometheus, by our names and by llama-server's. A request counts when it ends."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pyllmtp.engine import Engine
from pyllmtp.results import Stats

_TOTALS = {  # of the fields of Stats
    "prompt_tokens": "Tokens of prompts, cached or not.",
    "cached_tokens": "Tokens of prompts that were not read again.",
    "completion_tokens": "Tokens written.",
    "prompt_seconds": "Time spent reading prompts.",
    "decode_seconds": "Time spent in rounds.",
    "drafted": "Draft tokens verified.",
    "accepted": "Draft tokens accepted.",
}
_LABELLED = {  # the label, and the meaning
    "accepted_by_position": ("position", "Drafts accepted, from 0."),
    "drafted_by_source": ("source", "Draft tokens verified, by where they came from."),
    "accepted_by_source": ("source", "Draft tokens accepted, by where they came from."),
    "rounds": ("depth", "Passes of the model, by chosen draft depth."),
    "requests": ("cache", "Requests, by whether the cache served any."),
}
_AS_THERE = "As in llama-server."


class Metrics(Collector):
    def __init__(self, engine: Callable[[], Engine | None]) -> None:
        self._engine, self._longest, self.n_refused = engine, 0, 0
        self._totals = dict.fromkeys(_TOTALS, 0.0)
        self._counts = defaultdict[str, Counter[object]](Counter)
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def record(self, stats: Stats) -> None:
        for name in _TOTALS:
            self._totals[name] += getattr(stats, name)
        self._counts["accepted_by_position"].update(dict(enumerate(stats.accepted_per_position)))
        self._counts["drafted_by_source"].update(stats.drafted_by_source)
        self._counts["accepted_by_source"].update(stats.accepted_by_source)
        self._counts["rounds"].update(dict(enumerate(stats.rounds_per_depth)))
        self._counts["requests"]["hit" if stats.cached_tokens else "miss"] += 1
        self._longest = max(self._longest, stats.prompt_tokens + stats.completion_tokens)

    def collect(self) -> Iterator[Metric]:
        running, waiting = engine.load if (engine := self._engine()) else (0, 0)
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"pyllmtp_{name}", meaning, self._totals[name])
        for name, (_, meaning) in _LABELLED.items():
            yield self._labelled(f"pyllmtp_{name}", meaning, name)
        refused = "Requests that found the queue full."
        yield CounterMetricFamily("pyllmtp_requests_refused", refused, self.n_refused)
        yield GaugeMetricFamily("pyllmtp_requests_running", "Requests in a slot.", running)
        yield GaugeMetricFamily("pyllmtp_requests_waiting", "Requests in the queue.", waiting)

        n_passes, n_sequences = engine.pass_counts if engine else (0, 0)
        totals, rounds = self._totals, self._counts["rounds"]
        n_computed = totals["prompt_tokens"] - totals["cached_tokens"]
        n_written = totals["completion_tokens"]
        for name, value in {
            "prompt_tokens": n_computed,
            "prompt_seconds": totals["prompt_seconds"],
            "tokens_predicted": n_written,
            "tokens_predicted_seconds": totals["decode_seconds"],
            "spec_decode_num_draft_tokens": totals["drafted"],
            "spec_decode_num_accepted_tokens": totals["accepted"],
            "spec_decode_num_drafts": rounds.total() - rounds[0],
            "n_decode": n_passes,
        }.items():
            yield CounterMetricFamily(f"llamacpp:{name}", _AS_THERE, value)
        for name, value in {
            "prompt_tokens_seconds": n_computed / (totals["prompt_seconds"] or 1),
            "predicted_tokens_seconds": n_written / (totals["decode_seconds"] or 1),
            "requests_processing": running,
            "requests_deferred": waiting,
            "n_tokens_max": self._longest,
            "n_busy_slots_per_decode": n_sequences / (n_passes or 1),
        }.items():
            yield GaugeMetricFamily(f"llamacpp:{name}", _AS_THERE, value)
        name = "llamacpp:spec_decode_num_accepted_tokens_per_pos"
        yield self._labelled(name, _AS_THERE, "accepted_by_position")

    def _labelled(self, name: str, meaning: str, counter: str) -> Metric:
        family = CounterMetricFamily(name, meaning, labels=[_LABELLED[counter][0]])
        for label, count in self._counts[counter].items():
            family.add_metric([str(label)], count)
        return family
