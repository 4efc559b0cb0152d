"""Decode speed with our defaults, against each peer's best setting."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from pyllmtp.bench.engines import OFF
from pyllmtp.bench.repetitions import in_order
from tests.benchmarks.harness import (
    KERNELS,
    QUESTIONS,
    REPETITIONS,
    Questions,
    Work,
    ik_server,
    interleaved,
    over_the_best_depth,
    ratio,
)
from tests.benchmarks.recorded import judge
from tests.makers import ROOT, made, synthetic
from tests.makers.granite import write_granite

TOKENS = {"0.8b": 80, "4b": 48, "a3b-small": 40, "27b": 40}
PREFILL_TOKENS = {"0.8b": 256, "4b": 128, "a3b-small": 128}
AS_GRANITE = {"favour": 0.8}  # its tokens share experts as much; routing_bench.py checks that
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
    ("shape", "quant", "temperature", "target"),
    [
        ("0.8b", "q8_0", 0, 1.5),
        ("4b", "q8_0", 0, 2.0),
        ("4b", "q4_k", 0, 2.0),
        ("4b", "q8_0", 0.6, 2.0),
        ("4b", "q4_k", 0.6, 2.0),
        ("a3b-small", "q4_k", 0, 1.4),
    ],
)
def test_decode_against_llama_server(benchmark, shape, quant, temperature, target):
    work = Work(synthetic(shape, quant), TOKENS[shape], temperature, prompt_tokens=8)
    with work.ours() as ours:
        depth, speed_up = over_the_best_depth(benchmark, work, ours, work.theirs)
    with work.theirs(depth) as peer:
        their_memory = peak_memory_mb(peer.pid)
    extra = benchmark.extra_info["extra MB"] = round(our_peak_memory_mb(work) - their_memory)
    judge(benchmark, extra, at_most=250, part="extra MB")
    judge(benchmark, speed_up, at_least=target)


# Each row is a synthetic model's recipe, and its decode target on AVX2.
AGAINST_IK = {
    "0.8b-q8_0": ("0.8b", "q8_0", {}, 1.45),
    "0.8b-q4_k": ("0.8b", "q4_k", {}, 1.45),
    "4b-q8_0": ("4b", "q8_0", {}, 1.45),
    "4b-q4_k": ("4b", "q4_k", {}, 1.45),
    "4b-q4_k-weak-head": ("4b", "q4_k", {"noise": 1.2}, 1.2),
    "a3b-q4_k": ("a3b-small", "q4_k", AS_GRANITE, 1.25),
    "a3b-iq-experts": ("a3b-small", "q4_k", AS_GRANITE | {"experts": ("iq3_s", "iq4_xs")}, 2.0),
} | {f"0.8b-{q}": ("0.8b", q, {}, 1.25) for q in ("q5_0", "iq4_nl", "q3_k", "iq3_s", "iq3_xxs")}
DENSE_TARGET_ON_AVX512 = 1.7


@pytest.mark.parametrize("row", AGAINST_IK)
def test_decode_and_prefill_against_ik(benchmark, row):
    shape, quant, recipe, target = AGAINST_IK[row]
    if KERNELS.startswith("avx512") and target == 1.45:
        target = DENSE_TARGET_ON_AVX512
    work = Work(synthetic(shape, quant, **recipe), TOKENS[shape], prompt_tokens=8)
    prefill = Work(work.model, 1, prompt_tokens=PREFILL_TOKENS[shape])
    prefill_speeds = {"ours": [], "peer": []}

    @contextmanager
    def start_peer(depth):
        """Prefill is timed while the peer without drafts is loaded. Our head stays on."""
        with work.theirs(depth, binary=ik_server) as peer:
            if depth == OFF:
                engines = {"ours": ours, "peer": peer}
                for repetition in range(REPETITIONS + 1):  # the first only warms both up
                    for name in in_order(engines, repetition):
                        prefill_speeds[name].append(
                            prefill.run(engines[name], repetition).prompt_tps
                        )
            yield peer

    with work.ours() as ours:
        _, speed_up = over_the_best_depth(benchmark, work, ours, start_peer)
        if "noise" in recipe:
            runs = [work.run(ours, repetition + 1, "1") for repetition in range(REPETITIONS)]
            acceptance = sum(run.accepted for run in runs) / sum(run.drafted for run in runs)
            benchmark.extra_info["first drafts accepted"] = f"{acceptance:.0%}"
    our_prefill, their_prefill = prefill_speeds["ours"][1:], prefill_speeds["peer"][1:]
    judge(
        benchmark,
        ratio(benchmark, "prefill", our_prefill, their_prefill),
        at_least=1.1,
        part="prefill",
    )
    judge(benchmark, speed_up, at_least=target)


def test_a_real_model_with_experts_against_ik(benchmark):
    """Granite has no head, so only lookup drafts. 90% of the memory limit would do as well."""
    work = Questions(made(write_granite), 128, 0.7).ask([QUESTIONS[i] for i in (0, 2, 3)])
    with work.ours() as ours:
        _, speed_up = over_the_best_depth(
            benchmark, work, ours, partial(work.theirs, binary=ik_server), [OFF]
        )
    judge(benchmark, speed_up, at_least=1.15)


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
        ours = interleaved(benchmark, 1, **runs)
    assert min(ratio(benchmark, name, ours[name], [max(theirs[name])]) for name in works) >= 2.0
