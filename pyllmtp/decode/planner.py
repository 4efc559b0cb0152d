"""Keeps the policy's estimates and its current plan, and learns from each round's record."""

from collections.abc import Sequence
from typing import NamedTuple

from pyllmtp.decode.acceptance import AcceptanceModel
from pyllmtp.decode.costs import CostModel
from pyllmtp.decode.drafter import Proposal
from pyllmtp.decode.policy import MAX_ROUNDS, Estimates, Plan, SourceEstimate, decide
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.draft.source import DraftSource
from pyllmtp.options import MAX_DEPTH

_SHORT_CONTEXT = 2048  # tokens; from here on, attention's share of a round matters
Bucket = tuple[int, int]  # the batch size, and how often the context has doubled since it was short


class RoundRecord(NamedTuple):
    length: int  # that was verified
    verify_seconds: float
    proposals: list[Proposal]
    written: list[list[int]]  # each sequence's new tokens
    rollback_seconds: list[float]


class _Situation:
    """One bucket's costs and plan."""

    def __init__(self, costs: CostModel, n_rounds: int) -> None:
        self.costs, self.n_rounds, self.last_check = costs, n_rounds, n_rounds
        self.plan, self.n_max, self.last_steps = Plan(0, 0), 0, 0
        self.records: list[RoundRecord] = []  # of the rounds under that plan


class Planner:
    learns_costs = True

    def __init__(self, sources: Sequence[DraftSource], max_rollback: int) -> None:
        self._sources, self._max_rollback = sources, max_rollback
        self.acceptance = [AcceptanceModel(source.prior) for source in sources]
        self.cost_states: dict[Bucket, list[float]] = {}
        self._situations: dict[Bucket, _Situation] = {}
        self._last_used, self._n_rounds = [-1] * len(sources), 0
        self._records: list[RoundRecord] = []

    def plan(self, sequences: Sequence[SequenceState]) -> Plan:
        request = sequences[0].request  # a batch has one n_max and one adaptive
        if not (request.adaptive and request.n_max and self._sources):
            self._records = []  # which nothing reads
            return Plan(0, request.n_max if self._sources else 0)
        length = max([len(sequence.tokens) for sequence in sequences])
        bucket = len(sequences), (length // _SHORT_CONTEXT).bit_length()
        if not (now := self._situations.get(bucket)):
            start, n_rounds = self._first_costs(bucket)
            costs = CostModel(self._sources, self._max_rollback, start)
            now = self._situations[bucket] = _Situation(costs, n_rounds)
        if len(now.records) >= now.plan.rounds or now.n_max != request.n_max:
            self._read_records(bucket, now)
            now.n_max = request.n_max
            now.plan = decide(self._estimates(now))
        self._records = now.records
        return now.plan

    def learn(self, record: RoundRecord) -> None:
        """Records are read when their plan ends, since Python is slow after each forward pass."""
        self._records.append(record)

    def _first_costs(self, bucket: Bucket) -> tuple[Sequence[float], int]:
        """The nearest bucket's state, and the rounds of experience that it is worth."""
        if not self.cost_states:
            return (), 0
        near = min(self.cost_states, key=lambda b: (abs(b[0] - bucket[0]), abs(b[1] - bucket[1])))
        return self.cost_states[near], MAX_ROUNDS if near == bucket else 4

    def _read_records(self, bucket: Bucket, now: _Situation) -> None:
        if not (records := now.records):
            return
        for record in records:
            self._n_rounds += 1
            if self.learns_costs:
                self._add_timings(now.costs, record)
            for index, after, drafts, _ in record.proposals:
                self._last_used[index], model = self._n_rounds, self.acceptance[index]
                for (tokens, confidences), written in zip(drafts, record.written, strict=True):
                    if written[: len(after)] == after:
                        model.learn(tokens, confidences, written[len(after) :])
        for model in self.acceptance:
            model.age(len(records))
        if self.learns_costs:
            now.costs.update()
            self.cost_states[bucket] = now.costs.state
        now.records, now.n_rounds = [], now.n_rounds + len(records)
        if now.plan.is_check:
            now.last_check = now.n_rounds
        else:
            now.last_steps = now.plan.steps

    def _add_timings(self, costs: CostModel, record: RoundRecord) -> None:
        costs.add_verify(record.length, record.verify_seconds)
        for index, _, drafts, seconds in record.proposals:
            # After a pause a source first catches up, which says nothing of its steps.
            if seconds is not None and self._last_used[index] == self._n_rounds - 1:
                costs.add_draft(index, len(drafts[0].tokens) or 1, seconds)
        if record.length > self._max_rollback:
            for written, seconds in zip(record.written, record.rollback_seconds, strict=True):
                if 0 < len(written) <= record.length:  # each sequence is decoded again by itself
                    costs.add_replay(len(written) - 1, seconds * len(record.written))

    def _estimates(self, now: _Situation) -> Estimates:
        def estimate(index: int, source: DraftSource) -> SourceEstimate:
            acceptance = self.acceptance[index]
            is_block = source.tokens_per_step > 1  # it costs the same however much is verified
            limit = 0 if source.is_free else MAX_DEPTH if is_block else now.n_max
            return SourceEstimate(
                acceptance.calibration,
                sorted(acceptance.recent),
                min(limit, source.max_tokens),
                stops_early=not (is_block or source.queues_steps),
                idle_rounds=self._n_rounds - self._last_used[index],
            )

        sources = [estimate(index, source) for index, source in enumerate(self._sources)]
        costs, history = now.costs.costs(self.learns_costs), (now.n_rounds, now.last_check)
        return Estimates(
            costs, not self.learns_costs, sources, self._max_rollback, *history, now.last_steps
        )
