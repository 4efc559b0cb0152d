"""Decode speed with our defaults, against each peer's best setting and our own fixed depths."""

import json
import statistics
import subprocess
import sys
from contextlib import closing

import pytest

from tests.benchmarks.race import IkServer, LlamaServer, Work, in_turns, ratio, scout
from tests.makers import ROOT, synthetic
from tests.peer import peak_memory_mb

TOKENS = {"0.8b": 128, "4b": 64, "a3b": 64, "27b": 40}
ALONE = """
import json, os, sys
from pyllmtp import Engine
model, options, prompt = json.loads(sys.argv[1])
Engine(model, **options).generate(prompt, max_tokens=32)
print(flush=True)
input()
"""


def our_peak_memory_mb(work):
    job = json.dumps([str(work.model), work.options(), work.prompt(0)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ALONE, job], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        peak = peak_memory_mb(process.pid)
        process.communicate(b"\n")
    return peak


@pytest.mark.parametrize(
    ("kind", "shape", "quant", "temperature", "target"),
    [
        (LlamaServer, "0.8b", "q8_0", 0, 1.5),
        (LlamaServer, "4b", "q8_0", 0, 2.0),
        (LlamaServer, "4b", "q4_k", 0, 2.0),
        (LlamaServer, "4b", "q8_0", 0.6, 2.0),
        (LlamaServer, "4b", "q4_k", 0.6, 2.0),
        (LlamaServer, "a3b", "q4_k", 0, 1.4),
        (IkServer, "0.8b", "q8_0", 0, 1.2),
        (IkServer, "4b", "q8_0", 0, 1.2),
        (IkServer, "4b", "q4_k", 0, 1.2),
    ],
)
def test_decode(benchmark, kind, shape, quant, temperature, target):
    work = Work(synthetic(shape, quant), TOKENS[shape], temperature)
    scouted = benchmark.extra_info["scouted"] = scout(kind, work, kind.settings(work))
    with closing(kind(work, scouted[0][1])) as peer, work.engine() as engine:
        speeds = in_turns(
            benchmark,
            ours=lambda turn: work.ours(engine, turn).stats.decode_tps,
            peer=lambda turn: peer.run(turn).decode,
        )
        their_memory = peak_memory_mb(peer.peer.process.pid)
    speed_up = ratio(benchmark, f"over {kind.name}", speeds["ours"], speeds["peer"])
    if kind is LlamaServer:
        extra = benchmark.extra_info["extra MB"] = round(our_peak_memory_mb(work) - their_memory)
        assert extra <= 250
    assert speed_up >= target


def test_decode_27b(benchmark):
    """Two copies of this model do not fit in 24 GB, so each side runs once, alone."""
    model = synthetic("27b", "q4_k")
    works = {f"at {t}": Work(model, TOKENS["27b"], t, prompt_tokens=8) for t in (0, 0.6)}
    sampled, theirs = works["at 0.6"], {name: [] for name in works}
    for flags in LlamaServer.settings(sampled, depths=(0, 2, 3)):
        with closing(LlamaServer(sampled, flags)) as peer:
            for name, peer.work in works.items():
                theirs[name].append(round(peer.run(0).decode, 2))
    benchmark.extra_info["llama-server at depths 0, 2, 3"] = theirs
    with sampled.engine() as engine:
        runs = {n: lambda _, w=w: w.ours(engine, 0).stats.decode_tps for n, w in works.items()}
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
    work, texts = Work(synthetic(shape, quant), TOKENS[shape], temperature), {}

    def runner(**request):
        def run(turn):
            out = work.ours(engine, turn, **request)
            assert texts.setdefault(turn, out.token_ids) == out.token_ids
            return out.stats.decode_tps

        return run

    with work.engine() as engine:
        fixed = {f"depth {n}": runner(n_max=n, adaptive=False) for n in range(5)}
        speeds = in_turns(benchmark, adaptive=runner(), **fixed)
    best = max(fixed, key=lambda name: statistics.mean(speeds[name]))
    ratio(benchmark, "over plain", speeds["adaptive"], speeds["depth 0"])
    assert ratio(benchmark, f"over {best}", speeds["adaptive"], speeds[best]) >= 0.97
