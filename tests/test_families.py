"""Every way in which the pinned llama.cpp runs MTP."""

import pytest

from pyllmtp import MTPUnavailableError
from tests.conftest import FAMILIES, PROMPT, load, needs_our_kernels
from tests.makers import synthetic
from tests.test_parity import assert_parity
from tests.test_same_text import SEEDED, written


@pytest.mark.parametrize("family", FAMILIES)
def test_parity(family):
    model, head = FAMILIES[family]()
    assert_parity(model, 3, ["-md", head] if head else [], family == "qwen3next", draft_model=head)


@needs_our_kernels
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_text_at_every_depth(family):
    model, head = FAMILIES[family]()
    prompt = list(range(300, 1050))  # the answer wraps around a sliding window's 256 cells
    with load(model, draft_model=head, draft_window=64, n_ubatch=64, n_threads=2) as engine:
        plain, _ = written(engine, prompt, n_max=0, **SEEDED)
        for depth in 1, 2, 6:
            drafted, stats = written(engine, prompt, n_max=depth, adaptive=False, **SEEDED)
            assert drafted == plain
            assert stats.acceptance_length > 1.25
        assert written(engine, prompt, **SEEDED)[0] == plain


def test_an_unknown_architecture_takes_the_safe_path(monkeypatch):
    request = {"max_tokens": 64, "temperature": 0, "adaptive": False}
    with load() as engine:
        known = engine.generate(PROMPT, **request)
    monkeypatch.setattr("pyllmtp.draft.head_loader._MERGES_CATCH_UP", set())
    with load() as engine:
        assert engine._loaded.resources.draft_sources[0]._max_left == 1
        unknown = engine.generate(PROMPT, **request)
    assert unknown.token_ids == known.token_ids
    assert unknown.stats.accepted_per_position == known.stats.accepted_per_position


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (lambda: synthetic(heads=0), "no MTP layer"),
        (lambda: synthetic("tiny-moe"), "a qwen35moe head"),
        (lambda: FAMILIES["gemma4"]()[1], "gemma4-assistant head"),
    ],
)
def test_another_models_head(head, cause):
    with pytest.raises(MTPUnavailableError, match=cause):
        load(draft_model=head(), spec_type="draft-mtp")
