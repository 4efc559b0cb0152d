"""A draft source that is written here, and works with no change to the package."""

from itertools import pairwise

import numpy as np
import pytest

from pyllmtp import InvalidOptionError
from pyllmtp.draft.defaults import DEFAULT_SOURCES
from pyllmtp.draft.source import Draft, DraftSource
from tests.conftest import PROMPT, assert_same_until_a_near_tie, load
from tests.load.test_plan import plan_for
from tests.makers import synthetic

REQUEST = {"max_tokens": 200, "temperature": 0, "ignore_eos": True, "logprobs": 2}
TABLE_BYTES = 50 << 20


class Bigrams(DraftSource):
    """Drafts whichever token last followed the current one, in blocks of `tokens_per_step`."""

    name = "bigrams"

    def __init__(self, tokens_per_step, is_free):
        self.tokens_per_step, self.is_free = tokens_per_step, is_free
        self.successors = {}

    def propose(self, sequences, limit):
        newest = [sequence.tokens[-1] for sequence in sequences]
        while True:
            step = [self._block(token) for token in newest]
            yield step
            newest = [draft.tokens[-1] for draft in step]

    def _block(self, token):
        draft = Draft([], [])
        for _ in range(self.tokens_per_step):
            draft.confidences.append(float(token in self.successors))
            draft.tokens.append(token := self.successors.get(token, token))
        return draft

    def observe(self, sequence, new_tokens, hidden):
        recent = sequence.tokens[-len(new_tokens) - 1 :]
        self.successors.update(pairwise(recent))

    @property
    def state_id(self):
        return "bigrams 1"

    def save(self, slot):
        return {"pairs": np.array([*self.successors.items()])}

    def restore(self, slot, state):
        self.successors.update(state["pairs"].tolist() if state else [])

    def memory(self):
        return {"CPU": TABLE_BYTES}


def with_bigrams(tokens_per_step=1, is_free=False):
    return {"draft_sources": [*DEFAULT_SOURCES, lambda setup: Bigrams(tokens_per_step, is_free)]}


@pytest.mark.parametrize(
    ("tokens_per_step", "is_free"), [(1, False), (3, False), (5, True)], ids=str
)
def test_it_drafts_under_the_policy_and_is_saved_with_a_session(tmp_path, tokens_per_step, is_free):
    options = with_bigrams(tokens_per_step, is_free)
    # The text never repeats, and a session does not hold lookup's index. So on this model, which
    # has no head, every accepted token below comes from the table that the session restored.
    with load("headless", **options) as engine:
        first = engine.generate(PROMPT, **REQUEST)
        engine.save_session(tmp_path / "session")
    with load("headless", **options) as engine:
        engine.load_session(tmp_path / "session")
        again = engine.generate(PROMPT, **REQUEST)
    assert first.stats.accepted == 0
    assert again.stats.accepted > 50
    assert_same_until_a_near_tie(again, first)


def test_it_counts_in_the_plan():
    without, with_it = (plan_for(synthetic(), n_ctx=1024, **o) for o in ({}, with_bigrams()))
    assert with_it.memory["CPU"].total() == without.memory["CPU"].total() + TABLE_BYTES


def test_the_list_is_one_engines_alone():
    with load(draft_sources=[]) as without, load() as usual:
        drafted = [e.generate(PROMPT, max_tokens=20).stats.drafted for e in (without, usual)]
    assert drafted[0] == 0 < drafted[1]


@pytest.mark.parametrize("given", [[Bigrams(1, True)], [lambda setup: Bigrams], "head"])
def test_a_list_that_is_not_of_loaders(given):
    with pytest.raises(InvalidOptionError, match="draft_sources"):
        load(draft_sources=given)
