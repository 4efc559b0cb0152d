"""What a checkpoint costs here, measured as checkpoints are saved and prompts are prefilled."""

from collections import deque
from statistics import median_low
from typing import Self

MIN_BATCH = 32  # tokens; a smaller batch says little about the speed of prefill
_N_TIMINGS = 5


class CheckpointCosts:
    """Each figure is 0 until it has been measured."""

    def __init__(self, pass_tokens: int = MIN_BATCH) -> None:
        """Until it is measured, a pass is taken to cost as much as `pass_tokens` more tokens."""
        self.pass_tokens = pass_tokens
        self.save_seconds = 0.0
        self.token_seconds = 0.0  # to prefill one token, in the most efficient batch so far
        self._pass_seconds = 0.0
        self._largest_batch = 0
        self._saves: deque[float] = deque(maxlen=_N_TIMINGS)
        self._passes: deque[float] = deque(maxlen=_N_TIMINGS)

    def typical(self) -> Self:
        """A guess for a large model on a GPU."""
        costs = type(self)(self.pass_tokens)
        costs.save_seconds, costs.token_seconds = 0.02, 0.001
        return costs

    @property
    def prefill_seconds(self) -> float:
        """The cost of a checkpoint in a prompt: the save, and the pass that it splits off."""
        pass_seconds = self._pass_seconds if self._passes else self.pass_tokens * self.token_seconds
        return self.save_seconds + pass_seconds

    def record_save(self, seconds: float) -> None:
        self._saves.append(seconds)
        self.save_seconds = median_low(self._saves)

    def record_prefill(self, n_tokens: int, seconds: float) -> None:
        if n_tokens < MIN_BATCH:
            return
        # What a small batch takes beyond its tokens is the fixed cost of a pass. That is large
        # where each pass uploads experts to a GPU.
        if 4 * n_tokens <= self._largest_batch:
            self._passes.append(max(0.0, seconds - n_tokens * self.token_seconds))
            self._pass_seconds = median_low(self._passes)
        self.token_seconds = min(seconds / n_tokens, self.token_seconds or seconds)
        self._largest_batch = max(self._largest_batch, n_tokens)
