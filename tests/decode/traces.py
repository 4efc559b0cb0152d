"""Replays real drafters' confidences and hits. As a script, it prints the manual's table."""

import json
from pathlib import Path
from statistics import fmean

from pyllmtp.decode.costs import CostModel
from pyllmtp.decode.repeatable import RepeatablePlanners
from tests.decode.simulation import LIMIT, Backend, Head, Machine

RECORDED = json.loads(Path(__file__).with_name("recorded_drafts.json").read_bytes())
# By name, a list of answers. Each position of one has its draft's right tokens and confidences.
TRACES = {
    name: [
        [
            (int(e[0]), [int(e[i : i + 2]) / 100 for i in range(1, len(e), 2)])
            for e in answer.split()
        ]
        for answer in answers
    ]
    for name, answers in RECORDED.items()
}
CURVES = {
    "CPU": Backend(0.15, 0.1),
    "CPU, experts": Backend(0.45, 0.05),
    "GPU": Backend(0.03, 0.06, wait=0.05, after_change=(0.1, 0.0)),
}


class RecordedHead(Head):
    answer = ()

    def tokens(self, sequence):
        n_right, confidences = self.answer[len(sequence.tokens) - 1]
        return ((i < n_right, confidence) for i, confidence in enumerate(confidences))


class SeededMachine(Machine):
    """Its requests are repeatable. Their table comes from six noisy rounds at each length."""

    planners = None

    def planner_for(self, sequence):
        if not self.planners:
            costs, spent = CostModel(self.sources, LIMIT), self.cost
            for length in [length for length in [0, 2, 4, 1, 3] * 2 for _ in range(3)]:
                started = self.clock
                self.verify([sequence], [[0] * length])
                costs.add_verify(length, self.clock - started)
                if length:
                    costs.add_draft(0, length, self.seconds(self.backend.draft(length)))
            costs.update()
            self.planners = RepeatablePlanners(self.sources, LIMIT, lambda *_: costs.state)
            self.cost = spent
        return self.planners.planner_for(sequence)


def cost_of_the_policy(trace, backend, machine):
    """Of the second time through the answers, as in an engine that has been in use."""
    machine.backend = backend
    for _ in range(2):
        start = machine.cost
        for machine.sources[0].answer in trace:
            machine.answer(len(machine.sources[0].answer))
    return machine.cost - start


def least_cost(trace, backend, depths):
    """If each round takes whichever of `depths` turns out best. A change of length is free."""
    total = 0
    for answer in trace:
        to_the_end = [0.0]  # from each position, the last first
        for n_right, _ in reversed(answer):
            options = {min(depth, len(to_the_end) - 1) for depth in depths}
            costs = (
                backend.verify(k) + backend.draft(k) + to_the_end[-1 - min(k, n_right)]
                for k in options
            )
            to_the_end.append(min(costs))
        total += to_the_end[-1]
    return total


def shares(trace, backend, kind=Machine):
    """The policy's speed over the best fixed depth's, and over an oracle's."""
    cost = fmean(cost_of_the_policy(trace, backend, kind(s, [RecordedHead])) for s in range(3))
    fixed = min(least_cost(trace, backend, [depth]) for depth in range(LIMIT + 1))
    return fixed / cost, least_cost(trace, backend, range(LIMIT + 1)) / cost


if __name__ == "__main__":
    for name, trace in TRACES.items():
        cells = (
            "{:.2f}, {:.2f}, {:.2f}".format(*shares(trace, b), shares(trace, b, SeededMachine)[0])
            for b in CURVES.values()
        )
        print(f"| {name} | {' | '.join(cells)} |")
