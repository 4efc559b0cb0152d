"""Decode speed with our defaults, against each peer's best setting and our own fixed depths."""

import functools
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from pyllmtp import Completion
from pyllmtp.bench.turns import in_order
from tests.benchmarks.race import TURNS, Work, best_depth, ik_server, in_turns, ratio
from tests.makers import ROOT, synthetic
from tests.peer import llama_server

TOKENS = {"0.8b": 128, "4b": 64, "a3b": 64, "27b": 40}
ALONE = """
import json, os, sys
from pyllmtp import Engine
model, options, prompt = json.loads(sys.argv[1])
Engine(model, **options).generate(prompt, max_tokens=32, cache_prompt=False)
print(flush=True)
input()
"""


def peak_memory_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def our_peak_memory_mb(work):
    job = json.dumps([str(work.model), work.options(), work.prompt(0)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ALONE, job], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        peak = peak_memory_mb(process.pid)
        process.communicate(b"\n")
    return peak


@pytest.mark.parametrize(
    ("binary", "shape", "quant", "temperature", "target"),
    [
        (llama_server, "0.8b", "q8_0", 0, 1.5),
        (llama_server, "4b", "q8_0", 0, 2.0),
        (llama_server, "4b", "q4_k", 0, 2.0),
        (llama_server, "4b", "q8_0", 0.6, 2.0),
        (llama_server, "4b", "q4_k", 0.6, 2.0),
        (llama_server, "a3b", "q4_k", 0, 1.4),
        (ik_server, "0.8b", "q8_0", 0, 1.2),
        (ik_server, "4b", "q8_0", 0, 1.2),
        (ik_server, "4b", "q4_k", 0, 1.2),
    ],
)
def test_decode(benchmark, binary, shape, quant, temperature, target):
    work = Work(synthetic(shape, quant), TOKENS[shape], temperature)
    start = functools.partial(work.theirs, binary=binary)
    depth = best_depth(benchmark, start, lambda peer: work.run(peer, 0).decode_tps)
    with start(depth) as peer, work.ours() as ours:
        speeds = in_turns(
            benchmark,
            ours=lambda turn: work.run(ours, turn).decode_tps,
            peer=lambda turn: work.run(peer, turn).decode_tps,
        )
        their_memory = peak_memory_mb(peer.pid)
    speed_up = ratio(benchmark, "over the peer", speeds["ours"], speeds["peer"])
    if binary is llama_server:
        extra = benchmark.extra_info["extra MB"] = round(our_peak_memory_mb(work) - their_memory)
        assert extra <= 250
    assert speed_up >= target


def test_decode_27b(benchmark):
    """Two copies of this model do not fit in 24 GB, so each side runs once, alone."""
    model = synthetic("27b", "q4_k")
    works = {f"at {t}": Work(model, TOKENS["27b"], t, prompt_tokens=8) for t in (0, 0.6)}
    sampled, theirs = works["at 0.6"], {name: [] for name in works}
    for depth in "off", "2", "3":
        with sampled.theirs(depth) as peer:
            for name, work in works.items():
                theirs[name].append(round(work.run(peer, 0).decode_tps, 2))
    benchmark.extra_info["llama-server at depths 0, 2, 3"] = theirs
    with sampled.ours() as engine:
        runs = {n: lambda _, w=w: w.run(engine, 0).decode_tps for n, w in works.items()}
        ours = in_turns(benchmark, 1, **runs)
    assert min(ratio(benchmark, name, ours[name], [max(theirs[name])]) for name in works) >= 2.0


@pytest.mark.parametrize(
    ("shape", "quant", "temperature"),
    [
        ("0.8b", "q8_0", 0),
        ("4b", "q8_0", 0),
        ("4b", "q4_k", 0),
        ("4b", "q4_k", 0.6),
        ("a3b", "q4_k", 0),
    ],
)
def test_adaptive_against_fixed_depths(benchmark, shape, quant, temperature):
    """The machine drifts by more than 3% within an answer, so the depths alternate every 8 tokens.

    Each has an engine of its own, on the same mapped weights, and so its own measured costs.
    """
    work = Work(synthetic(shape, quant), TOKENS[shape], temperature, 256, prompt_tokens=8)
    depths = {"adaptive": {}} | {f"depth {n}": {"n_max": n, "adaptive": False} for n in range(5)}
    speeds = {name: [] for name in depths}

    def take_turn():
        turn = len(speeds["adaptive"])
        request = work.sampling(turn) | {"max_tokens": work.tokens}
        streams = {
            n: e.engine.stream(work.prompt(turn), **request | depths[n]) for n, e in engines.items()
        }
        chunks = {name: [] for name in depths}
        for lap, goal in enumerate(range(8, work.tokens + 1, 8)):
            for name in in_order(depths, lap):
                while sum(len(chunk.token_ids) for chunk in chunks[name]) < goal:
                    chunks[name].append(next(streams[name]))
        answers = {name: Completion.of(chunks[name]) for name in depths}
        assert len({tuple(answer.token_ids) for answer in answers.values()}) == 1
        for name, answer in answers.items():
            speeds[name].append(answer.stats.decode_tps)

    with ExitStack() as stack:
        engines = {name: stack.enter_context(work.ours()) for name in depths}
        benchmark.pedantic(take_turn, rounds=TURNS)
    means = benchmark.extra_info["means"] = {
        n: round(statistics.mean(s), 2) for n, s in speeds.items()
    }
    best = max(means.keys() - {"adaptive"}, key=means.get)
    ratio(benchmark, "over plain", speeds["adaptive"], speeds["depth 0"])
    assert ratio(benchmark, f"over {best}", speeds["adaptive"], speeds[best]) >= 0.97
