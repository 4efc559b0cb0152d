"""Our own regression gate, and proof that it can fail."""

import os

import numpy as np
import pytest

from pyllmtp.bench import gate
from pyllmtp.bench.gate import RATIO_SLACK
from pyllmtp.draft.head import Head
from pyllmtp.llama import model as llama_model
from tests.benchmarks.harness import THREADS

OPTIONS = {"n_threads": THREADS}


def test_against_the_baseline(pyllmtp_benchmark, benchmark):
    pyllmtp_benchmark(os.environ.get("GATE_MODEL") or "demo", **OPTIONS)
    assert benchmark.extra_info["gate"]["ratios"]["drafting"] >= 1 - RATIO_SLACK


def measure(timer):
    return gate.measure("demo", OPTIONS, (), 64, timer)


@pytest.fixture(scope="module")
def healthy():
    """pytest-benchmark's fixture serves once in a test, so this is not timed by it."""
    return measure(lambda target, setup, rounds: [(setup(), target()) for _ in range(rounds)])


def test_the_gate_passes_the_same_code(benchmark, healthy):
    assert not gate.regressions(measure(benchmark.pedantic), healthy)


def test_the_gate_catches_the_wrong_hidden_row(benchmark, healthy, monkeypatch):
    push = Head.push_hidden_states

    def push_shifted(head, sequence, rows):
        push(head, sequence, rows.select(np.roll(range(len(rows)), 1)))

    monkeypatch.setattr(Head, "push_hidden_states", push_shifted)
    assert {"accepted", "rounds"} <= gate.regressions(measure(benchmark.pedantic), healthy).keys()


def test_the_gate_catches_our_kernels_being_off(benchmark, healthy, monkeypatch):
    monkeypatch.setattr(llama_model, "kernel_sets", list)
    assert "kernels" in gate.regressions(measure(benchmark.pedantic), healthy)
