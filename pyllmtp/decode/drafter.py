"""Carries out a plan: runs the draft sources, and picks what each sequence verifies."""

from collections.abc import Sequence
from itertools import zip_longest
from time import perf_counter
from typing import NamedTuple

from pyllmtp.decode.policy import Plan
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.draft.source import Draft, DraftSource, join_steps
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.llama.hidden import HiddenRows


class Proposal(NamedTuple):
    """What one source drafted in a round. The round's tokens judge it, verified or not."""

    source: int
    after: list[int]  # another source's draft that it follows
    drafts: list[Draft]  # for each sequence
    seconds: float | None  # unless the source is free


class Candidate(NamedTuple):
    """A draft for one sequence."""

    tokens: list[int]
    sources: list[str]  # the name of each token's
    reach: list[float]  # each token's chance that it and all before it are accepted


_NOTHING = Candidate([], [], [])
_MIN_REACH = 0.15  # a free draft is read no further, since the rest is better left to a later round


class Drafter:
    def __init__(
        self, sources: Sequence[DraftSource], p_min: float, max_outputs: int = MAX_DRAFT_TOKENS + 1
    ) -> None:
        """One pass verifies at most `max_outputs` tokens, of all its sequences together."""
        self._sources, self._p_min, self._max_outputs = sources, p_min, max_outputs
        # By slot: the indices of the free sources that serve its request, and all that observe it.
        self._free: dict[int, list[int]] = {}
        self._observers: dict[int, list[DraftSource]] = {}

    def begin(self, sequence: SequenceState) -> None:
        for source in self._sources:
            source.begin(sequence)
        serving = [s for s in self._sources if not s.is_free or s.serves(sequence.request)]
        self._observers[sequence.slot] = serving
        self._free[sequence.slot] = [self._sources.index(s) for s in serving if s.is_free]

    def prefill(self, sequence: SequenceState, hidden: HiddenRows) -> None:
        for source in self._sources:
            source.prefill(sequence, hidden)

    def observe(self, sequence: SequenceState, new_tokens: list[int], hidden: HiddenRows) -> None:
        for source in self._observers[sequence.slot]:
            source.observe(sequence, new_tokens, hidden)

    def draft(
        self, plan: Plan, sequences: list[SequenceState]
    ) -> tuple[int, list[Candidate], list[Proposal]]:
        """The length to verify, each sequence's draft, and all that the sources proposed."""
        size, sources, first = len(sequences), self._sources, sequences[0]
        room = min(MAX_DRAFT_TOKENS, self._max_outputs // size - 1)
        for sequence in sequences:
            room = min(room, sequence.room - 1)  # the model adds a token of its own
        best, proposals = [_NOTHING] * size, list[Proposal]()
        if not (room and plan.prices):
            self._take(plan, self._run(plan, sequences, room), best, proposals)
            return max([len(each.tokens) for each in best]), best, proposals

        free = self._free[first.slot] if size == 1 else sorted(set().union(*self._free.values()))
        for index in free:
            if drafts := sources[index].draft(sequences, min(room, sources[index].max_tokens)):
                self._take(plan, Proposal(index, [], drafts, None), best, proposals)
        is_free = _NOTHING not in best and all(plan.best_length(c.reach, True)[1] for c in best)
        if not is_free:
            self._take(plan, self._run(plan, sequences, room), best, proposals)
        if size > 1:  # a batch is verified at one length
            columns = zip_longest(*[each.reach for each in best], fillvalue=0.0)
            return plan.best_length([sum(c) / size for c in columns], is_free)[0], best, proposals

        for index in free if plan.steps else ():
            source, (tokens, names, _) = sources[index], best[0]
            if source.continues_drafts and names and names[-1] == sources[plan.source].name:
                limit = min(room - len(tokens), source.max_tokens)
                drafts = join_steps(source.propose_after(first, tokens, limit), limit)
                self._take(plan, Proposal(index, tokens, drafts, None), best, proposals)
        return plan.best_length(best[0].reach, is_free)[0], best, proposals

    def _run(self, plan: Plan, sequences: list[SequenceState], room: int) -> Proposal:
        """The plan's own source."""
        if not (limit := min(plan.steps, room)):
            return Proposal(plan.source, [], [], None)
        source, started = self._sources[plan.source], perf_counter()
        p_min = 0.0 if source.is_free else self._p_min
        drafts = source.draft(
            sequences, min(limit, source.max_tokens), max(plan.min_confidence, p_min)
        )
        seconds = perf_counter() - started
        for tokens, confidences in drafts if p_min else ():
            n_sure = next((i for i, c in enumerate(confidences) if c < p_min), limit)
            del tokens[n_sure:], confidences[n_sure:]
        return Proposal(plan.source, [], drafts, seconds)

    def _take(
        self, plan: Plan, proposal: Proposal, best: list[Candidate], proposals: list[Proposal]
    ) -> None:
        """Record a proposal, and give each sequence its draft if that promises more."""
        index, after, drafts, seconds = proposal
        if drafts:
            proposals.append(proposal)
        for i, (tokens, confidences) in enumerate(drafts):
            old, names, reach = best[i], [self._sources[index].name] * len(tokens), []
            if plan.prices:
                start, least = old.reach[-1] if after else 1.0, _MIN_REACH * (seconds is None)
                reach = plan.calibrations[index].reach(confidences, start, least)
            if after:
                best[i] = Candidate(after + tokens, old.sources + names, old.reach + reach)
            elif old is _NOTHING or sum(reach) > sum(old.reach):
                best[i] = Candidate(tokens, names, reach)
