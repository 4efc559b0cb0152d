"""What verifying a draft of each length costs, learnt from the few lengths that are tried.

A Kalman filter over log seconds. Its state is the machine's present speed, a curve over lengths,
and the extra cost of the first two rounds after a change of length (a rebuilt graph, and on CUDA
a new capture). So drift in speed is not mistaken for a dearer length, one length informs its
neighbours, and a length that goes untried grows uncertain until it is tried again.
"""

import math

import numpy as np

from pyllmtp.options import MOST_DRAFTS

_LENGTHS = MOST_DRAFTS + 1
_SPEED, _CHANGED, _SETTLING = range(_LENGTHS, _LENGTHS + 3)
_NOISE = 0.05**2
_FORGET = 1 / 3000  # a round, toward the prior
_PLAIN_EVERY = 400  # rounds

_PRIOR = np.append(np.log1p(0.1 * np.arange(_LENGTHS)), [0, 0.02, 0])
_SPREAD = np.zeros((len(_PRIOR), len(_PRIOR)))
_logs = np.log1p(np.arange(_LENGTHS))
_SPREAD[:_LENGTHS, :_LENGTHS] = 0.15**2 * (np.minimum.outer(_logs, _logs) + np.outer(_logs, _logs))
_SPREAD[1:_LENGTHS, 1:_LENGTHS] += 0.3**2  # any draft at all may take a slower path
_SPREAD[_CHANGED, _CHANGED] = _SPREAD[_SETTLING, _SETTLING] = 0.1**2
_DRIFT = 2 * _FORGET * _SPREAD
_DRIFT[_SPEED, _SPEED] = 0.02**2


class VerifyCosts:
    def __init__(self, like: "VerifyCosts | None" = None) -> None:
        self._mean: np.ndarray = (like._mean if like else _PRIOR).copy()
        self._spread: np.ndarray = _SPREAD.copy()
        self._spread[_SPEED, _SPEED] = 100.0
        self._recent = (0, 0)
        self.measured = False
        self._since_plain = _PLAIN_EVERY - 4

    @property
    def change(self) -> float:
        """The price of a change of length, as a share of a round."""
        return max(0, math.expm1(self._mean[_CHANGED]) + math.expm1(self._mean[_SETTLING]))

    @property
    def plain_is_due(self) -> bool:
        """Only a plain round can show that drafting loses, however good the drafts look."""
        return self._since_plain >= _PLAIN_EVERY

    def seconds(self) -> list[float]:
        """By draft length; hopeful where it is unsure, which is what makes a length get tried."""
        last, spread = self._recent[0], self._spread[:_LENGTHS, :_LENGTHS]
        doubt = np.sqrt(np.abs(spread.diagonal() - 2 * spread[last] + spread[last, last]))
        hopeful = self._mean[:_LENGTHS] + self._mean[_SPEED] - 0.5 * doubt
        return list(np.exp(hopeful).tolist())

    def record(self, length: int, seconds: float) -> None:
        parts = [length, _SPEED]
        if self._recent != (length, length):
            parts.append(_SETTLING if self._recent[0] == length else _CHANGED)
        self._recent, self.measured = (length, self._recent[0]), True
        self._since_plain = self._since_plain + 1 if length else 0
        seen = np.zeros(len(_PRIOR))
        seen[parts] = 1

        link = self._spread @ seen
        variance = float(link @ seen) + _NOISE
        surprise = math.log(max(seconds, 1e-9)) - float(self._mean @ seen)
        # Other programs only ever make a round slower, so a slow outlier counts for less.
        surprise = min(surprise, 3 * math.sqrt(variance))
        self._mean += link * (surprise / variance)
        learnt = self._spread - link[:, None] * (link / variance)
        self._spread = (1 - 2 * _FORGET) * learnt + _DRIFT
        self._mean[:_LENGTHS] += _FORGET * (_PRIOR - self._mean)[:_LENGTHS]
