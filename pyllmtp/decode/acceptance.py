"""The chance that the model accepts a draft token, given that it accepted those before it.

It is a logistic regression on the source's confidence, whose two weights a Kalman filter follows.
"""

from collections import deque
from math import tanh
from typing import NamedTuple

from pyllmtp.draft.source import AcceptancePrior

_DOUBT = 0.5, 0.0, 0.1  # the prior's covariance: the bias's, the two's, and the slope's
_DRIFT = 0.0003  # added to the bias's variance in each round, since the kind of text changes
_N_RECENT = 64  # confidences that stand for those of the next draft


class Calibration(NamedTuple):
    """A confidence's chance is 1/2 + tanh(bias + slope * confidence) / 2, which is a sigmoid."""

    bias: float
    slope: float

    def chances(self, confidences: list[float]) -> list[float]:
        bias, slope = self
        return [0.5 + 0.5 * tanh(bias + slope * confidence) for confidence in confidences]

    def reach(self, confidences: list[float], start: float, least: float) -> list[float]:
        """Each token's chance that it and all before it are accepted, down to `least`."""
        (bias, slope), reach = self, []
        for confidence in confidences:
            reach.append(start := start * (0.5 + 0.5 * tanh(bias + slope * confidence)))
            if start < least:
                break
        return reach


class AcceptanceModel:
    def __init__(self, prior: AcceptancePrior) -> None:
        self._scale, self._offset, self.bias, self.slope = prior
        self._covariance = _DOUBT
        self.recent = deque([0.4, 0.7, 0.9], _N_RECENT)

    @property
    def calibration(self) -> Calibration:
        return Calibration(
            (self.bias + self.slope * self._offset) / 2, self.slope * self._scale / 2
        )

    def age(self, n_rounds: int) -> None:
        of_bias, of_both, of_slope = self._covariance
        self._covariance = min(of_bias + n_rounds * _DRIFT, 1), of_both, of_slope

    def learn(self, tokens: list[int], confidences: list[float], written: list[int]) -> None:
        """`written` is what the model wrote in the draft's place, as far as that is known."""
        of_bias, of_both, of_slope = self._covariance
        for token, confidence, truth in zip(tokens, confidences, written, strict=False):
            self.recent.append(confidence)
            feature = self._scale * confidence + self._offset
            chance = 0.5 + 0.5 * tanh((self.bias + self.slope * feature) / 2)
            to_bias, to_slope = of_bias + feature * of_both, of_both + feature * of_slope
            spread = chance * (1 - chance)
            gain = 1 / (1 + spread * (to_bias + feature * to_slope))
            self.bias += gain * to_bias * ((token == truth) - chance)
            self.slope += gain * to_slope * ((token == truth) - chance)
            of_bias -= gain * spread * to_bias * to_bias
            of_both -= gain * spread * to_bias * to_slope
            of_slope -= gain * spread * to_slope * to_slope
            if token != truth:
                break
        self._covariance = of_bias, of_both, of_slope
