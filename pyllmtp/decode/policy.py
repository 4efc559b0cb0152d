"""The depth policy: a pure function from estimates to a plan for the next rounds.

It maximises expected tokens a second. A round yields the model's own token, plus each draft token's
reach: the chance that it and all before it are accepted. It costs the draft's steps and its verify.
The constants here and in the estimates come from the simulations in tests/decode, not from a GPU.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import inf
from operator import mul, sub
from typing import NamedTuple

from pyllmtp.decode.acceptance import Calibration
from pyllmtp.decode.costs import LENGTHS, Costs

MAX_ROUNDS = 32  # for which one plan is kept
_N_THRESHOLDS = 5  # confidences that are tried as the one to stop at
_CHECK_ROUNDS = 2  # the first pays for the change of length, and for the source's catching up
_CHECK_SHARE = 0.003  # of the time may be lost to checks
_GROWTH = 5  # young estimates get plans this much shorter than their age, and earlier checks


class SourceEstimate(NamedTuple):
    calibration: Calibration
    confidences: list[float]  # recent ones, in ascending order
    limit: int  # its longest draft, or 0 for a free source
    stops_early: bool  # false if a draft costs the same whatever its confidences
    idle_rounds: int


class Estimates(NamedTuple):
    costs: Costs
    costs_are_final: bool
    sources: Sequence[SourceEstimate]
    max_rollback: int  # after a longer draft is partly rejected, its start is decoded again
    n_rounds: int  # that these estimates have seen
    last_check: int  # how many they had seen when it ended
    last_steps: int  # of the last plan that was no check


class Plan(NamedTuple):
    """Every free source drafts. Unless that pays by itself, `source` drafts too."""

    source: int
    steps: int
    min_confidence: float = 0.0  # the source stops after a token with less
    # The lengths worth verifying, each with its price: the tokens that typical rounds yield in its
    # time. With no prices, only `source` drafts, and its whole draft is verified.
    prices: Mapping[int, float] = {}
    replay_prices: Sequence[float] = ()  # for decoding 0, 1, 2... accepted tokens again
    max_rollback: int = 0
    calibrations: Sequence[Calibration] = ()  # each source's
    rounds: int = 0
    is_check: bool = False

    def best_length(self, reach: list[float], is_free: bool) -> tuple[int, bool]:
        """How much of a draft to verify, and whether that beats a typical round.

        What is cut from a free draft comes again in the next round, so it takes its fastest length.
        Any other is followed by a typical round, so it takes the length that gains most on one.
        """
        prices, tokens, best = self.prices, 1.0, 0
        best_score = 1 / prices[0] - 1 if is_free else 1 - prices[0]
        if len(reach) > self.max_rollback:
            prices = self._with_replays(reach)
        for length, chance in enumerate(reach, 1):
            tokens, price = tokens + chance, prices.get(length, inf)
            if (score := tokens / price - 1 if is_free else tokens - price) > best_score:
                best, best_score = length, score
        return best, best > 0 and best_score > 0

    def _with_replays(self, reach: list[float]) -> dict[int, float]:
        rejections = map(sub, [1.0, *reach], reach)  # the chance that each token is the first miss
        replays = enumerate(accumulate(map(mul, rejections, self.replay_prices)), 1)
        return {k: self.prices.get(k, inf) + more * (k > self.max_rollback) for k, more in replays}


def decide(estimates: Estimates) -> Plan:
    costs, sources = estimates.costs, estimates.sources
    rate, index, steps, threshold = _best_way_to_draft(estimates)
    # A plan that keeps to one length pays for leaving it, and for coming back.
    leaving = 0 if threshold else 2 * costs.change
    plan = Plan(
        index,
        steps,
        threshold,
        {k: rate * (costs.verify[k] + leaving * (k != steps)) for k in LENGTHS},
        [rate * costs.replay * cost for cost in costs.verify],
        estimates.max_rollback,
        [source.calibration for source in sources],
        rounds=min(1 + estimates.n_rounds // _GROWTH, MAX_ROUNDS),
    )
    return _check(estimates, plan, rate) or plan


def _best_way_to_draft(estimates: Estimates) -> tuple[float, int, int, float]:
    """Its tokens in the time of a plain round, its source, its steps and its lowest confidence."""
    change, last_steps = estimates.costs.change, estimates.last_steps
    switch = change / (2 * MAX_ROUNDS)  # another depth has two plans in which to earn this back
    best = 1 / (1 + switch * (last_steps != 0)), 0, 0, 0.0
    for index, source in enumerate(estimates.sources):
        if not source.limit:
            continue
        confidences, count = source.confidences, len(source.confidences)
        hits = [0.0, *accumulate(source.calibration.chances(confidences))]
        for threshold in dict.fromkeys(confidences[:: count // _N_THRESHOLDS + 1]):
            n_low = confidences.index(threshold)
            shares = n_low / count, hits[n_low] / count, hits[-1] / count
            for n, (tokens, cost) in enumerate(_forecast(estimates, index, best[0], *shares), 1):
                rate = tokens / (cost + (change if n_low else switch * (n != last_steps)))
                if rate > best[0]:
                    best = rate, index, n, threshold if n_low else 0.0
    return best


def _forecast(
    estimates: Estimates, index: int, rate: float, low: float, low_hits: float, hits: float
) -> Iterator[tuple[float, float]]:
    """A round's expected tokens and cost, with at most 1, 2, 3... steps of one source.

    Of its tokens, the share `low` ends the draft, `hits` are accepted, and `low_hits` are both.
    """
    source, (verify, draft, _, replay) = estimates.sources[index], estimates.costs
    tokens = cost = 1.0
    drafting = reach = 1.0  # the chance of taking this step, and of being right so far too
    for n in range(1, source.limit + 1):
        cost += (drafting if source.stops_early else 1) * (draft[index][n] - draft[index][n - 1])
        one_more = drafting * (verify[n] - verify[n - 1])
        verifies_low = reach * low_hits > rate * low * one_more
        tokens += reach * (hits if verifies_low else hits - low_hits)
        cost += one_more * (1 if verifies_low else 1 - low)
        replayed = drafting - reach * hits if n > estimates.max_rollback else 0
        yield tokens, cost + replayed * replay * verify[n // 2]
        drafting, reach = drafting * (1 - low), reach * (hits - low_hits)


def _check(estimates: Estimates, plan: Plan, rate: float) -> Plan | None:
    """If one is due, a plan that tests the decision: it is plain if `plan` drafts, and else drafts.

    The source that has been idle longest takes one step, which the round's token judges.
    """
    costs, sources = estimates.costs, estimates.sources
    index = max(range(len(sources)), key=lambda i: sources[i].limit and sources[i].idle_rounds + 1)
    source, steps = sources[index], min(1, sources[index].limit)
    if not steps or (estimates.costs_are_final and plan.steps and index == plan.source):
        return None
    length = 0 if plan.steps else steps
    tokens = 1 + length * sum(source.calibration.chances(source.confidences)) / len(
        source.confidences
    )
    cost = costs.verify[length] + costs.draft[index][steps] + costs.change * (length != plan.steps)
    wait = _CHECK_ROUNDS * (cost - tokens / rate) / _CHECK_SHARE  # rounds that earn back its cost
    if estimates.n_rounds >= _GROWTH * estimates.last_check:
        wait = (wait - MAX_ROUNDS) / _GROWTH if estimates.last_check else 0
    else:  # a check verifies no long free draft, so even one that seems to cost nothing is rare
        wait = max(wait, MAX_ROUNDS)
    if estimates.n_rounds - estimates.last_check < wait:
        return None
    prices = {0: inf, length: plan.prices[length]}
    return plan._replace(
        source=index, steps=steps, prices=prices, rounds=_CHECK_ROUNDS, is_check=True
    )
