"""The depth policy in simulation, against the best fixed depth."""

import copy
import json
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean, quantiles

import pytest

from pyllmtp.decode import planner, policy
from pyllmtp.load.learnt_costs import restore_learnt, save_learnt
from tests.decode.simulation import BACKENDS, LIMIT, Backend, Head, Lookup, Machine
from tests.decode.traces import CURVES, TRACES, SeededMachine, shares


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("trace", TRACES)
def test_on_real_drafts(trace, curve):
    over_fixed, over_oracle = shares(TRACES[trace], CURVES[curve])
    assert over_fixed >= 0.98 and over_oracle < 1
    assert shares(TRACES[trace], CURVES[curve], SeededMachine)[0] >= 0.95


def test_a_decision_depends_only_on_its_estimates_and_is_kept_for_many_rounds(monkeypatch):
    decisions = []

    def decide(estimates):
        decisions.append((copy.deepcopy(estimates), policy.decide(estimates)))
        assert estimates == decisions[-1][0]
        return decisions[-1][1]

    monkeypatch.setattr(planner, "decide", decide)
    Machine().run(BACKENDS["cpu"], 0.7, 2000)
    assert 50 < len(decisions) < 100
    assert all(policy.decide(estimates) == plan for estimates, plan in reversed(decisions))


@pytest.mark.parametrize("honest", [True, False])
@pytest.mark.parametrize("acceptance", [0.05, 0.3, 0.6, 0.8, 0.95])
@pytest.mark.parametrize("name", BACKENDS)
def test_as_fast_as_the_best_fixed_depth(name, acceptance, honest):
    rate = Machine().run(BACKENDS[name], acceptance, 4000, honest)
    assert rate >= 0.97 * BACKENDS[name].best_fixed_rate(acceptance)


class BusyMachine(Machine):
    """Other programs hold up about one pass in six, and the pace jumps now and then."""

    pace = 1.0

    def seconds(self, cost):
        if cost >= 1 and self.rng.random() < 0.01:
            self.pace = self.rng.choice([1, 1.3, 1.8])
        hiccup = 0.75 * (self.rng.random() < 0.12 * cost)
        return (cost + hiccup) * self.pace * self.speed * self.rng.lognormvariate(0, 0.06)


@pytest.mark.parametrize("name", ["cpu", "cpu out of registers", "experts in host memory"])
def test_a_busy_machine_does_not_mislead_the_first_answers(name):
    rates = [BusyMachine(seed).run(BACKENDS[name], 0.76, 300, honest=False) for seed in range(32)]
    assert sum(rates) / len(rates) >= 0.975 * BACKENDS[name].best_fixed_rate(0.76)


@pytest.mark.parametrize("name", ["cpu out of registers", "experts in host memory"])
def test_a_second_run_and_a_longer_context_start_from_what_was_learnt(name, tmp_path):
    backend, fresh, second, longer = BACKENDS[name], [], [], []
    for seed in range(24):
        first, again = Machine(seed), Machine(seed + 100)
        fresh.append(share_of_the_best_depth(first, backend, 20))
        first.run(backend, 0.76, 300, honest=False)
        save_learnt(tmp_path / "costs.json", first.planner)
        restore_learnt(tmp_path / "costs.json", again.planner)
        second.append(share_of_the_best_depth(again, backend, 20))
        longer.append(share_of_the_best_depth(first, backend, 20, context=5000))
    assert fmean(fresh) < fmean(longer) and fmean(second) > 0.98 > fmean(fresh)


def share_of_the_best_depth(machine, backend, rounds, **keywords):
    """Judged by the lengths that it picks, since a few rounds' luck would hide the difference."""
    machine.run(backend, 0.76, rounds, honest=False, **keywords)
    lengths = machine.lengths[-rounds:]
    tokens = sum((1 - 0.76 ** (k + 1)) / 0.24 for k in lengths)
    cost = sum(backend.verify(k) + backend.draft(k) for k in lengths)
    return tokens / cost / backend.best_fixed_rate(0.76)


RECORDINGS = json.loads(Path(__file__).with_name("recorded_timings.json").read_bytes())


class Replay(Machine):
    """The policy is told a real machine's times, with their jitter and drift, in their order."""

    def __init__(self, recording, seed):
        super().__init__(seed)
        # Up to half of the rounds were delayed, so the true cost is read from the faster ones.
        plain, *drafts, step = (
            quantiles(times)[0] for times in [*recording["verifies"], recording["steps"]]
        )
        self.backend = Backend(0, step / plain, after_change=(0, 0))
        self.backend.verify = lambda length: [plain, *drafts][length] / plain
        costs = [*map(self.backend.verify, range(LIMIT + 1)), self.backend.head_step]
        self.times = dict(zip(costs, [*recording["verifies"], recording["steps"]], strict=True))
        self.first = self.rng.randrange(len(recording["steps"]))

    def seconds(self, cost):
        times = self.times[cost]
        return times[(self.first + len(self.lengths)) % len(times)] / 1e4


@pytest.mark.parametrize("acceptance", [0.3, 0.76, 0.9])
@pytest.mark.parametrize("model", RECORDINGS["synthetic models"])
def test_as_fast_as_the_best_fixed_depth_on_recorded_timings(model, acceptance):
    replays = [Replay(RECORDINGS["synthetic models"][model], seed) for seed in range(32)]
    best = replays[0].backend.best_fixed_rate(acceptance)

    def share_of_the_next(rounds):
        return fmean(r.run(r.backend, acceptance, rounds, honest=False) for r in replays) / best

    assert share_of_the_next(300) >= 0.955  # while it learns, from nothing
    assert share_of_the_next(300) >= 0.97


def test_slow_verification_stops_drafting_and_is_tried_again():
    machine = Machine()
    machine.run(BACKENDS["slow verification"], 0.75, 1000)
    assert machine.lengths[-500:].count(0) > 475
    machine.run(BACKENDS["cpu"], 0.75, 1500)
    assert machine.run(BACKENDS["cpu"], 0.75, 1000) > 0.95 * BACKENDS["cpu"].best_fixed_rate(0.75)


def test_a_head_that_is_off_is_probed_and_comes_back():
    machine, backend = Machine(), Backend(0.2, 0.1)
    machine.run(backend, 0.02, 1000, honest=False)
    assert machine.lengths[-500:].count(0) > 475
    machine.run(backend, 0.9, 400, honest=False)
    assert machine.run(backend, 0.9, 1000, honest=False) > 0.95 * backend.best_fixed_rate(0.9)


def test_graph_capture_makes_changes_rare():
    def changes(name):
        machine = Machine()
        machine.run(BACKENDS[name], 0.7, 2000)
        return sum(a != b for a, b in pairwise(machine.lengths[-1000:]))

    assert changes("gpu with graph capture") < 30 < 200 < changes("cpu")


def test_costs_are_kept_apart_by_context_length():
    machine, short, long = Machine(), BACKENDS["cpu"], BACKENDS["slow verification"]
    for _ in range(3):
        rates = [machine.run(short, 0.7, 500), machine.run(long, 0.7, 500, context=80_000)]
    assert rates[0] > 0.95 * short.best_fixed_rate(0.7)
    assert rates[1] > 0.95 * long.best_fixed_rate(0.7)


def test_lookup_is_taken_only_where_it_beats_the_head():
    backend = BACKENDS["cpu"]
    head_alone = backend.best_fixed_rate(0.7)
    assert Machine().run(backend, 0.7, 1000, copying=0.99) > 2.5 * head_alone
    assert Machine().run(backend, 0.7, 2000, copying=0.2) > 0.97 * head_alone


def test_lookup_drafts_with_no_head_and_beside_one_that_gains_nothing():
    backend = BACKENDS["cpu"]
    assert Machine(sources=[Lookup]).run(backend, 0, 1000, copying=0.99) > 3
    assert Machine().run(backend, 0.2, 1000, copying=0.99) > 3


@pytest.mark.parametrize("cost", ["save", "restore"])
def test_a_draft_longer_than_the_snapshots_is_made_only_where_it_pays(cost):
    def run(backend):
        """The share of long drafts, and the rate over that of the best fixed length."""
        machine = Machine()
        rate = machine.run(backend, 0.5, 1500, copying=0.95)
        tokens = list(accumulate(0.95**k for k in range(16)))
        replay = backend.restore + 1.05  # about the verify of the accepted tokens
        seconds = [backend.verify(k) + (k > LIMIT) * (1 - 0.95**k) * replay for k in range(16)]
        best = max(t / s for t, s in zip(tokens, seconds, strict=True))
        return sum(length > LIMIT for length in machine.lengths[-500:]) / 500, rate / best

    gpu = Backend(0.01, 0.08)
    (cheap, cheap_rate), (dear, dear_rate) = run(gpu), run(replace(gpu, **{cost: 4}))
    assert cheap > 0.7 and dear < 0.15
    assert min(cheap_rate, dear_rate) > 0.9


def run_two_sources(acceptances, tokens_per_step, step_costs, rounds=2000):
    """How often each of two timed sources is chosen in the second half of a run."""
    machine, chosen = Machine(sources=[Head, Head, Lookup]), []
    for index, head in enumerate(machine.sources[:2]):
        head.name, head.acceptance, head.is_honest = str(index), acceptances[index], False
        head.tokens_per_step, head.step_cost = tokens_per_step[index], step_costs[index]
        head.max_tokens = LIMIT

    def draft(*arguments, real=machine.drafter.draft):
        length, drafts, _ = result = real(*arguments)
        chosen.append(length and drafts[0].sources[0])
        return result

    machine.drafter.draft = draft
    machine.run(BACKENDS["cpu"], acceptances[0], rounds, honest=False)
    return [chosen[rounds // 2 :].count(name) / (rounds // 2) for name in "01"]


@pytest.mark.parametrize(
    ("acceptances", "tokens_per_step", "step_costs", "winner"),
    [
        ((0.85, 0.4), (1, 1), (0.05, 0.05), 0),
        ((0.4, 0.85), (1, 1), (0.05, 0.05), 1),
        ((0.8, 0.8), (1, 4), (0.25, 0.25), 1),  # a block is paid for once
        ((0.8, 0.8), (1, 4), (0.03, 1.0), 0),
    ],
)
def test_the_better_of_two_timed_sources_wins(acceptances, tokens_per_step, step_costs, winner):
    assert run_two_sources(acceptances, tokens_per_step, step_costs)[winner] > 0.9
