"""The share of next tokens that the head's vocabulary holds, on real text in Qwen's tokens."""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from pyllmtp import Engine
from pyllmtp.draft.vocabulary import CAPACITY, MIN_COMMON, DraftVocabulary, common_tokens
from tests.benchmarks.recorded import judge
from tests.makers import synthetic

FORTUNES = Path("/usr/share/games/fortunes")  # Debian's fortunes, fortunes-zh and fortunes-ru
TEXTS = {
    "English": FORTUNES / "literature",
    "Chinese": FORTUNES / "chinese",
    "Russian": FORTUNES / "ru/knowledge",
    "code": Path(argparse.__file__),
}
# The output matrix's share of the bytes that a token reads, with Q6_K for it and Q4_K for the rest.
OUTPUT_SHARES, N_VOCAB = {"4b": 0.21, "27b": 0.07}, 248_320
PROMPT, ANSWER = 200, 1000


@pytest.mark.parametrize("language", TEXTS)
@pytest.mark.parametrize("shape", OUTPUT_SHARES)
def test_share_held(benchmark, language, shape):
    if not TEXTS[language].exists():
        pytest.skip("install the packages fortunes, fortunes-zh and fortunes-ru")
    text = re.sub(r"\x1b\[[\d;]*m", "", TEXTS[language].read_text("utf-8")[:200_000])
    with Engine(synthetic(), n_ctx=256) as engine:
        tokens = engine.tokenize(text)[: 10 * (PROMPT + ANSWER)]
    tolerance = 2 * OUTPUT_SHARES[shape]
    common = benchmark.extra_info["common tokens"] = common_tokens(N_VOCAB, OUTPUT_SHARES[shape])
    rows = SimpleNamespace(common=common, capacity=CAPACITY, put=lambda *_: 0, clear=lambda: 0)

    def shares(keep):
        vocabulary, held, whole, scored = DraftVocabulary(rows, tolerance), 0, 0, 0
        for start in range(0, len(tokens), PROMPT + ANSWER):
            if not keep:
                vocabulary.forget()
            vocabulary.learn(tokens[start : start + PROMPT])
            for token in tokens[start + PROMPT : start + PROMPT + ANSWER]:
                is_held = token < common or token in vocabulary._places
                held, whole = held + is_held, whole + vocabulary.too_narrow
                scored += is_held or vocabulary.too_narrow
                vocabulary.follow([token])
        counts = {"trimmed": held, "on the whole head": whole, "in all": scored}
        return {name: f"{count / (10 * ANSWER):.1%}" for name, count in counts.items()}

    benchmark.extra_info["fixed list"] = f"{sum(t < MIN_COMMON for t in tokens) / len(tokens):.1%}"
    benchmark.extra_info["first request"] = first = shares(keep=False)
    benchmark.extra_info["ten requests"] = benchmark.pedantic(shares, args=[True])
    judge(benchmark, float(first["in all"].rstrip("%")), at_least=75, tolerance=1.01)
