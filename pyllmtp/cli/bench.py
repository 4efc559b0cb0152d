"""Measure models, devices, depths and cache types here, or any server under load."""

import argparse
import math
import random
import shlex
import shutil
import signal
import sys
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from pyllmtp.bench.comparison import Comparison
from pyllmtp.bench.engines import ADAPTIVE, OFF
from pyllmtp.bench.peer import peer_name, peer_version
from pyllmtp.bench.remote import Remote, remote_table
from pyllmtp.bench.report import Results, for_terminal, read_results, sweep_table, write_results
from pyllmtp.bench.rows import Row, Samples, summarize
from pyllmtp.bench.sweep import Sweep
from pyllmtp.bench.workloads import MAX_CONTEXT, MAX_OUTPUT, Workload, workloads
from pyllmtp.cli.flags import listed
from pyllmtp.cli.launch import MODEL_HELP, Launch, add_launch_flags, launch_of, without_secrets
from pyllmtp.cli.log import each_message_once
from pyllmtp.errors import InvalidOptionError, PyllmtpError
from pyllmtp.llama.cores import usable_threads
from pyllmtp.load.engine_files import named_model
from pyllmtp.load.machine import machine
from pyllmtp.options import MAX_DEPTH, EngineOptions, resolve

_NAMES = "chat", "coding", "edit", "agent", "long"
_SAMPLING = (
    "temperature top_k top_p min_p repeat_penalty presence_penalty frequency_penalty".split()
)
_OWN_HELP = {
    "--temperature": "Default: 0, so that each repetition writes the same text.",
    "--api-key": "With --url, that server's key.",
}
_CHARACTERS_A_TOKEN = 3  # in the long workload's text, for a server whose tokenizer we lack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="Shorter workloads, and fewer repetitions and depths.")
    add("--out", type=Path, metavar="DIR", help="Write JSON, Markdown and plots here.")
    add("--workloads", type=listed, default=_NAMES, help=f"Default: {','.join(_NAMES)}.")
    add(
        "--context",
        type=listed,
        metavar="N,...",
        help="Prompt lengths of `long`. Default: 2048,8192.",
    )
    add("--long-output", type=int, metavar="N", help="Tokens that `long` writes. Default: 256.")
    add("--depths", type=listed, help="Default: off,1,2,3,adaptive.")
    add(
        "--each-device",
        type=listed,
        default=["auto"],
        metavar="NAMES",
        help="Devices to compare, such as Vulkan0,ROCm0,none. A+B uses both.",
    )
    add("--cache-types", type=listed, metavar="TYPES", help="Such as f16,q8_0.")
    add("--each-ubatch", type=listed, metavar="N,...", help="Values of n_ubatch to compare.")
    add("--turns", type=int, help="Repetitions of each row. Default: 3.")
    add("--compare", type=Path, metavar="OLD", help="An earlier --out, to show beside this run.")
    add(
        "--against",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="Compare with this llama-server binary, or ik_llama.cpp's.",
    )
    add = parser.add_argument_group("a running server").add_argument
    add("--url", help="Measure this OpenAI-compatible server.")
    add("--concurrency", "--max-concurrency", type=int, help="Default: 1, or none with a rate.")
    add("--request-rate", type=float, default=math.inf, help="Conversations begun each second.")
    add("--num-prompts", type=int, help="Conversations of each workload. Default: 4 a client.")
    add_launch_flags(parser, f"{MODEL_HELP} Repeat -m to compare. With --url, the model's name.")
    for flag, text in _OWN_HELP.items():
        parser._option_string_actions[flag].help = text


@each_message_once()
def main(args: argparse.Namespace) -> None:
    launch = launch_of(args, uses=[*_SAMPLING, *["api_key"] * bool(args.url)])
    _check(args, launch)
    old = read_results(args.compare) if args.compare else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a peer is stopped too
    facts: dict[str, Any] = {"complete": False, "machine": machine(), "settings": {}}
    facts |= {"date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", "command": _command(args)}
    rows: list[Row] = []
    table = remote_table if args.url else sweep_table
    try:
        settings = facts["settings"]
        run = _remote(args, launch, settings) if args.url else _local(args, launch, settings, old)
        with closing(run) as progress:
            for rows in progress:
                if args.out:
                    write_results(args.out, facts, rows, table(rows))
        facts["complete"] = True
    finally:
        if rows:
            print(for_terminal(table(rows)))
        if rows and args.out:
            pictures = [] if args.url else _plot(args.out, facts, rows, old)
            write_results(args.out, facts, rows, table(rows), pictures)
            print(f"\nResults are in {args.out}.", file=sys.stderr)
    if old:
        comparison = Comparison(old, facts, rows)
        if not comparison.pairs:
            raise PyllmtpError("No row is in both runs. Use the same workloads and depths.")
        print(f"\n{for_terminal(comparison.table)}\n\n{comparison.changes}")
        print("This passes no verdict. To fail on a regression, use our pytest plugin.")
    if errors := [row["first_error"] for row in rows if row.get("failed")]:
        raise PyllmtpError(f"Some requests failed. The first: {errors[0]}")


def _command(args: argparse.Namespace) -> str:
    """As it was typed, without keys or folders."""
    words = without_secrets(args.typed)
    return shlex.join(
        ["pyllmtp", "bench", *(Path(w).name if Path(w).is_absolute() else w for w in words)]
    )


def _check(args: argparse.Namespace, launch: Launch) -> None:
    if not launch.models and not args.url:
        raise InvalidOptionError("Give --model, such as --model demo, or a server's --url.")
    if args.url and (args.against or args.compare):
        raise InvalidOptionError("--against and --compare need a local model. Leave out --url.")
    for name in "turns", "concurrency", "request_rate", "num_prompts":
        if (value := getattr(args, name)) is not None and not value > 0:
            raise InvalidOptionError(f"--{name.replace('_', '-')} must be above 0.")
    try:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidOptionError(f"Cannot make the folder {args.out}: {error.strerror}.") from None


def _workloads(args: argparse.Namespace) -> list[Workload]:
    lengths = args.context or (["768"] if args.quick else ["2048", "8192"])
    output = (32 if args.quick else 256) if args.long_output is None else args.long_output
    if not all(n.isdigit() and 64 <= int(n) <= MAX_CONTEXT for n in lengths):
        raise InvalidOptionError(f"--context takes lengths from 64 to {MAX_CONTEXT}.")
    if not 2 <= output <= MAX_OUTPUT:
        raise InvalidOptionError(f"--long-output takes from 2 to {MAX_OUTPUT} tokens.")
    if not args.workloads or {*args.workloads} - {*_NAMES}:
        raise InvalidOptionError(f"--workloads takes some of {','.join(_NAMES)}.")
    every = workloads(args.quick, sorted({*map(int, lengths)}), output)
    return [workload for workload in every if workload.name in args.workloads]


def _depths(args: argparse.Namespace) -> list[str]:
    usual = [OFF, "3", ADAPTIVE] if args.quick else [OFF, "1", "2", "3", ADAPTIVE]
    depths = [OFF if depth == "0" else depth for depth in args.depths or usual]
    if {*depths} - {OFF, ADAPTIVE, *map(str, range(MAX_DEPTH + 1))}:
        raise InvalidOptionError(f"--depths takes off, adaptive, and numbers up to {MAX_DEPTH}.")
    return list(dict.fromkeys(depths))


def _local(
    args: argparse.Namespace, launch: Launch, settings: dict[str, Any], old: Results | None
) -> Generator[list[Row], None, None]:
    options = {name: value for name, value in launch.engine.items() if name != "cache_dir"}
    sampling = {"temperature": 0.0} | {k: v for k, v in launch.request.items() if k in _SAMPLING}
    models, turns = [str(named_model(m)) for m in launch.models], args.turns or 3 - args.quick
    caches = args.cache_types or [options.get("cache_type_k", "f16")]
    peers = [Path(shutil.which(path) or path).resolve() for path in args.against]
    sweep = Sweep(
        models,
        args.each_device,
        caches,
        args.each_ubatch or [""],
        _depths(args),
        _workloads(args),
        turns,
        sampling,
        peers,
        options,
    )
    if old:  # the same prompts give the same counts
        sweep.seed = old["settings"].get("seed", sweep.seed)
    threads = resolve(EngineOptions, options)
    settings |= {
        "models": [Path(model).name for model in models],
        "cache types": caches,
        "options": options,
        "threads": usable_threads(threads["n_threads"]),
        "prefill threads": usable_threads(threads["n_threads_batch"] or threads["n_threads"]),
    }
    settings |= {
        "peers": [f"{peer_name(peer)} {peer_version(peer)}" for peer in peers],
        "turns": turns,
        **{name: str(value) for name, value in sampling.items()},
        "quick": args.quick,
        "seed": sweep.seed,
    }
    samples: Samples = defaultdict(list)
    with closing(sweep.run()) as run, logging_redirect_tqdm():
        for key, sample in tqdm(run, total=sweep.size, unit="run", leave=False, disable=None):
            samples[key].append(sample)
            yield summarize(samples)


def _remote(
    args: argparse.Namespace, launch: Launch, settings: dict[str, Any]
) -> Generator[list[Row], None, None]:
    chosen, rows, rng = _workloads(args), [], random.Random()
    key, temperature = getattr(args, "api_key", None), launch.request.get("temperature", 0.0)
    remote = Remote(args.url, next(iter(launch.models), None), key, temperature)
    clients = args.concurrency or (None if math.isfinite(args.request_rate) else 1)
    count = args.num_prompts or (2 if args.quick else 4) * (clients or 4)
    settings |= {
        "model": remote.model,
        "concurrency": clients,
        "request rate": str(args.request_rate),
    }
    settings |= {"conversations": count, "note": "the machine above is the client's"}
    remote.ask([{"role": "user", "content": "Warm up."}], 16)
    with tqdm(total=count * len(chosen), unit="conversation", leave=False, disable=None) as bar:
        for workload in chosen:
            talks = [
                workload.requests(rng, lambda t: len(t) // _CHARACTERS_A_TOKEN)
                for _ in range(count)
            ]
            row = remote.under_load(
                talks, workload.max_tokens, clients, args.request_rate, bar.update
            )
            rows.append({"workload": workload.label} | row)
            yield rows


def _plot(folder: Path, facts: dict[str, Any], rows: list[Row], old: Results | None) -> list[str]:
    """Returns the names of the pictures."""
    if not find_spec("matplotlib"):
        print("For plots, run `pip install 'pyllmtp[bench]'`.", file=sys.stderr)
        return []
    from pyllmtp.bench.plots import write_plots

    return write_plots(folder, facts, rows, Comparison(old, facts, rows).pairs if old else [])
