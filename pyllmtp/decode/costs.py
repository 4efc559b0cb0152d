"""What each part of a round costs, learnt by one Kalman filter.

A round times only one length, and the machine's speed drifts. So only rounds that ran close
together are compared, and one length's timings inform its neighbours'. The logarithm of a timing
is that of a plain round's time just then, plus entries of the filter's state:

    verifying k draft tokens          verify[k], plus `change` in the first round at that length
                                      (a graph is built) and `settling` in the second (captured)
    decoding k accepted tokens again  verify[k] + replay
    drafting n tokens with a source   first + exponent * log(n)
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from math import log
from typing import NamedTuple

import numpy as np

from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.options import MAX_DEPTH

# The lengths that are verified. There are few long ones, so that each recurs and keeps its graph.
LENGTHS = (*range(MAX_DEPTH + 1), 23, 31, 47, MAX_DRAFT_TOKENS)
# Places in the state, after those of the lengths. Each source has two, from _SOURCES on.
_CHANGE, _SETTLING, _REPLAY, _SOURCES = range(len(LENGTHS), len(LENGTHS) + 4)

_PRIOR_COST = 0.15  # of verifying one more token, and of a draft step, in plain rounds
_DOUBT, _NOISE = 0.25, 0.13  # standard deviations of the prior and of one timing, as logarithms
_INHERITED_DOUBT = 0.2  # the share of the prior's variance that another filter's state starts with
_OPTIMISM = 0.5  # standard deviations taken off each cost, so that uncertain ones get tried
_NEIGHBOURS = 8  # rounds on each side of a change of plan that are compared
_MEMORY = 1500  # rounds over which the doubt comes back

_Timing = tuple[tuple[tuple[int, float], ...], float]  # weights by place in the state, and seconds


class Costs(NamedTuple):
    """In plain rounds."""

    verify: list[float]  # for each draft length
    draft: list[list[float]]  # for each source and number of tokens
    change: float  # of verifying another length than in the last round
    replay: float  # of decoding accepted tokens again, as a multiple of their verify


class CostModel:
    """For one batch size and range of context lengths."""

    def __init__(
        self, sources: Sequence[DraftSource], max_rollback: int, start: Sequence[float] = ()
    ) -> None:
        """`start` is another one's `state`. A draft over `max_rollback` first saves the model's."""
        lengths = np.array(LENGTHS)
        steps = [(log(_PRIOR_COST), source.tokens_per_step == 1) for source in sources]
        self._mean = np.array(start or [*np.log1p(_PRIOR_COST * lengths), 0, 0, 0, *chain(*steps)])
        doubt = np.diag([1.0] * _SOURCES + [16, 1] * len(sources))  # a step's cost is least known
        # A random walk and a random slope, with jumps where a back end may take another path.
        logs, jumps = np.log1p(lengths), np.array([lengths > 0, lengths > max_rollback], float)
        walk_and_slope = np.minimum.outer(logs, logs) + np.outer(logs, logs)
        doubt[:_CHANGE, :_CHANGE] = walk_and_slope / 3 + jumps.T @ jumps
        self._doubt = _DOUBT**2 * doubt
        self._covariance = self._doubt * (_INHERITED_DOUBT if start else 1)
        self._rounds: list[list[_Timing]] = []  # since the last update
        self._earlier: list[list[_Timing]] = []  # the last few before those
        self._last = self._before = 0  # the places of the last two verifies' lengths

    @property
    def state(self) -> list[float]:
        return list(self._mean.tolist())

    def add_verify(self, length: int, seconds: float) -> None:
        """This begins a round, whose other timings follow."""
        place, last = LENGTHS.index(length), self._last
        extra = (_CHANGE, 1) if place != last else (_SETTLING, place != self._before)
        self._rounds.append([(((place, 1), extra), seconds)])
        self._last, self._before = place, last

    def add_replay(self, n_accepted: int, seconds: float) -> None:
        self._rounds[-1].append((((bisect_left(LENGTHS, n_accepted), 1), (_REPLAY, 1)), seconds))

    def add_draft(self, source: int, n_tokens: int, seconds: float) -> None:
        place = _SOURCES + 2 * source
        self._rounds[-1].append((((place, 1), (place + 1, log(n_tokens))), seconds))

    def update(self) -> None:
        """Take in the rounds that were added, which may all have had one length."""
        rounds, self._rounds = self._rounds, []
        self._covariance += len(rounds) / _MEMORY * (self._doubt - self._covariance)
        self._compare(self._earlier + rounds[:_NEIGHBOURS])
        if len(rounds) > _NEIGHBOURS:
            self._compare(rounds)
        self._earlier = rounds[-_NEIGHBOURS:]

    def costs(self, is_exploring: bool) -> Costs:
        """While exploring, what is uncertain relative to the length in use looks cheaper."""
        covariance, last = self._covariance, self._last
        variance = covariance.diagonal() - 2 * covariance[last] + covariance[last, last]
        logs = self._mean - is_exploring * _OPTIMISM * abs(variance) ** 0.5
        shares = np.exp(logs - logs[0])
        verify = np.interp(range(MAX_DRAFT_TOKENS + 1), LENGTHS, shares[:_CHANGE]).tolist()
        growth = np.arange(1, MAX_DEPTH + 1) ** self._mean[_SOURCES + 1 :: 2, None].clip(0)
        draft = [[0.0, *row] for row in (shares[_SOURCES::2, None] * growth).tolist()]
        change, settling, replay = np.exp(self._mean[_CHANGE:_SOURCES]).tolist()
        return Costs(verify, draft, max(0, change + settling - 2) * shares.item(last), replay)

    def _compare(self, rounds: list[list[_Timing]]) -> None:
        """One Kalman update, from rounds that are taken to have run at one unknown speed."""
        by_work = defaultdict(list)
        for work, seconds in chain(*rounds):
            by_work[work].append(seconds)
        weights = np.zeros((len(by_work), len(self._mean)))
        for row, work in enumerate(by_work):
            for place, weight in work:
                weights[row, place] = weight
        # Other programs only ever delay a round. So a low quantile is nearest to the cost, and work
        # that was slower than expected is doubted until it has been timed a few times.
        counts = np.array([len(times) for times in by_work.values()])
        measured = [log(sorted(times)[len(times) // 4] or 1e-9) for times in by_work.values()]
        errors = measured - weights @ self._mean
        errors -= errors @ counts / counts.sum()
        noise = _NOISE**2 / counts + (errors.clip(0) / counts) ** 2
        # The speed adds the same to every timing, so its vast variance adds to every covariance.
        cross = weights @ self._covariance
        gain = np.linalg.solve(cross @ weights.T + np.diag(noise) + 1e4, cross).T
        self._mean += gain @ errors
        self._covariance -= gain @ cross
