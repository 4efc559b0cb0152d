"""The real round, planner and drafter, on a simulated machine with a simulated clock."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from unittest import mock

from pyllmtp.cache.checkpoints import PromptLayout
from pyllmtp.decode.drafter import Drafter
from pyllmtp.decode.output import OutputQueue
from pyllmtp.decode.planner import Planner
from pyllmtp.decode.request import Request
from pyllmtp.decode.round import run_round
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.draft.lookup import _CONFIDENCE, MATCH_PRIOR
from pyllmtp.draft.source import Draft, DraftSource

LIMIT = 4  # n_max, and the snapshots of a recurrent state
RIGHT, WRONG = 1, 2  # the model always writes the first


@dataclass
class Backend:
    """Costs in plain rounds: of each draft token verified, of a step, and after a new length."""

    per_draft: float
    head_step: float
    first_draft: float = 0.0
    after_change: tuple[float, float] = (0.01, 0.0)
    knee: float = 0.0  # the extra cost of the last draft
    save: float = 0.0  # of the recurrent state, before a draft longer than LIMIT
    restore: float = 0.0
    wait: float | None = None  # for the head's steps, if they are queued

    def verify(self, length):
        steps = self.first_draft * bool(length) + self.knee * (length >= LIMIT)
        return 1 + self.per_draft * length + steps + self.save * (length > LIMIT)

    def draft(self, length):
        return length * self.head_step + bool(length) * (self.wait or 0)

    def best_fixed_rate(self, acceptance):
        tokens = accumulate(accumulate([1] + [acceptance] * LIMIT, mul))
        return max(t / (self.verify(k) + self.draft(k)) for k, t in enumerate(tokens))


BACKENDS = {
    "cpu": Backend(0.08, 0.06),
    "cpu out of registers": Backend(0.14, 0.04, knee=0.3),
    "gpu with graph capture": Backend(0.03, 0.08, after_change=(0.5, 0.9)),
    "gpu with queued steps": Backend(0.03, 0.04, wait=0.15),
    "slow queued steps": Backend(0.1, 0.25, wait=0.05),
    "experts in host memory": Backend(0.45, 0.05),
    "slow verification": Backend(0.4, 0.1, first_draft=1.5),
}


class Head(DraftSource):
    """Its chances are spread around `acceptance`. Unless it is honest, it is always sure."""

    name = "head"
    acceptance, is_honest, step_cost = 0.0, True, None

    def __init__(self, machine):
        self.machine = machine

    @property
    def queues_steps(self):
        return self.machine.backend.wait is not None

    def propose(self, sequences, limit):
        machine, tokens = self.machine, self.tokens(sequences[0])
        while True:
            size = limit if self.queues_steps else self.tokens_per_step
            machine.spend(self.step_cost or machine.backend.draft(size))
            step = [next(tokens) for _ in range(size)]
            yield [Draft([RIGHT if hit else WRONG for hit, _ in step], [c for _, c in step])]

    def tokens(self, sequence):
        """For each: whether it is right, and its confidence."""
        rng = self.machine.rng
        while True:
            chance = rng.betavariate(4 * self.acceptance, 4 * (1 - self.acceptance))
            yield rng.random() < chance, chance if self.is_honest else 0.9


class Lookup(DraftSource):
    """It always has a long match, whose tokens are right with the chance `copying`."""

    name, is_free, prior, copying = "lookup", True, MATCH_PRIOR, 0.0

    def __init__(self, machine):
        self.rng = machine.rng

    def propose(self, sequences, limit):
        if self.copying:
            tokens = [RIGHT if self.rng.random() < self.copying else WRONG for _ in range(15)]
            yield [Draft(tokens, _CONFIDENCE[20:35])]


class Machine:
    """It is the model, the sampler, the detokenizer and the clock."""

    partial_stop_match = False

    def __init__(self, seed=0, sources=(Head, Lookup)):
        self.rng, self.backend = random.Random(seed), BACKENDS["cpu"]
        self.sources = [kind(self) for kind in sources]
        self.planner, self.drafter = Planner(self.sources, LIMIT), Drafter(self.sources, 0)
        self.lengths = [-1, -1]  # of each verify
        self.speed, self.clock, self.cost = 0.02, 0.0, 0.0

    def run(self, backend, acceptance, rounds, honest=True, copying=0.0, context=0):
        """Tokens for each plain round's time."""
        self.backend, head, lookup = backend, self.sources[0], self.sources[-1]
        head.acceptance, head.is_honest, lookup.copying = acceptance, honest, copying
        tokens, start, end = 0, self.cost, len(self.lengths) + rounds
        while len(self.lengths) < end:
            tokens += self.answer(1900, context, end)
        return tokens / (self.cost - start)

    def answer(self, n_tokens, context=0, last_round=None):
        prompt = [0] * (context + 1)
        layout, end = PromptLayout(len(prompt)), len(prompt) + n_tokens
        request = Request(prompt, layout, end, self, self, LIMIT, adaptive=True)
        sequence = SequenceState(request, OutputQueue(request.new_stats()))
        self.drafter.begin(sequence)
        planner = self.planner_for(sequence)
        with (
            mock.patch("pyllmtp.decode.round.perf_counter", self.now),
            mock.patch("pyllmtp.decode.drafter.perf_counter", self.now),
        ):
            while not sequence.finish_reason and len(self.lengths) != last_round:
                self.speed *= self.rng.lognormvariate(0, 0.01)  # the machine drifts
                assert not run_round(planner, self.drafter, self, [sequence])
        return sequence.stats.completion_tokens

    def planner_for(self, sequence):
        return self.planner

    def now(self):
        return self.clock

    def spend(self, cost):
        self.cost += cost
        self.clock += self.seconds(cost)

    def seconds(self, cost):
        hiccup = 3 if self.rng.random() < 0.01 else 1
        return cost * self.speed * hiccup * self.rng.lognormvariate(0, 0.04)

    def verify(self, sequences, drafts):
        (before, last), length = self.lengths[-2:], len(drafts[0])
        changes = last != length, before != length == last
        self.spend(self.backend.verify(length) + sum(map(mul, changes, self.backend.after_change)))
        self.lengths.append(length)
        self.start = len(sequences[0].tokens)
        return [(None, self)]

    def roll_back(self, sequence):
        n_accepted, backend = len(sequence.tokens) - self.start - 1, self.backend
        if max(LIMIT, n_accepted) < self.lengths[-1]:
            self.spend(backend.restore + replace(backend, save=0).verify(n_accepted))

    def sample(self, logits, position, row):
        return RIGHT

    def push(self, token):
        return False

    def part(self, start, stop):
        return self
