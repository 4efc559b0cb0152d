"""Print what real drafters propose at each token of answers: tests/decode/recorded_drafts.json.

The text does not depend on the drafts, so any policy can be replayed against this.
"""

import json

from pyllmtp import Engine
from pyllmtp.draft.drafter_loader import load_drafter
from pyllmtp.draft.head_loader import load_head
from pyllmtp.draft.source import Draft
from tests.benchmarks.harness import smollm2
from tests.benchmarks.small_model_bench import QUESTIONS
from tests.conftest import user

DEPTH, MAX_TOKENS = 4, 160
WORK = {"chat, greedy": ("chat", 0), "chat, sampled": ("chat", 0.7), "code, greedy": ("code", 0)}


def entry(draft, written):
    """How many tokens were right, and then each confidence as two digits."""
    n_right = [*map(int.__eq__, draft.tokens, written), False].index(False)
    return f"{n_right}{''.join(f'{min(99, int(100 * c)):02}' for c in draft.confidences)}"


def record(model, load, **options):
    drafts = []

    def load_recording(setup):
        def draft(sequences, limit, *_):
            drafts.extend(real(sequences, limit))
            return [Draft([], [])]  # so that each round writes one token

        real = (source := load(setup)).draft
        source.draft = draft
        return source

    def answer(question, temperature):
        drafts.clear()
        request = {"temperature": temperature, "seed": 1, "n_max": DEPTH, "adaptive": False}
        tokens = engine.chat([user(question)], max_tokens=MAX_TOKENS, **request).token_ids
        return " ".join(entry(d, tokens[i:]) for i, d in enumerate(drafts[: len(tokens) - DEPTH]))

    with Engine(model, n_ctx=512, draft_sources=[load_recording], **options) as engine:
        return {
            name: [answer(question, temperature) for question in QUESTIONS[kind]]
            for name, (kind, temperature) in WORK.items()
        }


if __name__ == "__main__":
    pair = record(smollm2("1.7B"), load_drafter, draft_model=smollm2("135M"))
    recordings = {"demo head": record("demo", load_head), "SmolLM2 pair": pair}
    print(json.dumps({f"{a}, {b}": r[b] for a, r in recordings.items() for b in r}, indent=0))
