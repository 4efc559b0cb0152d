"""What drafting costs and gains against our own plain decoding."""

import json
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from subprocess import PIPE, Popen
from time import perf_counter

import pytest

from pyllmtp.llama import context
from pyllmtp.models.demo import demo_model
from tests.benchmarks import python_time
from tests.benchmarks.harness import (
    KERNELS,
    Questions,
    Work,
    against_plain,
    interleaved,
    other_python,
    ratio,
)
from tests.benchmarks.python_time import TimedCalls
from tests.benchmarks.recorded import judge
from tests.makers import synthetic
from tests.models.test_demo import QUESTIONS


def test_a_poor_head(benchmark):
    assert against_plain(benchmark, Work(synthetic("0.8b", noise=5), 128), 7) >= 0.97


def test_the_demo_model_on_prose(benchmark):
    prose = [
        question for question in QUESTIONS if "Python" not in question and "bash" not in question
    ]
    assert against_plain(benchmark, Questions(demo_model(), 128, 0.6).ask(prose), 8) >= 0.97


def timed_request(work, repetition):
    return work.sampling(repetition) | {
        "prompt": work.prompt(repetition),
        "max_tokens": work.tokens,
    }


@pytest.mark.parametrize(("shape", "target"), [("tiny", 250), ("0.8b", 400)])
def test_pythons_own_time(benchmark, monkeypatch, shape, target):
    """A large model evicts the interpreter from the CPU's caches at every pass."""
    work = Work(synthetic(shape), 128)
    with work.ours() as ours:
        timer = partial(TimedCalls(monkeypatch.setattr).microseconds_a_round, ours.engine)
        times = interleaved(
            benchmark, microseconds=lambda repetition: timer(**timed_request(work, repetition))
        )
    judge(benchmark, statistics.median(times["microseconds"]), at_most=target)


@pytest.mark.parametrize("streamed", [True, False], ids=["stream", "generate"])
@pytest.mark.parametrize("shape", ["tiny", "0.8b"])
def test_pythons_time_against_another_version(benchmark, shape, streamed):
    other = other_python()
    work = Work(synthetic(shape), 128)

    def timer(python):
        command = [python, python_time.__file__, work.model]
        process = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True))

        def run(repetition):
            request = timed_request(work, repetition) | {"streamed": streamed}
            print(json.dumps(request), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        run(0)
        return run

    with ExitStack() as stack:
        repetitions = 15 if shape == "tiny" else 9
        times = interleaved(benchmark, repetitions, ours=timer(sys.executable), other=timer(other))
    assert ratio(benchmark, "of the other version's time", times["ours"], times["other"]) <= 1


@pytest.mark.parametrize("quant", ["q8_0", "q4_k"])
def test_verifying_four_tokens(benchmark, quant):
    with Work(synthetic("4b", quant), 0).ours() as ours:
        engine = ours.engine
        target = engine._loaded.resources.context
        target.remove(0, 0)
        position = 0

        def milliseconds(count):
            nonlocal position
            times = []
            for _ in range(5):
                started = perf_counter()
                target.decode([context.Span(0, position, range(900, 900 + count), count)])
                target.wait()
                times.append(1000 * (perf_counter() - started))
                position += count
            return statistics.median(times)

        times = interleaved(
            benchmark, one=lambda _: milliseconds(1), four=lambda _: milliseconds(4)
        )
        read = sum(engine._file.tensor_bytes.values())
        unread = (
            size
            for name, size in engine._file.tensor_bytes.items()
            if name.startswith(("token_embd", "blk.32."))
        )
    benchmark.extra_info["GB/s"] = round(
        (read - sum(unread)) / statistics.median(times["one"]) / 1e6, 1
    )
    over_one = ratio(benchmark, "in single steps", times["four"], times["one"])
    judge(benchmark, over_one, at_most=1.2 if KERNELS.startswith("avx512") else 1.7)
