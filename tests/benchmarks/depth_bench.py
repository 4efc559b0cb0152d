"""The depth policy against our own best fixed depth.

The machine drifts by more than 3% within an answer, so the depths alternate every few tokens. Each
has an engine of its own, on the same mapped weights, and so its own measured costs.
"""

import statistics
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import pytest

from pyllmtp import Completion
from pyllmtp.bench.engines import Ours
from pyllmtp.bench.repetitions import in_order
from pyllmtp.decode import engine_loop, scheduler
from pyllmtp.load import assembly, cost_files
from tests.benchmarks.harness import REPETITIONS, Work, ratio
from tests.benchmarks.recorded import judge
from tests.makers import synthetic

DEPTHS = {"adaptive": {}} | {f"depth {n}": {"n_max": n, "adaptive": False} for n in range(5)}
TOKENS_A_TURN = 10


@pytest.fixture(autouse=True)
def one_engine_at_a_time(monkeypatch):
    """An engine otherwise runs far ahead of its reader, while the next one is being timed."""
    lock = threading.Lock()

    def step(self, real=scheduler.Scheduler.step):
        with lock:
            real(self)

    for module in scheduler, engine_loop:  # one pauses at this limit, and the other wakes it
        monkeypatch.setattr(module, "MAX_UNREAD_CHUNKS", 1)
    monkeypatch.setattr(scheduler.Scheduler, "step", step)


def speeds_of_one_answer(work, engines, repetition):
    request = work.sampling(repetition) | {"max_tokens": work.tokens}
    streams = {
        name: ours.engine.stream(work.prompt(repetition), **request | DEPTHS[name])
        for name, ours in engines.items()
    }
    chunks = {name: [] for name in DEPTHS}
    for turn, goal in enumerate(range(TOKENS_A_TURN, work.tokens + 1, TOKENS_A_TURN)):
        for name in in_order(DEPTHS, turn):
            while sum(len(chunk.token_ids) for chunk in chunks[name]) < goal:
                chunks[name].append(next(streams[name]))
    answers = {name: Completion.of(chunks[name]) for name in DEPTHS}
    assert len({tuple(answer.token_ids) for answer in answers.values()}) == 1
    return {name: answer.stats.decode_tps for name, answer in answers.items()}


def over_the_best_fixed_depth(benchmark, run, repetitions=REPETITIONS):
    runs = []
    benchmark.pedantic(lambda: runs.append(run(len(runs))), rounds=repetitions)
    speeds = {name: [speeds[name] for speeds in runs] for name in DEPTHS}
    means = {name: round(statistics.mean(figures), 2) for name, figures in speeds.items()}
    benchmark.extra_info["means"] = means
    best = max(means.keys() - {"adaptive"}, key=means.get)
    ratio(benchmark, "over plain", speeds["adaptive"], speeds["depth 0"])
    return ratio(benchmark, f"over {best}", speeds["adaptive"], speeds[best])


@pytest.mark.parametrize(
    ("shape", "quant", "temperature", "tokens"),
    [
        ("0.8b", "q8_0", 0, 80),
        ("4b", "q8_0", 0, 50),
        ("4b", "q4_k", 0, 50),
        ("4b", "q4_k", 0.6, 50),
        ("a3b", "q4_k", 0, 200),
    ],
)
def test_adaptive_against_fixed_depths(benchmark, shape, quant, temperature, tokens):
    work = Work(synthetic(shape, quant), tokens, temperature, 256, prompt_tokens=8)
    with ExitStack() as stack:
        engines = {name: stack.enter_context(work.ours()) for name in DEPTHS}
        run = partial(speeds_of_one_answer, work, engines)
        judge(benchmark, over_the_best_fixed_depth(benchmark, run), at_least=0.98, tolerance=1.05)


@pytest.mark.parametrize(("shape", "quant"), [("0.8b", "q8_0"), ("4b", "q4_k")])
def test_the_first_answer_of_a_later_run(benchmark, monkeypatch, tmp_path, shape, quant):
    """Each answer is the first of new engines, after one earlier run that wrote 200 tokens."""
    work = Work(synthetic(shape, quant), 50, n_ctx=256, prompt_tokens=8)
    monkeypatch.setattr(cost_files, "costs_folder", lambda: tmp_path)
    with closing(Ours(work.model, work.options())) as earlier:
        replace(work, tokens=200).answer(earlier, 1000)
    monkeypatch.setattr(assembly, "save_learnt", lambda *_: None)

    def run(repetition):
        with ExitStack() as stack:
            new = (closing(Ours(work.model, work.options())) for _ in DEPTHS)
            engines = dict(zip(DEPTHS, map(stack.enter_context, new), strict=True))
            return speeds_of_one_answer(work, engines, repetition)

    assert over_the_best_fixed_depth(benchmark, run, 2 * REPETITIONS) >= 0.98
