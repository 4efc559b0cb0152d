"""Decode on this machine's GPUs, against llama-server's best. With no GPU it runs on the CPU.

BENCH_SMALL=1 takes tiny models, which shows that it works and measures nothing of use.
"""

import os

import pytest

from pyllmtp.bench.engines import OFF
from pyllmtp.bench.repetitions import Spread, in_order
from pyllmtp.llama.devices import choose_devices, cpu
from tests.benchmarks.file_edit import WITH_NGRAM_MOD, file_edit
from tests.benchmarks.harness import REPETITIONS, Work
from tests.makers import synthetic

DENSE, EXPERTS = ("tiny", "tiny-moe") if os.environ.get("BENCH_SMALL") else ("27b", "a3b")
SHORT_TARGET, LONG_TARGET, EDIT_TARGET = 1.15, 1.5, 1.3
LONG_CONTEXT = 3000 if os.environ.get("BENCH_SMALL") else 76_000
ALL_CORES = {"n_threads": None}


def over_llama_server(benchmark, work, depths, *peer_flags):
    """Our lowest median ratio over the peer's depths.

    If two copies of the model fit, the engines alternate in each repetition. Otherwise one runs all
    its repetitions and is closed before the other loads.
    """
    free = sum(device.memory()[0] for device in choose_devices(None, None) or [cpu()])
    both_fit = free > 2 * (work.model.stat().st_size + 2**31)
    repetitions, spreads = range(1, REPETITIONS + 1), {}

    def speeds(engines):
        figures = {name: [] for name in engines}
        for engine in engines.values():
            work.run(engine, 0)  # untimed
        for repetition in repetitions:
            for name in in_order(engines, repetition):
                figures[name].append(work.run(engines[name], repetition).decode_tps)
        return figures

    def run_depth(depth):
        with work.ours() as ours:
            if both_fit:
                with work.theirs(depth, *peer_flags) as peer:
                    return speeds({"ours": ours, "peer": peer})
            figures = speeds({"ours": ours})
        with work.theirs(depth, *peer_flags) as peer:
            return figures | speeds({"peer": peer})

    def run_all():
        for depth in depths:
            figures = run_depth(depth)
            spreads[depth] = Spread.of_ratios(figures["ours"], figures["peer"])
            speed = Spread.of(figures["ours"])
            benchmark.extra_info[f"over depth {depth}"] = (
                f"{spreads[depth]}, at {speed:.1f} tokens/s"
            )

    benchmark.extra_info["the engines alternated"] = both_fit
    benchmark.pedantic(run_all, rounds=1)
    return min(spread.median for spread in spreads.values())


@pytest.mark.parametrize(
    ("shape", "options"),
    [(DENSE, {}), (EXPERTS, {}), (EXPERTS, {"cpu_moe": True})],
    ids=["dense", "experts", "cpu_moe"],
)
def test_decode(benchmark, shape, options):
    work = Work(synthetic(shape, "q4_k"), 128, more_options=ALL_CORES | options)
    assert over_llama_server(benchmark, work, (OFF, "2", "3", "4")) >= SHORT_TARGET


class LongContext(Work):
    """The prompts differ only at their ends, so that each engine prefills the rest once."""

    def prompt(self, repetition):
        return super().prompt(0) + [1000 + repetition] * 8


@pytest.mark.parametrize("shape", [DENSE, EXPERTS], ids=["27b", "a3b"])
def test_long_context(benchmark, shape):
    sizes = {"n_ctx": LONG_CONTEXT + 1024, "prompt_tokens": LONG_CONTEXT}
    request = {"ignore_eos": True, "cache_prompt": True}
    model = synthetic(shape, "q4_k")
    work = LongContext(model, 128, cache="q8_0", request=request, more_options=ALL_CORES, **sizes)
    assert over_llama_server(benchmark, work, (OFF, "2", "3", "4")) >= LONG_TARGET


def test_a_file_edit(benchmark):
    work = file_edit(DENSE, "q4_k", 400, **ALL_CORES)
    assert over_llama_server(benchmark, work, ("3",), *WITH_NGRAM_MOD) >= EDIT_TARGET
