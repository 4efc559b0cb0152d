"""The loop against a scripted model, with every event at every offset of a draft."""

import pytest

from pyllmtp.decode.output import Status
from pyllmtp.errors import DecodeError
from tests.decode.fakes import ANSWER, DEPTH, END, PROMPT, QueuedSource, Rig

OFFSETS = range(2 * (DEPTH + 1))


def run(answer=ANSWER, wrong_at=None, **request):
    rig = Rig(answer, wrong_at=wrong_at)
    out = rig.finish(rig.submit(**request))
    tokens = [*PROMPT, *out.token_ids]
    assert rig.model.caches[0] == tokens[:-1]
    assert rig.source.observed_positions == list(range(len(PROMPT) - 1, len(tokens) - 1))
    assert out.stats.rounds + out.stats.accepted == out.stats.completion_tokens
    return out


@pytest.mark.parametrize("offset", OFFSETS)
def test_rejection(offset):
    out = run(wrong_at=offset)
    assert out.text == ANSWER.decode()
    assert out.stats.accepted_per_position[0] >= 2


@pytest.mark.parametrize("offset", OFFSETS)
def test_end_of_turn(offset):
    out = run(ANSWER[:offset] + b"\0zz")
    assert (out.text, out.finish_reason) == (ANSWER[:offset].decode(), "stop")
    assert out.token_ids == [*ANSWER[:offset], END]


@pytest.mark.parametrize("offset", OFFSETS)
def test_stop_string(offset):
    out = run(stop=ANSWER[offset : offset + 3].decode())
    assert (out.text, out.finish_reason) == (ANSWER[:offset].decode(), "stop")
    assert out.token_ids == [*ANSWER[: offset + 3]]


@pytest.mark.parametrize("offset", OFFSETS)
def test_max_tokens(offset):
    out = run(max_tokens=offset + 1)
    assert (out.text, out.finish_reason) == (ANSWER[: offset + 1].decode(), "length")


@pytest.mark.parametrize(("p_min", "n_drafted"), [(0, 3), (0.5, 2)])
def test_queued_steps_are_asked_for_by_their_number(p_min, n_drafted):
    rig = Rig(source=QueuedSource, p_min=p_min)
    out = rig.finish(rig.submit(n_max=3))
    assert out.text == ANSWER.decode()
    assert rig.source.limits == [3] * out.stats.rounds
    assert out.stats.drafted == n_drafted * out.stats.rounds


def test_the_policy_drafts_with_queued_steps():
    rig = Rig(ANSWER * 5, source=QueuedSource)
    out = rig.finish(rig.submit(adaptive=True))
    assert out.text == (ANSWER * 5).decode()
    assert 0 < out.stats.accepted <= sum(rig.source.limits)


def test_a_refused_rollback_ends_only_its_request():
    def refuse(_):
        del rig.model.roll_back
        raise DecodeError("refused")

    rig = Rig()
    rig.model.roll_back = refuse
    first, second = rig.submit(), rig.submit()
    assert rig.finish(second).text == ANSWER.decode()
    with pytest.raises(DecodeError, match="refused"):
        first.take(0)  # the error comes first, with no chunk before it


def test_a_reader_that_falls_behind_holds_up_nobody():
    rig = Rig(ANSWER * 50)
    slow, quick = rig.submit(max_tokens=9999), rig.submit(max_tokens=3)
    assert rig.finish(quick).text == "abc"
    assert slow.progress.status is Status.WAITING
    assert rig.finish(slow).text == (ANSWER * 50).decode()
