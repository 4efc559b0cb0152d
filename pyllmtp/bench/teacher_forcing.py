"""Compares two runs of a model by teacher forcing: the second is made to write the first's tokens.

Every position is then compared on the same text, even where the runs would choose differently.
"""

from typing import NamedTuple

import numpy as np

from pyllmtp.llama import Floats
from pyllmtp.results import Completion

N_ALTERNATIVES = 5  # the reference's likeliest tokens at each position, which are compared


class Difference(NamedTuple):
    """In log-probability. That of a position is the mean over its likeliest tokens."""

    n_tokens: int
    mean: float
    worst: float


class TeacherForcing:
    """A `logits_processor` for one request. The reference needs `logprobs=N_ALTERNATIVES`."""

    def __init__(self, reference: Completion) -> None:
        self._expected = reference.logprobs or []
        self._differences: list[float] = []

    def __call__(self, _token_ids: object, logits: Floats) -> Floats:
        expected = self._expected[len(self._differences)]
        with np.errstate(invalid="ignore"):  # a NaN or an infinity shows in the result
            shifted = logits - logits.max()
            logprobs = shifted[list(expected.top)] - np.log(np.exp(shifted).sum())
            differences = np.abs(logprobs - np.array([*expected.top.values()], np.float32))
        self._differences.append(float(differences.mean()))
        forced = np.full_like(logits, -np.inf)
        forced[expected.token_id] = 0
        return forced

    def difference(self) -> Difference:
        """NaN if nothing was compared, so that no tolerance is met."""
        differences = np.array(self._differences or [np.nan])
        return Difference(len(self._differences), differences.mean(), differences.max())
