"""Reading a prompt, and going on after a long one."""

import shutil
import sys
import time
from collections import Counter

import psutil
import pytest

from pyllmtp.bench.engines import OFF
from tests.benchmarks.drafting_bench import timed_request
from tests.benchmarks.harness import THREADS, Work, best_depth, interleaved, ratio
from tests.benchmarks.python_time import TimedCalls
from tests.cache.test_prefix import words
from tests.conftest import user
from tests.makers import synthetic
from tests.server.running import client_for, launched


@pytest.mark.parametrize(
    ("shape", "quant", "length", "repetitions", "target"),
    [("4b", "q8_0", 512, 2, 0.95), ("4b", "q4_k", 512, 2, 0.95), ("0.8b", "q8_0", 8192, 1, 0.97)],
)
def test_prefill(benchmark, shape, quant, length, repetitions, target):
    """Our head is on, and llama-server's is off."""
    work = Work(synthetic(shape, quant), 2, n_ctx=length + 256, prompt_tokens=length)
    with work.theirs(OFF) as peer, work.ours() as ours:
        speeds = interleaved(
            benchmark,
            repetitions,
            ours=lambda repetition: work.run(ours, repetition).prompt_tps,
            peer=lambda repetition: work.run(peer, repetition).prompt_tps,
        )
    assert ratio(benchmark, "over llama-server", speeds["ours"], speeds["peer"]) >= target


class LongWork(Work):
    """One long prompt that grows by a little at each repetition, and is cached."""

    def prompt(self, repetition):
        return super().prompt(0) + [2000 + i // 8 for i in range(8 * repetition)]

    def sampling(self, repetition):
        return super().sampling(repetition) | {"cache_prompt": True}


def test_decode_at_16k(benchmark, tmp_path):
    work = LongWork(synthetic("0.8b"), 96, n_ctx=16_896, cache="q8_0", prompt_tokens=16_384)

    def start(depth):
        return work.theirs(depth, "--slot-save-path", tmp_path)

    def restored_speed(peer, repetition=1):
        """llama-server takes minutes over this prompt, so it reads it once and saves its state."""
        peer.peer.post("/slots/0?action=restore", filename="long")
        return work.run(peer, repetition).decode_tps

    with start("4") as first:
        first.peer.complete(work.prompt(0), 1, cache_prompt=True)
        first.peer.post("/slots/0?action=save", filename="long")
    with start(best_depth(benchmark, start, restored_speed)) as peer, work.ours() as ours:
        speeds = interleaved(
            benchmark,
            2,
            ours=lambda repetition: work.run(ours, repetition).decode_tps,
            peer=lambda repetition: restored_speed(peer, repetition),
        )
    shutil.rmtree(tmp_path)
    assert ratio(benchmark, "over llama-server", speeds["ours"], speeds["peer"]) >= 2.0


def test_a_cached_turns_first_token_at_32k(benchmark):
    """Both over HTTP, as a chat whose template drops the last answer's reasoning."""
    model, repetitions = synthetic("tiny-tags"), 9
    history = [{"role": "system", "content": "alpha beta gamma delta " * 8192}]
    for repetition in range(repetitions + 1):
        history += [
            user(f"Question {repetition}? " + "word " * 30),
            {"role": "assistant", "content": "Yes."},
        ]

    def milliseconds(url):
        def run(repetition):
            body = {"messages": history[: 2 + 2 * repetition], "max_tokens": 1, "temperature": 0}
            started = time.perf_counter()
            reply = client.post(f"{url}/v1/chat/completions", json=body, timeout=3600).json()
            assert reply["timings"]["cache_n"] > 32_000 or not repetition
            return 1000 * (time.perf_counter() - started)

        run(0)
        return run

    with (
        Work(model, 1, n_ctx=34_000).theirs(OFF) as peer,
        launched(model, "-c", 34_000, "-t", THREADS, "--port", 0) as ours,
        client_for("") as client,
    ):
        times = interleaved(
            benchmark, repetitions, ours=milliseconds(ours.url), peer=milliseconds(peer.peer.url)
        )
    assert ratio(benchmark, "of llama-server's time", times["ours"], times["peer"]) <= 1


def function_calls_a_round(engine, request):
    """On the engine thread, to Python and C functions. Unlike a time, this count is exact."""
    events = Counter()
    engine._loop.call_between_requests(lambda: sys.setprofile(lambda _, e, __: events.update([e])))
    rounds = engine.generate(**request).stats.rounds
    engine._loop.call_between_requests(lambda: sys.setprofile(None))
    return (events["call"] + events["c_call"]) / rounds


def test_pythons_time_from_2k_to_128k(benchmark, monkeypatch):
    """Python does the same work at both lengths, but takes longer over it at 128k.

    A pass over a long KV cache evicts the interpreter from the CPU's caches. The control shows
    this: it runs at 2k, and reads as much other memory after each pass.
    """
    model = synthetic()

    def request(length, repetition):
        work = LongWork(model, 96, prompt_tokens=length)
        return timed_request(work, repetition) | {"adaptive": False}

    def timer(ours, length, ballast=b""):
        def run(repetition):
            calls.ballast = ballast
            return calls.microseconds_a_round(ours.engine, **request(length, repetition))

        return run

    with Work(model, 0).ours(n_ctx=4096) as short, Work(model, 0).ours(n_ctx=132_000) as long:
        size = sum(memory.cache for memory in long.engine._loaded.resources.context.memory())
        calls, control = TimedCalls(monkeypatch.setattr), timer(short, 2048, b"x" * size)
        times = interleaved(
            benchmark, 7, short=timer(short, 2048), control=control, long=timer(long, 131_072)
        )
        monkeypatch.undo()
        n_short = function_calls_a_round(short.engine, request(2048, 8))
        n_long = function_calls_a_round(long.engine, request(131_072, 8))
    benchmark.extra_info["calls a round"] = {"2k": round(n_short), "128k": round(n_long)}
    growth = ratio(benchmark, "128k over 2k", times["long"], times["short"])
    over_control = ratio(benchmark, "128k over the control", times["long"], times["control"])
    assert n_long <= 1.15 * n_short
    assert growth <= 2 and over_control <= 1.25


def test_memory_is_flat_over_1000_requests(benchmark):
    """The first 300 fill the prefix cache, which keeps 256 conversations, and do not count."""

    def megabytes(repetition):
        for seed in range(100 * repetition, 100 * repetition + 100):
            ours.engine.chat([user(str(words(seed, 10)))], max_tokens=8)
        return psutil.Process().memory_info().rss / 1e6

    with Work(synthetic(), 0).ours() as ours:
        sizes = interleaved(benchmark, 13, megabytes=megabytes)["megabytes"][2:]
    growth = benchmark.extra_info["MB grown"] = round(sizes[-1] - sizes[0], 1)
    assert growth < 10
