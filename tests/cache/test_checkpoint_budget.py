"""Checkpoints keep to their share of the time. The scheduler runs on a simulated clock."""

import pytest

from pyllmtp.cache import prefix
from pyllmtp.cache.checkpoints import PromptLayout
from pyllmtp.decode import scheduler
from tests.decode.fakes import Rig

ROUND = 0.03  # seconds, as on a GPU
TOKEN = 0.001


class Timed(Rig):
    """Each pass, prefilled token and checkpoint advances the clock."""

    def __init__(self, monkeypatch, save_seconds, answer=b"a"):
        super().__init__(answer, can_truncate=False, budget=1 << 30)
        self.now, self.saved_at = 0.0, []
        for module in prefix, scheduler:
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        monkeypatch.setattr("tests.decode.fakes.BATCH", 512)
        model = self.model
        prefill, verify, save = model.prefill, model.verify, model.save

        def timed_prefill(*arguments):
            count, rows = prefill(*arguments)
            self.now += ROUND + count * TOKEN
            return count, rows

        def timed_verify(*arguments):
            self.now += ROUND
            return verify(*arguments)

        def timed_save(slot, whole):
            self.now += save_seconds
            self.saved_at.append(len(model.caches[slot]))
            return save(slot, whole)

        model.prefill, model.verify, model.save = timed_prefill, timed_verify, timed_save

    def ask(self, prompt, **fields):
        return self.finish(self.submit(prompt, **fields)).stats


def prompt_of(length):
    return [1 + i % 200 for i in range(length)]


@pytest.mark.parametrize("length", [20_000, 160_000])
@pytest.mark.parametrize("save_seconds", [0.002, 0.03, 0.16])
def test_prefill_loses_at_most_three_percent(monkeypatch, length, save_seconds):
    rig, prompt = Timed(monkeypatch, save_seconds), prompt_of(length)
    without = rig.ask(prompt, cache_prompt=False).prompt_seconds
    rig = Timed(monkeypatch, save_seconds)
    assert without < rig.ask(prompt).prompt_seconds <= 1.03 * without
    assert len(rig.saved_at) >= 3


@pytest.mark.parametrize("distance", [100, 700, 3000])
def test_a_change_near_the_end_needs_no_message_boundary(monkeypatch, distance):
    rig, prompt = Timed(monkeypatch, 0.03), prompt_of(30_000)
    rig.ask(prompt)
    stats = rig.ask(prompt[:-distance] + [222] * distance)
    assert stats.prompt_tokens - stats.cached_tokens < 2 * distance


@pytest.mark.parametrize(("save_seconds", "expected"), [(0.001, {400, 800, 999}), (0.16, set())])
def test_a_short_prompt_gets_its_boundaries_only_if_they_are_cheap(
    monkeypatch, save_seconds, expected
):
    monkeypatch.setattr(f"{__name__}.ROUND", 0.001)
    monkeypatch.setattr(f"{__name__}.TOKEN", 0.0001)
    rig = Timed(monkeypatch, save_seconds)
    rig.ask([7] * 100)
    rig.saved_at.clear()
    rig.ask(prompt_of(1000), layout=PromptLayout(1000, [995], [400, 800]))
    assert set(rig.saved_at) - {101} == {995} | expected  # at 101 the first one left its slot


@pytest.mark.parametrize(("save_seconds", "fewest"), [(0.001, 20), (0.03, 3), (0.16, 0)])
def test_decoding_loses_at_most_half_a_percent(monkeypatch, save_seconds, fewest):
    rig = Timed(monkeypatch, save_seconds, answer=b"abc" * 1400)
    stats = rig.ask(prompt_of(10), max_tokens=4000)
    n_saved = sum(position >= 10 for position in rig.saved_at)
    assert n_saved >= fewest
    assert n_saved * save_seconds <= 0.005 * stats.decode_seconds


@pytest.mark.parametrize(("pass_tokens", "is_split"), [(32, True), (1024, False)])
def test_a_short_prompt_is_not_split_where_a_pass_uploads_experts(
    monkeypatch, pass_tokens, is_split
):
    rig = Timed(monkeypatch, 0.001)
    rig.scheduler._cache.checkpoint_costs.pass_tokens = pass_tokens
    rig.ask(prompt_of(4000), max_tokens=1)
    assert any(512 < position < 3999 for position in rig.saved_at) == is_split
