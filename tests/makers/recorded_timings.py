"""Print this machine's times of verifies and head steps: tests/decode/recorded_timings.json.

The depths take turns within one answer, so the Nth time of each was taken at about one moment.
"""

import itertools
import json

import pytest

from pyllmtp import Engine
from pyllmtp.decode.planner import Planner
from pyllmtp.decode.policy import Plan
from pyllmtp.load.machine import hardware
from tests.makers import synthetic

MODELS = ("0.8b", "q8_0"), ("4b", "q4_k"), ("a3b", "q4_k")
DEPTHS, N_TIMES = range(5), 60
N_COLD = 10  # left out, since the weights are still being read from disk


def record(model):
    """In tenths of a millisecond."""
    verifies, steps, depths = [[] for _ in DEPTHS], [], itertools.cycle(DEPTHS)

    def learn(_planner, record):
        verifies[record.length].append(record.verify_seconds)
        steps.extend(proposal.seconds / record.length for proposal in record.proposals)

    with pytest.MonkeyPatch.context() as patch, Engine(model, n_ctx=2048) as engine:
        patch.setattr(Planner, "plan", lambda *_: Plan(0, next(depths)))
        patch.setattr(Planner, "learn", learn)
        for _ in engine.stream([1000] * 8, adaptive=False, temperature=0, ignore_eos=True):
            if len(verifies[-1]) >= N_COLD + N_TIMES:
                break
    *verifies, steps = (
        [round(1e4 * t) for t in ts[N_COLD:][:N_TIMES]] for ts in [*verifies, steps]
    )
    return {"verifies": verifies, "steps": steps}


if __name__ == "__main__":
    recordings = {" ".join(model): record(synthetic(*model)) for model in MODELS}
    print(json.dumps({"machine": hardware(), "synthetic models": recordings}))
