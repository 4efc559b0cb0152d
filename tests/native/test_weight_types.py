"""Whole models in the types of published files, with the output matrix in that type too."""

import logging

import pytest

from pyllmtp.cli.flags import as_flags
from pyllmtp.plan.machine import Speeds
from tests.conftest import PROMPT, load, needs_our_kernels
from tests.load.test_plan import plan_for
from tests.makers import synthetic

pytestmark = needs_our_kernels


@pytest.mark.parametrize("quant", ["iq4_nl", "q5_0", "q3_k", "iq3_xxs"])
def test_a_trimmed_head_drafts_the_same_text(quant, caplog):
    """Left to itself, ggml would repack IQ4_NL, and a repacked matrix cannot be trimmed."""
    caplog.set_level(logging.INFO, "pyllmtp")
    request = {"max_tokens": 40, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    with load(synthetic("tiny-moe", quant, embeddings=quant), adaptive=False) as engine:
        plain, drafted = (engine.generate(PROMPT, n_max=n, **request) for n in (0, 3))
    assert "scores every token" not in caplog.text
    assert drafted.logprobs == plain.logprobs
    assert drafted.stats.acceptance_length > 1.5


def test_repacked_experts_give_the_same_bits_and_are_in_the_plan(monkeypatch, caplog):
    model, answers = synthetic("tiny-many-experts", "q4_k", experts=("iq3_s", "iq2_s")), []
    caplog.set_level(logging.INFO, "pyllmtp")
    for gain in 1, 2:
        monkeypatch.setattr(
            "pyllmtp.load.plan.expert_speeds", lambda *_, g=gain: Speeds(1e9, g * 1e9)
        )
        with load(model) as engine:
            answers.append(engine.generate(PROMPT * 4, max_tokens=16, seed=1, logprobs=2).logprobs)
        assert ("repacked" in caplog.text) == (gain == 2)
    assert answers[0] == answers[1]
    plain, repacked = (plan_for(model, n_ctx=512, repack=on).memory["CPU"] for on in (False, True))
    assert repacked.total() - plain.total() == 5 * 128 * 256 * (2 * 138 + 106)
    assert as_flags({"repack": True, "fit": False}) == ["--repack", "--fit", "off"]
