import pytest

from pyllmtp.llama.context import Context
from pyllmtp.llama.lm_head import LMHead, Scoring
from tests.conftest import PROMPT, load

REQUEST = {"max_tokens": 96, "temperature": 0, "adaptive": False, "n_max": 3}


@pytest.fixture
def head_passes(monkeypatch):
    """The span of each pass through a head. It has outputs if every token was scored."""
    passes, decode, draft = [], Context.decode, LMHead.draft

    def counted(context, spans, hidden=None):
        if hidden is not None:
            passes.append(spans[0])
        decode(context, spans, hidden)

    def counted_steps(lm_head, spans, hidden, samplers, positions, steps):
        passes.append(first := spans[0]._replace(outputs=steps.scoring is not Scoring.TRIMMED))
        drafts = draft(lm_head, spans, hidden, samplers, positions, steps)
        passes.extend(first._replace(tokens=[token]) for token in drafts[0][0][:-1])
        return drafts

    monkeypatch.setattr(Context, "decode", counted)
    monkeypatch.setattr(LMHead, "draft", counted_steps)
    return passes


def test_the_catch_up_costs_no_pass_and_no_logits(head_passes):
    with load() as engine:
        stats = engine.generate("Hello", **REQUEST).stats
    assert len(head_passes) == stats.drafted
    assert max(len(span.tokens) for span in head_passes) == 4
    assert not any(span.outputs for span in head_passes)


def test_a_head_that_is_off_costs_nothing(head_passes):
    with load() as engine:
        engine.generate(PROMPT * 20, **REQUEST | {"n_max": 0})
    assert head_passes == []


def test_the_window_bounds_the_heads_prefill_and_cache(head_passes):
    with load(n_ctx=4096, draft_window=64, n_ubatch=64) as engine:
        # The head's cache has 256 cells, so it must let go of old entries to finish.
        stats = engine.generate(list(range(2000)), **REQUEST | {"max_tokens": 400}).stats
    assert 0 <= 2000 - 64 - head_passes[0].start <= 4  # it catches up at the first checkpoint
    assert stats.acceptance_length > 2


def test_no_window_reads_the_whole_prompt(head_passes):
    with load(n_ctx=4096, draft_window=None) as engine:
        engine.generate(list(range(3000)), **REQUEST | {"max_tokens": 2})
    assert sum(len(span.tokens) for span in head_passes) == 3000


def test_the_vocabulary_takes_in_the_prompt_and_the_output():
    with load(draft_vocab=None) as engine:
        whole = engine.generate(PROMPT, **REQUEST)
    with load(draft_vocab=16) as engine:
        unseen, seen = (engine.generate(PROMPT, **REQUEST).stats for _ in range(2))
    assert unseen.accepted == 0
    assert seen.accepted >= whole.stats.accepted > 50
    with load(draft_vocab=16) as engine:
        engine.generate(whole.token_ids, max_tokens=1)
        assert engine.generate(PROMPT, **REQUEST).stats.accepted >= whole.stats.accepted


def test_a_vocabulary_that_misses_gives_way_to_the_whole_head(monkeypatch):
    monkeypatch.setattr("pyllmtp.draft.loading.common_tokens", lambda *_: 16)
    output_bytes = 151_936 * 272
    monkeypatch.setattr("pyllmtp.models.file.ModelFile.bytes_read_per_token", output_bytes / 0.05)
    with load() as engine:
        assert engine.generate(PROMPT, **REQUEST).stats.accepted > 40


@pytest.mark.parametrize("model", ["tiny-q4_k", "demo"])
def test_trimmed_logits_are_the_whole_heads(model, head_passes):
    counts = []
    for size in None, {"tiny-q4_k": 151_935, "demo": 49_151}[model]:
        with load(model, draft_vocab=size) as engine:
            counts.append(engine.generate(PROMPT, **REQUEST).stats)
    assert counts[0].accepted_per_position == counts[1].accepted_per_position
    assert sum(not span.outputs for span in head_passes) >= counts[1].drafted
