"""Drafts never change the text. Logprobs are compared too, so the logits match to the last bit."""

from functools import partial

import pytest

from pyllmtp.llama import kernel_sets
from pyllmtp.llama.lookup import NO_MATCH, Lookup, Match
from tests import conftest
from tests.conftest import PROMPT, clear_of_near_ties, needs_our_kernels
from tests.makers import families, made
from tests.makers.adapter import write_adapter
from tests.makers.granite import write_granite

pytestmark = needs_our_kernels
load = partial(conftest.load, n_threads=2)  # so that a missing barrier shows
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.9, "seed": 3407, "repeat_penalty": 1.1, "presence_penalty": 0.2}


def written(engine, prompt=PROMPT, **request):
    out = engine.generate(prompt, **{"max_tokens": 48, "logprobs": 2, "ignore_eos": True} | request)
    return (out.text, out.token_ids, out.logprobs), out.stats


@pytest.mark.parametrize("model", ["tiny", "tiny-q4_k", "tiny-moe-q4_k", "demo"])
def test_at_every_depth(model):
    with load(model, spec_type="none") as engine:
        plain = [written(engine, **sampling)[0] for sampling in (GREEDY, SEEDED)]
    assert plain[0] != plain[1]
    with load(model) as engine:
        for sampling, expected in zip((GREEDY, SEEDED), plain, strict=True):
            for depth in (0, 1, 2, 3, 4, 7):  # 7 is past a hybrid's snapshots
                got, stats = written(engine, n_max=depth, adaptive=False, **sampling)
                assert got == expected
                assert (0 < stats.accepted < stats.drafted) if depth else not stats.drafted
                assert len(stats.accepted_per_position) == depth
            assert written(engine, **sampling)[0] == expected


@pytest.mark.parametrize("write", [write_granite, families.write_gpt_oss, families.write_gemma2])
def test_a_model_with_no_head_at_every_width(write, monkeypatch):
    """Granite is a real model with experts. gpt-oss has attention sinks, and Gemma 2 a soft cap."""
    with load(made(write), spec_type="ngram") as engine:
        prompt, request = PROMPT * 3, SEEDED | {"max_tokens": 28}
        plain, _ = written(engine, prompt, n_max=0, **request)
        # Drafts of each length up to 6, whose last token is wrong.
        starts = [sum(range(n)) for n in range(1, 7)]
        drafts = [plain[1][at : at + n] for n, at in enumerate(starts, 1)]
        matches = iter(Match([*d[:-1], d[-1] + 1], [64] * len(d)) for d in drafts)
        monkeypatch.setattr(Lookup, "find", lambda *_: next(matches, NO_MATCH))
        drafted, stats = written(engine, prompt, n_max=6, adaptive=False, **request)
    assert drafted == plain
    assert (stats.drafted, stats.accepted) == (21, 15)


@pytest.mark.parametrize("kernels", kernel_sets())
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, {"flash_attn": False}],
    ids=["f16", "q8_0", "no-flash"],
)
def test_at_long_context(kernels, options):
    prompt = list(range(1000, 3030))  # the answer crosses 2048 cells
    with load("tiny-q4_k", n_ctx=4096, kernels=kernels, draft_window=256, **options) as engine:
        plain, _ = written(engine, prompt, n_max=0, **SEEDED)
        drafted, stats = written(engine, prompt, n_max=4, adaptive=False, **SEEDED)
    assert drafted == plain
    assert stats.acceptance_length > 1.5


@pytest.mark.parametrize("kernels", kernel_sets())
def test_with_an_adapter_whose_rank_fills_no_whole_vector(kernels):
    with load(lora=made(write_adapter, rank=6), kernels=kernels) as engine:
        plain, _ = written(engine, n_max=0, **SEEDED)
        drafted, stats = written(engine, n_max=3, adaptive=False, **SEEDED)
    assert drafted == plain and stats.accepted


def test_batch_size_and_threads_do_not_matter():
    results = []
    for options in {}, {"n_ubatch": 32, "n_batch": 96, "n_threads": 1, "n_threads_batch": 2}:
        with load("tiny-moe", **options) as engine:
            results.append(written(engine, list(range(500, 800)), **SEEDED)[0])
    assert results[0] == results[1]


@pytest.mark.parametrize("model", ["tiny", "demo"])
def test_a_long_draft_rejected_at_each_position(model, monkeypatch):
    with load(model, spec_type="ngram", n_max=2) as engine:
        plain, _ = written(engine, n_max=0, **GREEDY)
        for wrong in range(13):
            draft = [token + (i == wrong) for i, token in enumerate(plain[1][:12])]
            matches = iter([Match(draft, [64] * 12)])
            monkeypatch.setattr(Lookup, "find", lambda *_, m=matches: next(m, NO_MATCH))
            got, stats = written(engine, n_max=12, adaptive=False, **GREEDY)
            assert got == plain
            assert (stats.drafted, stats.accepted) == (12, wrong)


@pytest.mark.parametrize("kernels", kernel_sets())
@pytest.mark.parametrize("model", ["tiny", "tiny-moe-q4_k"])
@pytest.mark.parametrize("spec_type", ["auto", "none"])
def test_our_kernels_compute_what_ggml_does(kernels, model, spec_type):
    """The whole graph, with the copies of recurrent state that we bypass."""
    results, prompt = [], None
    for name in "stock", kernels:
        with load(model, kernels=name, spec_type=spec_type, adaptive=False, n_ubatch=32) as engine:
            prompt = prompt or clear_of_near_ties(engine, PROMPT * 4, min_tokens=6)
            results.append(
                written(engine, prompt, max_tokens=6, cache_prompt=False, **GREEDY)[0][2]
            )
    for stock, ours in zip(*results, strict=True):
        assert ours.token_id == stock.token_id
        assert ours.logprob == pytest.approx(stock.logprob, abs=0.25)
