"""A device path that fails at warm-up is given up with a warning, and the text stays right."""

import pytest

from pyllmtp import DecodeError, PlacementWarning
from pyllmtp.llama import device_checks
from pyllmtp.llama.context import Context
from pyllmtp.llama.lm_head import LMHead, Scoring
from tests.conftest import PROMPT, load
from tests.devices.workers import only

REQUEST = {"max_tokens": 24, "temperature": 0, "adaptive": False, "n_max": 6}


def wrong_best_logits(patch):
    def verify(context, spans, real=Context.verify):
        rows, hidden = real(context, spans)
        if context.logits_stay_on_device:
            rows.tokens[0] += 1
        return rows, hidden

    patch(Context, "verify", verify)


def wrong_step(scoring_that_fails):
    def draft(lm_head, *arguments, real=LMHead.draft):
        drafts = real(lm_head, *arguments)
        drafts[0][0][0] += arguments[-1].scoring is scoring_that_fails
        return drafts

    return lambda patch: patch(LMHead, "draft", draft)


def missing_operation(patch):
    def draft(lm_head, *arguments, real=LMHead.draft):
        if arguments[-1].are_queued:
            raise DecodeError("The device lacks the operation CUMSUM.")
        return real(lm_head, *arguments)

    patch(LMHead, "draft", draft)


def lost_state(patch):
    def save(context, slot, real=Context.save_for_undo):
        return (lambda: None) if context.undo_states_stay_on_device else real(context, slot)

    patch(Context, "save_for_undo", save)


def full_device(patch):
    patch(device_checks, "_SPARE_BYTES", 2**50)


@pytest.fixture(scope="module")
def expected(workers):
    with load(**only(workers[0])) as engine:
        return engine.generate(PROMPT, **REQUEST)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (wrong_best_logits, "the model's best logits.*differs from the host's"),
        (wrong_step(Scoring.ALL), "the head's best logits"),
        (wrong_step(Scoring.TRIMMED), "cannot trim"),
        (missing_operation, "cannot queue.*CUMSUM"),
        (lost_state, "cannot copy the recurrent state"),
        (full_device, "no room for a copy"),
    ],
    ids=["best logits", "head's top k", "trimming", "queueing", "state", "no room"],
)
def test_a_faulty_path_gives_way(workers, expected, monkeypatch, fault, warning):
    fault(monkeypatch.setattr)
    with pytest.warns(PlacementWarning, match=warning) as caught:
        engine = load(**only(workers[0]))
    with engine:
        answer = engine.generate(PROMPT, **REQUEST)
    assert len(caught) == 1
    assert answer.token_ids == expected.token_ids
    assert answer.stats.accepted >= expected.stats.accepted > 8


def test_steps_that_fail_after_the_warm_up_cost_one_draft(workers, expected, monkeypatch, caplog):
    with load(**only(workers[0])) as engine:
        missing_operation(monkeypatch.setattr)
        answer = engine.generate(PROMPT, **REQUEST)
    assert answer.token_ids == expected.token_ids and answer.stats.accepted > 8
    assert caplog.text.count("waits for each step") == 1
