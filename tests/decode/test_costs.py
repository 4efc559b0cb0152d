"""The Kalman filter over a round's times, on timings whose truth is known."""

import random

import pytest

from pyllmtp.decode.costs import CostModel
from tests.decode.simulation import Head


def true_cost(length):
    return 1 + 0.3 * length


def feed(model, lengths, speed=0.02, seed=0, cost=true_cost):
    rng = random.Random(seed)
    for i, length in enumerate(lengths, 1):
        model.add_verify(length, speed * cost(length) * rng.lognormvariate(0, 0.03))
        if i % 20 == 0 or i == len(lengths):
            model.update()
    return model.costs(is_exploring=False)


def trained():
    feed(model := CostModel([], 64), [length for length in (0, 2, 4) for _ in range(4)] * 20)
    return model


def test_it_learns_the_lengths_it_sees_and_interpolates_between_them():
    costs = trained().costs(is_exploring=False)
    for length in 2, 4:
        assert costs.verify[length] == pytest.approx(true_cost(length), rel=0.06)
    assert costs.verify[2] < costs.verify[3] < costs.verify[4]
    assert costs.change < 0.05


def test_a_slower_machine_is_not_blamed_on_the_length_in_use():
    assert feed(trained(), [4] * 40, speed=0.036).verify[4] == pytest.approx(true_cost(4), rel=0.08)


def test_one_delayed_round_changes_nothing():
    model = trained()
    model.add_verify(2, 5 * 0.02 * true_cost(2))
    assert feed(model, [4] * 7).verify[2] == pytest.approx(true_cost(2), rel=0.05)


def test_it_learns_what_a_change_of_length_costs():
    model = CostModel([], 64)
    for length in [0, 3] * 30:
        for extra in 1.4, 1.3, 1, 1, 1, 1:
            model.add_verify(length, extra * true_cost(length))
        model.update()
    costs = model.costs(is_exploring=False)
    assert costs.verify[3] == pytest.approx(true_cost(3), rel=0.05)
    assert costs.change / costs.verify[3] == pytest.approx(0.7, abs=0.05)


def test_an_untried_length_looks_cheaper_over_time_so_that_it_is_retried():
    before = (model := trained()).costs(is_exploring=True).verify[4]
    feed(model, [0] * 2000)
    assert model.costs(is_exploring=True).verify[4] < 0.9 * before


def test_a_new_bucket_starts_from_the_curve_of_another():
    seeded, fresh = CostModel([], 64, trained().state), CostModel([], 64)
    assert feed(seeded, [0], speed=0.06).verify[4] > 1.3 * feed(fresh, [0], speed=0.06).verify[4]


def test_saving_the_state_is_a_step_in_the_curve():
    lengths = [length for length in [0, 2, 4, 10] * 30 for _ in range(4)]
    stepped, smooth = (
        feed(CostModel([], most), lengths, cost=lambda k: 1 + 0.02 * k + (k > 4))
        for most in (4, 64)
    )
    assert stepped.verify[4] == pytest.approx(1.08, rel=0.05)
    assert stepped.verify[5] > 1.2 * smooth.verify[5]  # that length was never timed


def test_queued_steps_cost_less_each_the_more_there_are():
    model = CostModel([Head], 64)
    for n_steps in [3, 3, 3, 1, 4] * 20:
        model.add_verify(0, 0.02)
        model.add_draft(0, n_steps, 0.004 + 0.001 * n_steps)
        model.update()
    assert model.costs(is_exploring=False).draft[0][1:5] == pytest.approx(
        [0.25, 0.3, 0.35, 0.4], rel=0.08
    )
