"""Carries out a plan: runs the draft sources, and picks what each sequence verifies."""

from collections.abc import Sequence
from itertools import zip_longest
from time import perf_counter
from typing import NamedTuple

from pyllmtp.decode.policy import Plan
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.draft.source import Draft, DraftSource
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
        self._free: dict[int, list[int]] = {}  # by slot, the free sources that serve its request

    def begin(self, sequence: SequenceState) -> None:
        for source in self._sources:
            source.begin(sequence)
        request, sources = sequence.request, enumerate(self._sources)
        self._free[sequence.slot] = [i for i, s in sources if s.is_free and s.serves(request)]

    def prefill(self, sequence: SequenceState, hidden: HiddenRows) -> None:
        for source in self._sources:
            source.prefill(sequence, hidden)

    def observe(self, sequence: SequenceState, new_tokens: list[int], hidden: HiddenRows) -> None:
        for source in self._sources:
            source.observe(sequence, new_tokens, hidden)

    def draft(
        self, plan: Plan, sequences: list[SequenceState]
    ) -> tuple[int, list[Candidate], list[Proposal]]:
        """The length to verify, each sequence's draft, and all that the sources proposed."""
        size, proposals = len(sequences), list[Proposal]()
        best, free = [_NOTHING] * size, self._free[sequences[0].slot]
        room = min(MAX_DRAFT_TOKENS, self._max_outputs // size - 1)
        for sequence in sequences:
            room = min(room, sequence.room - 1)  # the model adds a token of its own

        def offer(index: int, limit: int, first: Candidate = _NOTHING) -> None:
            """A sequence takes this source's draft, after `first`, if that promises more."""
            if proposal := self._run(index, sequences, limit, plan.min_confidence, first.tokens):
                proposals.append(proposal)
                for i, draft in enumerate(proposal.drafts):
                    candidate = self._candidate(plan, index, first, draft)
                    if sum(candidate.reach) >= sum(best[i].reach):
                        best[i] = candidate

        if not (room and plan.prices):
            offer(plan.source, min(room, plan.steps))
            return max([len(each.tokens) for each in best]), best, proposals
        for index in free if size == 1 else sorted(set().union(*self._free.values())):
            offer(index, room)
        is_free = _NOTHING not in best and all(plan.best_length(c.reach, True)[1] for c in best)
        if not is_free:
            offer(plan.source, min(room, plan.steps))
        if size > 1:  # a batch is verified at one length
            columns = zip_longest(*[each.reach for each in best], fillvalue=0.0)
            return plan.best_length([sum(c) / size for c in columns], is_free)[0], best, proposals

        length = plan.best_length((first := best[0]).reach, is_free)[0]
        if 0 < length == len(first.tokens) < room:  # all of it pays, so another source may go on
            limit = min(room - length, plan.steps if is_free else room)
            for index in (
                [plan.source] * (first.reach[-1] > plan.continue_above) if is_free else free
            ):
                source = self._sources[index]
                if source.continues_drafts and source.name != first.sources[0]:
                    offer(index, limit, first)
            if best[0] is not first:
                length = plan.best_length(best[0].reach, is_free)[0]
        return length, best, proposals

    def _run(
        self, index: int, sequences: list[SequenceState], limit: int, least: float, after: list[int]
    ) -> Proposal | None:
        if not limit:
            return None
        source = self._sources[index]
        limit = min(limit, source.max_tokens)
        if source.is_free:
            drafts = source.draft(sequences, limit, 0.0, after)
            return Proposal(index, after, drafts, None) if any(d.tokens for d in drafts) else None
        if after:
            sequences[0].request.sampler.follow_draft(after, len(sequences[0].tokens))
        started = perf_counter()
        drafts = source.draft(sequences, limit, max(least, self._p_min), after)
        seconds = perf_counter() - started
        for tokens, confidences in drafts if self._p_min else ():
            n_sure = next((i for i, c in enumerate(confidences) if c < self._p_min), limit)
            del tokens[n_sure:], confidences[n_sure:]
        return Proposal(index, after, drafts, seconds) if drafts else None

    def _candidate(self, plan: Plan, index: int, first: Candidate, draft: Draft) -> Candidate:
        source, (tokens, confidences) = self._sources[index], draft
        names = [source.name] * len(tokens)
        if not plan.prices:
            return Candidate(tokens, names, [])
        own, continuing = plan.calibrations[index]
        least = _MIN_REACH if source.is_free else 0.0
        if not first.tokens:
            return Candidate(tokens, names, own.reach(confidences, 1.0, least))
        reach = continuing.reach(confidences, first.reach[-1], least)
        return Candidate(first.tokens + tokens, first.sources + names, first.reach + reach)
