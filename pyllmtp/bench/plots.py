"""Plots of speed by depth and by context length, and of acceptance by position."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure

from pyllmtp.bench.engines import ADAPTIVE, NGRAM, OFF
from pyllmtp.bench.report import heading
from pyllmtp.bench.rows import Row
from pyllmtp.bench.sweep import SETUP_FIELDS, US

_SPEED = "decode, tokens a second"
_N_COLOURS = 10  # after these matplotlib repeats its colours, so the marker or the hatch changes
_MARKERS, _HATCHES = "os^DvPX*<>", ("", "///", "...", "xxx", "---", "ooo")
_BY_CONTEXT = {  # a row's figure, and its label
    "speed_by_context.png": ("decode_tps", _SPEED),
    "prefill_by_context.png": ("prompt_tps", "prefill, tokens a second"),
    "first_token_by_context.png": ("first_token_seconds", "seconds to the first token"),
}


def write_plots(
    folder: Path, facts: dict[str, Any], rows: list[Row], pairs: list[tuple[str, Row, Row]]
) -> list[str]:
    """`pairs` are labelled rows of an earlier run and of this one. Returns the files' names."""
    figures = _figures(rows) | ({"comparison.png": _comparison(pairs)} if pairs else {})
    for name, figure in figures.items():
        width = int(14 * figure.get_figwidth())
        figure.suptitle(
            "\n".join(fill(line, width) for line in heading(facts)),
            fontsize="small",
            parse_math=False,
        )
        _save(figure, folder / name)
    return list(figures)


def _comparison(pairs: list[tuple[str, Row, Row]]) -> Figure:
    figure = Figure((7, 2 + 0.4 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    for offset, label, side in (-0.2, "before", 0), (0.2, "now", 1):
        speeds, errors = _speeds([(old, new)[side] for _, old, new in pairs])
        axes.barh([i + offset for i in range(len(pairs))], speeds, 0.4, xerr=errors, label=label)
    axes.set_yticks(range(len(pairs)), [label for label, *_ in pairs])
    axes.set_xlabel(_SPEED)
    axes.invert_yaxis()
    return figure


def _figures(rows: list[Row]) -> dict[str, Figure]:
    varied = [n for n in (*SETUP_FIELDS, "engine") if len({r[n] for r in rows}) > 1]

    def series(chosen: Iterable[Row], more: Callable[[Row], str]) -> dict[str, list[Row]]:
        groups = defaultdict(list)
        for row in chosen:
            names = [f"{n} {row[n]}" if n == "n_ubatch" else row[n] for n in varied]
            groups[", ".join(filter(None, [*names, more(row)])) or US].append(row)
        return groups

    short = [row for row in rows if not row["context"]] or rows
    names = list(dict.fromkeys(row["workload"] for row in short))
    figure = Figure((max(6.0, 3.4 * len(names)), 4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        _by_depth(axes, series((r for r in short if r["workload"] == name), lambda row: ""))
        axes.set_title(name)
    figure.axes[0].set_ylabel(_SPEED)
    figures = {"speed_by_depth.png": figure}

    growing = [row for row in rows if row["context"] or row["workload"] == "chat"]
    for name, (measure, label) in _BY_CONTEXT.items():
        axes = figures.setdefault(name, Figure((7, 4.5), layout="constrained")).subplots()
        _by_context(axes, series(growing, lambda row: f"depth {row['depth']}"), measure)
        axes.set(xlabel="tokens of prompt", ylabel=label, xlim=0, ylim=0)

    figure = Figure((7, 4.5), layout="constrained")
    drafting = [row for row in rows if row["acceptance_by_position"]]
    # Adaptive rounds mix depths, so a fixed depth shows acceptance by position better.
    fixed = [row["depth"] for row in drafting if row["depth"].isdigit()]
    depth = max(fixed, key=int, default=ADAPTIVE)
    chosen = (row for row in drafting if row["depth"] == depth)
    _by_position(
        axes := figure.subplots(), series(chosen, lambda r: f"{r['workload']} {r['context'] or ''}")
    )
    axes.set_title(f"depth {depth}")
    return figures | ({"acceptance_by_position.png": figure} if drafting else {})


def _by_depth(axes: Any, groups: dict[str, list[Row]]) -> None:
    found = {row["depth"] for rows in groups.values() for row in rows}
    depths = [d for d in [OFF, *map(str, range(16)), NGRAM, ADAPTIVE] if d in found]
    width = 0.8 / len(groups)
    beside = {
        d: [n for n, rows in groups.items() if any(r["depth"] == d for r in rows)] for d in depths
    }
    for i, (label, rows) in enumerate(groups.items()):
        places = [
            depths.index(depth)
            + width * (beside[depth].index(label) - (len(beside[depth]) - 1) / 2)
            for depth in (row["depth"] for row in rows)
        ]
        speeds, errors = _speeds(rows)
        hatch = _HATCHES[i // _N_COLOURS % len(_HATCHES)]
        look = {"hatch": hatch, "error_kw": {"linewidth": 1}}
        axes.bar(places, speeds, width, yerr=errors, label=label, **look)
    axes.set_xticks(range(len(depths)), depths)
    axes.set_xlabel("draft depth")


def _by_context(axes: Any, groups: dict[str, list[Row]], measure: str) -> None:
    for i, (label, rows) in enumerate(groups.items()):
        rows.sort(key=lambda row: row["prompt_tokens"])
        speeds, errors = _speeds(rows, measure)
        line = _marker(i) + ("-" if rows[0]["engine"] == US else "--")
        axes.errorbar([row["prompt_tokens"] for row in rows], speeds, errors, fmt=line, label=label)


def _by_position(axes: Any, groups: dict[str, list[Row]]) -> None:
    for i, (label, (row, *_)) in enumerate(groups.items()):
        shares = [100 * share for share in row["acceptance_by_position"]]
        axes.plot(range(1, len(shares) + 1), shares, f"{_marker(i)}-", label=label.strip())
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="position in the draft", ylabel="accepted, % of rounds", ylim=(0, 102))


def _marker(index: int) -> str:
    return _MARKERS[index // _N_COLOURS % len(_MARKERS)]


def _speeds(rows: list[Row], measure: str = "decode_tps") -> tuple[list[float], list[list[float]]]:
    """Medians, and the distances down and up to the slowest and the fastest repetition."""
    spreads = [row[measure] for row in rows]
    errors = [[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]]
    return [spread.median for spread in spreads], errors


def _save(figure: Figure, path: Path) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if handles:
        figure.legend(
            handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize="small"
        )
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
