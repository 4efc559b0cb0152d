"""Which tokens the head scores.

Multiplying by the output matrix is most of a head's step, yet a text uses few of the matrix's
rows. So the head scores the most common tokens, plus the rarer ones seen in recent text.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

# The common tokens are the lowest ids, since tokenizers number their tokens roughly by frequency.
# Past the upper bound, Qwen's tokens are those of other scripts.
MIN_COMMON, _MAX_COMMON = 32_768, 98_304
# How far the miss rate falls when there are e times as many: the mean of English prose and code.
_MISSES_PER_E_FOLD = 0.05
# A typical round: three steps at 80% acceptance, which loses 1.2% of its tokens to 1% of misses.
_STEPS_PER_ROUND, _LOSS_PER_MISS = 3, 1.2
CAPACITY = 8192  # rarer tokens, whose rows are copied
_MISS_RATE_WEIGHT = 1 / 64  # of each new token in the moving average
_HYSTERESIS = 0.7  # trimming resumes once the miss rate is under this share of the tolerance


def common_tokens(n_vocab: int, output_share: float) -> int:
    """The size at which more rows cost as much time as the misses that they prevent.

    With c common tokens a round spends steps * output_share * c / n_vocab of a pass on scoring, and
    loses _LOSS_PER_MISS * _MISSES_PER_E_FOLD * log(1 / c) of its tokens, plus a constant.
    """
    best = _LOSS_PER_MISS * _MISSES_PER_E_FOLD * n_vocab / (_STEPS_PER_ROUND * output_share)
    low, high = min(MIN_COMMON, n_vocab // 4), min(_MAX_COMMON, n_vocab // 2)
    return min(max(int(best) // 1024 * 1024, low), high)


class MatrixRows(Protocol):
    common: int
    capacity: int

    def put(self, places: list[int], tokens: list[int]) -> None: ...
    def clear(self) -> None: ...


class DraftVocabulary:
    """Keeps the rarer tokens up to date, and sets `too_narrow` while it misses too many."""

    def __init__(self, rows: MatrixRows, tolerance: float) -> None:
        """`tolerance` is the miss rate above which scoring every token is faster."""
        self._rows, self._tolerance = rows, tolerance
        self.forget()

    def forget(self) -> None:
        self._rows.clear()
        self._places: OrderedDict[int, int] = OrderedDict()  # by token, oldest first
        self._miss_rate = 0.0
        self.too_narrow = False

    def learn(self, tokens: Sequence[int]) -> int:
        """Add `tokens`, replacing the oldest when full. Returns how many were new."""
        common, capacity, places = self._rows.common, self._rows.capacity, self._places
        missing = [token for token in tokens if token >= common and token not in places]
        if not missing:
            return 0
        new = list(dict.fromkeys(missing))[-capacity:]
        for token in new:
            places[token] = len(places) if len(places) < capacity else places.popitem(last=False)[1]
        self._rows.put([places[token] for token in new], new)
        return len(new)

    def follow(self, new_tokens: Sequence[int]) -> None:
        """Add what the model generated, and count the tokens that the head could not draft."""
        misses = self.learn(new_tokens) if max(new_tokens) >= self._rows.common else 0
        self._miss_rate += _MISS_RATE_WEIGHT * (misses - len(new_tokens) * self._miss_rate)
        threshold = self._tolerance * (_HYSTERESIS if self.too_narrow else 1)
        self.too_narrow = self._miss_rate > threshold
