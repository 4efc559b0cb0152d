"""Results as a table for the terminal or for Markdown, and as a versioned JSON file."""

import json
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictFloat, StrictInt, ValidationError

from pyllmtp.bench.repetitions import Spread
from pyllmtp.bench.rows import Row
from pyllmtp.bench.sweep import SETUP_FIELDS
from pyllmtp.errors import InvalidOptionError, PyllmtpError
from pyllmtp.system.storage import replacing
from pyllmtp.system.text_files import read_text

FORMAT, VERSION = "pyllmtp-bench", 2
Table = list[list[str]]  # the first line is the header
Results = dict[str, Any]  # the document of results.json


def sweep_table(rows: list[Row]) -> Table:
    def middle(name: str, style: str) -> Callable[[Row], str]:
        return lambda row: format(row[name].median, style) if name in row else ""

    def share(name: str) -> Callable[[Row], str]:
        return lambda row: "" if row.get(name) is None else f"{row[name]:.0%}"

    def over(peer: str) -> Callable[[Row], str]:
        return lambda row: format(row["over_peers"].get(peer) or "")

    varied = [n for n in (*SETUP_FIELDS, "engine") if len({r[n] for r in rows}) > 1]
    peers = dict.fromkeys(peer for row in rows for peer in row["over_peers"])
    columns: dict[str, Callable[[Row], str]] = {
        "workload": lambda row: f"{row['workload']} {row['context'] or ''}".strip(),
        **{name: itemgetter(name) for name in varied},
        "depth": itemgetter("depth"),
        "load s": middle("load_seconds", ".1f"),
        "first token s": middle("first_token_seconds", ".2f"),
        "prefill t/s": middle("prompt_tps", ".0f"),
        "decode t/s": lambda row: f"{row['decode_tps']:.1f}",
        "total s": middle("total_seconds", ".2f"),
        "over plain": lambda row: f"{row['over_plain'].median:.2f}" if row["over_plain"] else "",
        **{f"over {peer}": over(peer) for peer in peers},
        "drop from empty": share("drop_from_empty"),
        "accepted": share("acceptance_rate"),
        "by position %": lambda row: " ".join(
            f"{100 * a:.0f}" for a in row["acceptance_by_position"][:4]
        ),
        "by source %": lambda row: " ".join(
            f"{name} {100 * share:.0f}" for name, share in row["acceptance_by_source"].items()
        ),
        "host MB": lambda row: f"{row['peak_host_bytes'] / 1e6:.0f}",
        "GPU MB": lambda row: f"{row['peak_gpu_bytes'] / 1e6:.0f}" if row["peak_gpu_bytes"] else "",
        "W": middle("watts", ".0f"),
        "tokens/J": middle("tokens_per_joule", ".2f"),
    }
    filled = {name: cell for name, cell in columns.items() if any(map(cell, rows))}
    return [list(filled), *([cell(row) for cell in filled.values()] for row in rows)]


def for_terminal(table: Table) -> str:
    """Each title takes a line for each of its words, which keeps the table narrow."""
    titles = [title.split() for title in table[0]]
    height = max(map(len, titles))
    lines = [
        *zip(*([""] * (height - len(words)) + words for words in titles), strict=True),
        *table[1:],
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def heading(facts: dict[str, Any]) -> tuple[str, str]:
    """What was measured where and when, and the command."""
    settings, devices = facts["settings"], facts["machine"]["devices"]
    models = ", ".join(settings.get("models") or [str(settings.get("model"))])
    threads = f", {settings['threads']} threads" if "threads" in settings else ""
    machine = " and ".join(device.partition(": ")[2] for device in devices)
    return f"{models} on {machine}{threads}, {facts['date']}", facts["command"]


def for_markdown(table: Table, facts: dict[str, Any]) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    cells = "\n".join(
        f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines
    )
    notes = "\n".join(f"- {name}: {_plain(value)}" for name, value in facts.items() if value)
    return f"{cells}\n\n{notes}\n"


def write_results(
    folder: Path, facts: dict[str, Any], rows: list[Row], table: Table, pictures: Sequence[str] = ()
) -> None:
    document = {"format": FORMAT, "version": VERSION, **facts, "rows": _named(rows)}
    notes = facts["machine"] | facts["settings"] | {"interrupted": not facts["complete"]}
    title, command = heading(facts)
    shown = "".join(f"\n![{Path(name).stem.replace('_', ' ')}]({name})\n" for name in pictures)
    texts = {
        "results.json": json.dumps(document, indent=1, default=str),
        "results.md": f"# {title}\n\n    {command}\n\n{for_markdown(table, notes)}{shown}",
    }
    try:
        for name, text in texts.items():
            with replacing(folder / name) as file:
                file.write(text.encode(errors="replace"))
    except OSError as error:
        raise PyllmtpError(f"Cannot write in {folder}: {error}. Choose another --out.") from None


_Figures = tuple[StrictFloat, StrictFloat, StrictFloat]  # a Spread


class _ComparedRow(BaseModel):
    engine: str
    model: str
    device: str
    cache: str
    workload: str
    context: StrictInt
    depth: str
    n_ubatch: str = ""  # version 1 has none
    decode_tps: _Figures
    prompt_tps: _Figures


class _Compared(BaseModel):
    """The fields that a comparison reads."""

    version: StrictInt
    machine: dict[str, Any]
    settings: dict[str, Any]
    rows: list[_ComparedRow]


def read_results(path: Path) -> Results:
    """`path` is a results.json, or its folder."""
    file = path / "results.json" if path.is_dir() else path
    try:
        document: Results = json.loads(read_text(str(file)), object_hook=_spread_or_dict)
        is_ours = document["format"] == FORMAT and all("depth" in row for row in document["rows"])
    except (json.JSONDecodeError, LookupError, TypeError, RecursionError):
        is_ours = False
    if not is_ours:
        raise InvalidOptionError(
            f"{file} is not the results.json of a local `pyllmtp bench --out`."
        )
    if type(version := document.get("version")) is int and version > VERSION:
        raise InvalidOptionError(f"{file} comes from a later pyllmtp. Upgrade pyllmtp.")
    try:
        _Compared.model_validate(document)
    except ValidationError as error:
        place, problem = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise InvalidOptionError(
            f"{file} has been changed since it was written: {place}: {problem}. Correct it there."
        ) from None
    return document | {"rows": [{"n_ubatch": ""} | row for row in document["rows"]]}


def _spread_or_dict(fields: dict[str, Any]) -> Any:
    return Spread(**fields) if fields.keys() == {*Spread._fields} else fields


def _named(value: Any) -> Any:
    if isinstance(value, Spread):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _named(item) for key, item in value.items()}
    return [_named(item) for item in value] if isinstance(value, list) else value


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={item}" for name, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
