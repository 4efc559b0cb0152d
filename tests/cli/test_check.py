import getpass
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pyllmtp import Engine
from pyllmtp.cli import check, main
from pyllmtp.decode.target import ModelTarget
from pyllmtp.llama.context import Context
from tests.conftest import needs_our_kernels
from tests.devices.workers import Worker
from tests.makers import synthetic


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(check, "_SECONDS", 1)


def rows(report):
    cells = (line.strip("| ").split(" | ") for line in report.splitlines() if line[:2] == "| ")
    return {name: verdict.strip() for name, verdict, _ in cells if name != "Check"}


def test_a_device_that_works(capsys):
    worker = Worker()
    try:
        status = main(["check", str(synthetic("tiny-moe")), "--rpc", worker.endpoint, "--cpu-moe"])
    finally:
        worker.close()
    report = capsys.readouterr().out
    assert status == 0 and report.startswith("### pyllmtp check")
    assert list(rows(report).values()) == ["ok"] * 7 + [""] * 3 + ["ok"]
    assert "an RPC worker" in report and "the experts on the CPU run on" in report
    assert "verify" in report and "tokens/s" in report
    assert worker.endpoint not in report and str(Path.home()) not in report


@needs_our_kernels  # with ggml's, rounding alone would hide so small a fault
@pytest.mark.parametrize(
    ("broken", "failing"), [("save_for_undo", "Rollback at depth 15"), ("restore", "Cache restore")]
)
def test_a_wrong_result_fails(capsys, monkeypatch, broken, failing):
    real = getattr(Context, broken)

    def wrong_state(context, slot):
        """Keep the positions, and zero a quarter of the values."""
        state = context.save(slot, whole=False)
        state[-50_000:] = 0
        return state

    def save_for_undo(context, slot):
        state = wrong_state(context, slot)
        return lambda: context.restore(slot, state, whole=False)

    def restore(context, slot, state, whole):
        real(context, slot, state, whole)
        real(context, slot, wrong_state(context, slot), False)

    monkeypatch.setattr(Context, broken, locals()[broken])
    assert main(["check", str(synthetic()), "-dev", "none"]) == 1
    out, error = capsys.readouterr()
    assert failing in error
    assert rows(out)["Rollback at depth 3"] == "ok" and "FAILED" in rows(out).values()


def add_noise(monkeypatch, size, is_affected):
    """To the logits of a verify, at the positions for which `is_affected` is true."""

    def verify(target, sequences, drafts, real=ModelTarget.verify):
        outputs, sequence = real(target, sequences, drafts), sequences[0]
        n_written, rows = len(sequence.tokens) - len(sequence.request.prompt), outputs[0].logits
        for place, row in enumerate(rows, n_written):
            if is_affected(place, len(rows)):
                row += np.random.default_rng(place).normal(0, size, len(row))
        return outputs

    monkeypatch.setattr(ModelTarget, "verify", verify)


@pytest.mark.parametrize(
    ("size", "is_affected", "failing"),
    [
        (5, lambda place, width: place > 0 and width > 1, "Batches against single tokens"),
        (5, lambda place, width: place == 11 and width > 1, "Batches against single tokens"),
        pytest.param(
            0.01, lambda _, width: width > 8, "Rollback at depth 15", marks=needs_our_kernels
        ),
    ],
    ids=["noise after the first token", "one wrong row", "slightly wrong in wide batches"],
)
def test_wrong_logits_fail(capsys, monkeypatch, size, is_affected, failing):
    add_noise(monkeypatch, size, is_affected)
    assert main(["check", str(synthetic()), "-dev", "none"]) == 1
    assert rows(capsys.readouterr().out)[failing] == "FAILED"


def test_a_device_that_always_gives_the_same_wrong_result_fails(capsys, monkeypatch):
    def with_wrong_positions(model, **options):
        on_cpu = options["devices"] == "none"
        return Engine(model, **options | ({} if on_cpu else {"rope_freq_base": 100.0}))

    monkeypatch.setattr("pyllmtp.bench.check.Engine", with_wrong_positions)
    with closing(Worker()) as worker:
        assert main(["check", str(synthetic()), "--rpc", worker.endpoint]) == 1
    verdicts = rows(capsys.readouterr().out)
    assert [name for name in verdicts if verdicts[name] == "FAILED"] == ["Against the CPU"]


def test_a_check_with_no_evidence_does_not_pass(capsys):
    assert main(["check", str(synthetic()), "-dev", "none", "--cache-ram", "0"]) == 0
    assert rows(capsys.readouterr().out)["Cache restore, same prompt"] == "warning"


def test_no_folder_is_shown():
    model = Path("/mnt/Ann Lee/models/a.gguf")
    text = (
        f"Could not load {model}: see {Path.home()}/log.txt, /opt/{getpass.getuser()}/b.gguf "
        r"and C:\Users\ann\c.gguf. f16/f16 at 9 tokens/s"
    )
    assert check.without_folders(text, [model]) == (
        "Could not load a.gguf: see log.txt, b.gguf and c.gguf. f16/f16 at 9 tokens/s"
    )
