"""Where to save checkpoints: where a later prompt is likely to differ, as often as time allows.

Only models with a recurrent state or a sliding window need them.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from pyllmtp.cache.checkpoint_costs import MIN_BATCH, CheckpointCosts
from pyllmtp.cache.conversation import Conversation

# The shares of time that checkpoints may take.
_PREFILL_SHARE, _DECODE_SHARE = 0.03, 0.005
_PERIODIC_SHARE = 0.01  # the part of the first that may go to those at regular intervals
# However short a request is, this much may go to message boundaries and to stop strings.
_UNNOTICED_SECONDS = 0.05

_MIN_GAP = MIN_BATCH  # tokens between checkpoints
_PROMPT_INTERVAL, _ANSWER_INTERVAL = 8192, 128  # the fewest tokens between periodic checkpoints
_MAX_NEAR_THE_END = 12
_LONG_TEXT, _QUESTION = 1024, 256  # tokens; a prompt often ends in a question about a text
_LONG_TEXT_PASSES = (
    8  # such a text also takes this many times as long as the pass that is split off
)
_STOP_STRING_CHECKPOINTS = 4


class PromptLayout(NamedTuple):
    """Positions in a prompt that matter to the cache."""

    length: int
    # Where an answer's turn opens. Templates rewrite this part when they drop past reasoning.
    generation_prompt_starts: Sequence[int] = ()
    turn_starts: Sequence[int] = ()  # messages that a later prompt may replace

    @property
    def answer_start(self) -> int:
        """A later turn has the same tokens up to here."""
        return [0, *self.generation_prompt_starts][-1] or self.length - 1


class CheckpointPlan(NamedTuple):
    positions: frozenset[int] = frozenset()  # prefill and rounds must pause at these
    n_for_stop_strings: int = 0  # how many more may be added where a stop string seems to begin


class CheckpointSchedule:
    """The checkpoints of one request."""

    def __init__(
        self,
        conversation: Conversation,
        layout: PromptLayout,
        n_common: int,
        costs: CheckpointCosts,
        max_checkpoints: int,
        is_repeatable: bool = False,
    ) -> None:
        """`conversation` is the prompt's cached part. The old prompt differs at `n_common`."""
        self._conversation, self._layout, self._costs = conversation, layout, costs
        self._max_checkpoints, self._is_repeatable = max_checkpoints, is_repeatable
        self._n_common, self._start, self._last = n_common, len(conversation.key), layout.length - 1
        self._earlier = max(conversation.checkpoints, default=0)
        self._saved_in_prompt: set[int] = set()
        self._answer_save_seconds = 0.0
        for position in sorted({*layout.turn_starts, *layout.generation_prompt_starts, self._last}):
            conversation.touch(position)

    def plan(self) -> CheckpointPlan:
        """The prompt's checkpoints, at the costs that are known by now.

        Each one ends a batch of the prefill, so those of a repeatable request assume typical costs.
        """
        costs = self._costs.typical() if self._is_repeatable else self._costs
        layout, last, cost = self._layout, self._last, costs.prefill_seconds
        # Without these the next turn would prefill this one again, so they are saved at any cost.
        positions = {*(layout.generation_prompt_starts or [last]), *self._saved_in_prompt} - {0}
        self._add(positions, [self._n_common], len(positions) + 1)
        text_start = max([self._start, *(p for p in layout.turn_starts if p < last - _QUESTION)])
        if last - text_start >= max(_LONG_TEXT, _LONG_TEXT_PASSES * costs.pass_tokens):
            self._add(positions, [last - _QUESTION], len(positions) + 1)

        def affordable(seconds: float) -> float:
            return seconds / cost if cost else self._max_checkpoints

        positions = {position for position in positions if position >= self._start}
        budget = _PREFILL_SHARE * (last - self._start) * costs.token_seconds
        n_boundaries = affordable(max(budget, _UNNOTICED_SECONDS))
        if last and (self._is_repeatable or len(positions) + 1 <= n_boundaries):
            positions.add(last)
        self._add(positions, sorted(layout.turn_starts), n_boundaries)
        if costs.token_seconds and costs.save_seconds:
            cost_in_tokens = cost / costs.token_seconds
            interval = _PROMPT_INTERVAL * ceil(cost_in_tokens / _PERIODIC_SHARE / _PROMPT_INTERVAL)
            self._add(positions, range(interval, last, interval), affordable(budget))
            count = min(int(affordable(budget)) - len(positions), _MAX_NEAR_THE_END)
            distances = _spread(count, cost_in_tokens, min(interval, last - self._start))
            self._add(positions, [last - distance for distance in distances], affordable(budget))
        return CheckpointPlan(frozenset(positions), _STOP_STRING_CHECKPOINTS)

    def is_due(self, position: int, planned: bool, decode_seconds: float) -> bool:
        checkpoints, cost = self._conversation.checkpoints, self._costs.save_seconds
        if position in checkpoints:
            return False
        if position <= self._last:  # an engine's first one is saved early, to measure the cost
            return planned or (not cost and position >= self._start + _MIN_GAP)
        budget = _DECODE_SHARE * decode_seconds
        if planned:  # a stop string may begin here
            return self._answer_save_seconds + cost <= max(budget, _UNNOTICED_SECONDS)
        if self._answer_save_seconds + cost > budget:
            return False
        return position >= max(checkpoints, default=0) + _ANSWER_INTERVAL

    def make_room(self) -> None:
        """Drop checkpoints before one is added."""
        conversation, checkpoints = self._conversation, self._conversation.checkpoints
        # If a client sends an answer back changed, it is near the end. So keep only its last two.
        for old in sorted(p for p in checkpoints if p >= conversation.prompt_length)[:-1]:
            del checkpoints[old]
        while len(checkpoints) >= self._max_checkpoints:
            conversation.evict_checkpoint()

    def record_save(self, position: int, seconds: float) -> None:
        self._costs.record_save(seconds)
        if position > self._last:
            self._answer_save_seconds += seconds
        elif not self._is_repeatable:
            self._saved_in_prompt.add(position)

    def _add(self, positions: set[int], wanted: Sequence[int], limit: float) -> None:
        """Add those of `wanted` that are still to be computed, and not just after another."""
        for position in wanted:
            previous = max([self._earlier, *(p for p in positions if p <= position)])
            if len(positions) + 1 <= limit and position >= max(self._start, previous + _MIN_GAP):
                positions.add(position)


def _spread(count: int, nearest: float, farthest: int) -> list[int]:
    """`count` distances between those two, each the same multiple of the one before.

    Wherever a later prompt differs, it then prefills at most that multiple of what it must.
    """
    nearest = max(nearest, _MIN_GAP)
    if farthest <= nearest:
        return []
    return [int(nearest * (farthest / nearest) ** ((i + 0.5) / count)) for i in range(count)]
