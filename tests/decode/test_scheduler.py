"""The scheduler with a scripted model, stepped by hand."""

import pytest

from pyllmtp import DecodeError
from pyllmtp.decode import scheduler
from pyllmtp.decode.output import OutputQueue, Status
from tests.decode.fakes import ANSWER, BATCH, Rig, make_request

pytestmark = pytest.mark.usefixtures("cheap_checkpoints")

TEXT = ANSWER.decode()
LONG_PROMPT = [65] * (10 * BATCH)


def statuses(*outputs):
    return [output.progress.status for output in outputs]


def script_the_clock(monkeypatch, model, seconds_per_token):
    """Only prefill takes time. With a real clock, a busy machine would reorder the prompts."""

    def now():
        return seconds_per_token * sum(p[2] for p in model.passes if p[0] == "prefill")

    monkeypatch.setattr(scheduler, "perf_counter", now)


def test_requests_get_the_slot_in_order_of_arrival():
    rig = Rig()
    outputs = [rig.submit([first, 58]) for first in (1, 2, 3)]
    rig.scheduler.step()
    assert statuses(*outputs) == [Status.RUNNING, Status.WAITING, Status.WAITING]
    rig.finish(outputs[0])
    outputs.append(rig.submit([4, 58]))
    rig.finish(outputs[1])
    rig.scheduler.step()
    assert statuses(*outputs) == [Status.FINISHED] * 2 + [Status.RUNNING, Status.WAITING]


def test_only_adjacent_slots_with_the_same_settings_share_a_pass():
    rig = Rig(ANSWER * 9, n_slots=5)
    outputs = [rig.submit([i + 1, 58], n_max=4 if i < 4 else 2) for i in range(5)]
    for _ in range(5):
        rig.scheduler.step()
    assert rig.model.passes[-2:] == [("verify", [0, 1, 2, 3]), ("verify", [4])]
    rig.scheduler.cancel(outputs[1])
    rig.scheduler.step()
    assert rig.model.passes[-3:] == [("verify", [0]), ("verify", [2, 3]), ("verify", [4])]


@pytest.mark.parametrize(("per_token", "interleaved"), [(0.1, True), (1e-4, False)])
def test_a_prompt_delays_other_requests_for_a_bounded_time(monkeypatch, per_token, interleaved):
    rig = Rig(n_slots=2)
    script_the_clock(monkeypatch, rig.model, seconds_per_token=per_token)
    short, long = rig.submit(), rig.submit(LONG_PROMPT)
    assert rig.finish(short).text == TEXT
    assert (long.progress.n_prefilled < len(LONG_PROMPT) - 1) == interleaved
    assert rig.finish(long).text == TEXT


@pytest.mark.parametrize("least", [32, 48])
def test_batches_shrink_for_other_requests_only_as_far_as_the_model_allows(monkeypatch, least):
    rig = Rig(ANSWER * 9, n_slots=2)
    script_the_clock(monkeypatch, rig.model, seconds_per_token=0.1)
    rig.model.min_prefill_batch = least
    rig.submit(), rig.submit(LONG_PROMPT)
    for _ in range(5):
        rig.scheduler.step()
    assert rig.model.passes[-4:] == [("prefill", 1, least), ("verify", [0])] * 2


def test_a_cancelled_prefill_stops_at_once_and_stays_cached():
    rig = Rig()
    running, waiting = rig.submit(LONG_PROMPT), rig.submit()
    for _ in range(3):
        rig.scheduler.step()
    rig.scheduler.cancel(waiting)
    rig.scheduler.cancel(running)
    assert statuses(running, waiting) == [Status.CANCELLED] * 2 and not rig.scheduler.has_work()
    assert rig.finish(rig.submit(LONG_PROMPT)).stats.cached_tokens == 3 * BATCH


def test_an_unread_stream_pauses_the_engine_until_its_reader_returns():
    rig = Rig(ANSWER * 50)
    output = rig.submit(max_tokens=9999)
    while rig.scheduler.has_work():
        rig.scheduler.step()
    assert output.n_unread == scheduler.MAX_UNREAD_CHUNKS
    output.take(0)
    assert rig.scheduler.has_work()


def test_an_answer_that_is_not_streamed_comes_as_one_chunk():
    rig = Rig(ANSWER * 50)
    output = rig.submit(max_tokens=9999, streamed=False)
    while rig.scheduler.has_work():
        rig.scheduler.step()
    assert output.n_unread == 1 and output.take(0).text == TEXT * 50


@pytest.mark.parametrize("can_truncate", [True, False])
def test_a_preempted_request_resumes_without_prefilling_again(can_truncate):
    rig = Rig(can_truncate=can_truncate)
    output = rig.submit(cache_prompt=False)
    rig.scheduler.step()
    rig.scheduler.preempt_all()
    assert statuses(output) == [Status.WAITING]
    answer = rig.finish(output)
    assert (answer.text, answer.stats.cached_tokens) == (TEXT, 0)
    assert [kind for kind, *_ in rig.model.passes].count("prefill") == 1


def test_a_round_ends_where_a_stop_string_may_begin_so_the_next_turn_can_resume():
    rig = Rig(can_truncate=False)
    answer = rig.finish(rig.submit(stop="ghij"))
    following = [*b"Q:", *answer.text.encode(), 33, 58]
    assert rig.finish(rig.submit(following)).stats.cached_tokens == len("Q:abcdef")


def test_a_failed_sampler_ends_only_its_own_request():
    class DeadEnd:
        def sample(self, logits, position, row=0):
            raise DecodeError("no token is left")

    rig = Rig(n_slots=2)
    bad, good = rig.submit([1, 58], sampler=DeadEnd()), rig.submit()
    assert rig.finish(good).text == TEXT
    assert ("verify", [0, 1]) in rig.model.passes and statuses(bad) == [Status.FAILED]
    with pytest.raises(DecodeError, match="no token"):
        bad.take(0)


def test_a_failed_admission_frees_the_slot():
    def refuse(slot, position):
        del rig.model.truncate
        raise DecodeError("refused")

    rig = Rig()
    rig.model.truncate = refuse
    first, second = rig.submit(), rig.submit()
    assert rig.finish(second).text == TEXT and statuses(first) == [Status.FAILED]


def test_a_request_for_no_tokens_needs_no_slot():
    rig = Rig()
    assert rig.submit(max_tokens=0).take(0).finish_reason == "length"
    assert not rig.scheduler.has_work()


def test_a_request_that_took_longer_to_tokenize_keeps_its_place():
    rig, (first, second) = Rig(), (make_request(), make_request())
    outputs = [OutputQueue(request.new_stats()) for request in (first, second)]
    rig.scheduler.submit(second, outputs[1])
    rig.scheduler.submit(first, outputs[0])
    rig.scheduler.step()
    assert [output.progress.status for output in outputs] == [Status.RUNNING, Status.WAITING]
