"""A run of `pyllmtp bench` beside an earlier one."""

from typing import Any

from pyllmtp.bench.changes import describe_changes
from pyllmtp.bench.report import Results, Table
from pyllmtp.bench.rows import Row
from pyllmtp.bench.sweep import SETUP_FIELDS, US

_SPEEDS = {"decode_tps": "decode", "prompt_tps": "prefill"}


class Comparison:
    def __init__(self, old: Results, facts: dict[str, Any], rows: list[Row]) -> None:
        before, now = ([r for r in some if r["engine"] == US] for some in (old["rows"], rows))
        # Where each run has one model, device, cache type or n_ubatch, those two are compared.
        fields = ["workload", "context", "depth"]
        fields += [
            name
            for name in SETUP_FIELDS
            if any(len({row[name] for row in some}) > 1 for some in (before, now))
        ]
        by_key = {tuple(row[name] for name in fields): row for row in before}
        keyed = {tuple(row[name] for name in fields): row for row in now}
        self.pairs = [
            (" ".join(str(part) for part in key if part), by_key[key], row)
            for key, row in keyed.items()
            if key in by_key
        ]
        self.changes = describe_changes(*(r["machine"] | r["settings"] for r in (old, facts)))

    @property
    def table(self) -> Table:
        titles = [f"{name} {when}" for name in _SPEEDS.values() for when in ("before", "now")]
        return [["row", *titles]] + [
            [label, *(f"{row[name].median:.1f}" for name in _SPEEDS for row in rows)]
            for label, *rows in self.pairs
        ]
