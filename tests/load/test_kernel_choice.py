"""The choice among a GPU's kernels, and the process that tries them, with no GPU."""

import logging
from math import inf
from types import SimpleNamespace

import pytest

from pyllmtp.bench.kernel_table import kernel_rows
from pyllmtp.llama.devices import cpu
from pyllmtp.llama.graphs import Backend
from pyllmtp.llama.trial import OK, WRONG, Result, Trial, _Workload
from pyllmtp.llama.trial_operations import operation_of
from pyllmtp.load import cost_files, kernel_trials
from pyllmtp.load.kernel_choice import KernelChoice, best_variants
from pyllmtp.load.kernel_trials import CRASHED, OUT_OF_MEMORY, OUT_OF_TIME, trial_results

MATMUL, OTHER = "matmul q4_K 512 512", "matmul q8_0 512 512"
EXPERTS, ATTENTION = "experts iq3_s 256 256 16 2 1", "attention q8_0 q8_0 128 4 2 0 0 0 0"


def took(*seconds, has_same_bits=False, drift=1.0):
    """One timed size. ggml's choice takes 1 second at every width."""
    return Result(OK, has_same_bits, [[drift * s for s in seconds]], [[drift] * len(seconds)])


STOCK = took(*[1] * 8)


def test_each_width_gets_its_fastest_variant_that_was_right():
    results = {
        "stock": STOCK,
        "MMVQ": took(0.99, 0.8, 0.8, 0.9, inf, inf, inf, inf),
        "MMQ": took(2, 2, 1, 0.7, 0.7, 0.7, 0.7, 1.1, drift=3),
        "few-row MMQ": Result(WRONG),
    }
    chosen = best_variants({MATMUL: results}, {MATMUL: 1, OTHER: 1})
    assert chosen[MATMUL] == ["stock", "MMVQ", "MMVQ", *["MMQ"] * 4, "stock"]
    assert chosen[OTHER] == ["stock"] * 8

    rows = list(kernel_rows([KernelChoice(cpu(), MATMUL, results, chosen[MATMUL])]))
    assert rows[1][1:] == ("MMVQ", "ok", "no", "0.99, 0.90, -", "2 to 3")
    assert (rows[0][-1], rows[3][2]) == ("1, 8", "wrong result")


@pytest.mark.parametrize(
    ("seconds", "others_are_steady", "variant"),
    [(1.05, True, "MMQ"), (1.07, True, "stock"), (1.01, False, "stock")],
)
def test_the_same_bits_are_worth_three_percent_of_the_whole(seconds, others_are_steady, variant):
    results = {
        MATMUL: {"stock": STOCK, "MMQ": took(*[seconds] * 8, has_same_bits=True)},
        OTHER: {"stock": STOCK._replace(has_same_bits=others_are_steady)},
    }
    assert best_variants(results, {MATMUL: 10, OTHER: 10})[MATMUL] == [variant] * 8


def test_attention_is_judged_by_a_short_and_a_long_context_together():
    stock = [[1] * 9, [20] * 9]
    ours = Result(OK, True, [[2] * 9, [21, *[10] * 8]], stock)
    results = {ATTENTION: {"stock": Result(OK, False, stock, stock), "one read": ours}}
    assert best_variants(results, {ATTENTION: 1, OTHER: 1})[ATTENTION] == [
        "stock",
        *["one read"] * 15,
    ]
    assert best_variants(results, {ATTENTION: 1})[ATTENTION] == ["one read"] * 16


@pytest.mark.parametrize("signature", [MATMUL, EXPERTS, "attention f16 f16 256 4 1 1 1 1 64"])
def test_a_trial_tells_a_right_result_from_a_wrong_one(monkeypatch, signature):
    trial = Trial(Backend(cpu()), operation := operation_of(signature))
    result = trial.run("stock")
    assert trial.variants() == ["stock"] and result.verdict == OK
    assert [len(each) for each in result.seconds] == [len(operation.widths)] * len(
        operation.timed()
    )

    def one_wrong_token(workload, variant, width, real=_Workload.result):
        rows = real(workload, variant, width)
        rows[4:5] *= 1.1
        return rows

    monkeypatch.setattr(_Workload, "result", one_wrong_token)
    assert trial.run("stock") == Result(WRONG)


CHILD = """
import os, sys, time
from pyllmtp.llama.trial import Result
from pyllmtp.load import kernel_trials

class Trial:
    def __init__(self, backend, operation): pass
    def variants(self): return ["stock", "MMVQ", "MMQ"]
    def run(self, variant):
        with open({log!r}, "a") as log: print(variant, file=log)
        if variant == "MMVQ": {fault}
        return Result("ok")

kernel_trials.Trial = Trial
kernel_trials.main()
"""


@pytest.fixture
def child(monkeypatch, tmp_path):
    """A real child process on the CPU, whose second variant runs a given statement."""
    monkeypatch.setattr(cost_files, "costs_folder", lambda: tmp_path / "costs")
    (log := tmp_path / "log").touch()

    def verdicts(fault, signatures=(MATMUL,), seconds=60, afresh=False):
        code = CHILD.format(log=str(log), fault=fault)
        monkeypatch.setattr(kernel_trials, "_CHILD", ["-c", code])
        results = trial_results(cpu(), signatures, seconds, afresh)
        return [[result.verdict for result in results.get(s, {}).values()] for s in signatures]

    return SimpleNamespace(verdicts=verdicts, tried=lambda: log.read_text().split())


@pytest.mark.parametrize("fault", ["os.abort()", "raise RuntimeError('device lost')"])
def test_a_crash_costs_only_its_variant_and_is_never_repeated(child, caplog, fault):
    for _ in range(2):
        assert child.verdicts(fault) == [[OK, CRASHED, OK]]
    assert child.tried() == ["stock", "MMVQ", "MMQ"]
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1
    assert sorted(*child.verdicts("pass", afresh=True)) == [CRASHED, OK, OK]
    assert child.tried().count("MMVQ") == 1


def test_a_variant_that_took_down_the_machine_is_not_tried_again(child, monkeypatch):
    def run_and_die(*arguments, real=kernel_trials.subprocess.run, **keywords):
        real(*arguments, **keywords)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(kernel_trials.subprocess, "run", run_and_die)
        child.verdicts("os.abort()")
    assert child.verdicts("pass") == [[OK, CRASHED, OK]]


def test_what_misses_the_deadline_is_left_to_tune(child):
    late = [[OK, OUT_OF_TIME, OUT_OF_TIME], [OUT_OF_TIME]]
    assert child.verdicts("time.sleep(600)", [MATMUL, OTHER], seconds=5) == late
    assert child.verdicts("pass", [MATMUL, OTHER]) == late
    assert child.verdicts("pass", [MATMUL, OTHER], afresh=True) == [[OK] * 3] * 2


def test_a_full_card_is_no_crash(child):
    assert child.verdicts("raise MemoryError") == [[OK, OUT_OF_MEMORY, OUT_OF_MEMORY]]


def test_nothing_is_tried_where_no_result_can_be_stored(child, tmp_path, caplog):
    (tmp_path / "costs").write_text("a file in the folder's place")
    assert child.verdicts("pass") == [[]] and not child.tried()
    assert "XDG_CACHE_HOME" in caplog.text


def test_a_damaged_file_is_replaced(child):
    child.verdicts("pass")
    kernel_trials.results_file(cpu()).write_text("{")
    assert child.verdicts("pass") == [[OK] * 3] and len(child.tried()) == 6
