import json
from pathlib import Path

import pytest

from pyllmtp.models.demo import HEAD
from tests.conftest import user

# None of these is among the openings of the training conversations.
QUESTIONS = [
    "Why do onions make people cry?",
    "Describe how a canal lock lifts a boat.",
    "My sourdough starter smells of acetone. What should I do?",
    "Write a short story about a cartographer who is afraid of the sea.",
    "Draft a polite note asking a neighbour to trim a hedge.",
    "Write a Python function that merges overlapping intervals.",
    "Write a bash script that renames every .jpeg file in a folder to .jpg.",
    "Explain the offside rule to a child.",
    "What were the causes of the Peloponnesian War?",
    "Plan a rainy weekend in Lisbon.",
]


def test_logits_match_transformers(demo):
    """The reference is float32; the converted weights are Q8_0."""
    for case in json.loads(Path(__file__).with_name("smollm2_logprobs.json").read_bytes()):
        assert demo.tokenize(case["text"]) == case["tokens"]
        top = demo.generate(case["text"], max_tokens=1, logprobs=20).logprobs[0].top
        for token, logprob in case["top"]:
            assert top[token] == pytest.approx(logprob, abs=0.3)


def test_the_head_is_small_and_guesses_a_third_of_new_text(demo):
    request = {"max_tokens": 128, "temperature": 0, "n_max": 1, "adaptive": False}
    runs = [demo.chat([user(question)], **request).stats for question in QUESTIONS]
    share = sum(stats.accepted for stats in runs) / sum(stats.drafted for stats in runs)
    print(f"First drafts accepted: {share:.1%}")
    assert share >= 0.35
    assert HEAD.stat().st_size < 6e6
