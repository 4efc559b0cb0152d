"""Drafters in a file of their own: a small model, EAGLE-3, and DFlash with its variants."""

import functools

import pytest

from pyllmtp import MTPUnavailableError
from pyllmtp.models.demo import demo_model
from tests.conftest import load, needs_our_kernels
from tests.load.test_plan import plan_for
from tests.makers import drafters, families, made
from tests.peer import Peer
from tests.test_parity import AS_LLAMA_SERVER

PROMPT = drafters.RING[:30].tolist()
FIXED = {"max_tokens": 96, "temperature": 0, "adaptive": False, "n_max": 3}
SEEDED = {"max_tokens": 96, "temperature": 0.9, "seed": 5}
hybrid = functools.partial(made, drafters.write_ring_model, "qwen35")
attention = functools.partial(made, drafters.write_ring_model, "qwen3")
DRAFTERS = {  # each file, and the source and spec_type that it gives
    "eagle3": (lambda: made(drafters.write_eagle3), "eagle3", "draft-eagle3"),
    "reduced eagle3": (lambda: made(drafters.write_eagle3, reduced=True), "eagle3", "draft-eagle3"),
    **{
        name: (functools.partial(made, drafters.write_dflash, name), "dflash", "draft-dflash")
        for name in drafters.VARIANTS
    },
    "attention model": (functools.partial(attention, noise=0.3), "draft-model", "draft-simple"),
    "hybrid model": (hybrid, "draft-model", "draft-simple"),
}
MAIN_KINDS = "eagle3", "dflash", "attention model", "hybrid model"


def with_drafter(kind, model=None, **options):
    """A small model drafts for the model of the other architecture."""
    model = model or (attention if kind == "hybrid model" else hybrid)
    return load(model(), draft_model=DRAFTERS[kind][0](), **options)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        *((kind, hybrid) for kind in DRAFTERS if not kind.endswith("model")),
        *((kind, attention) for kind in ("eagle3", "dflash", "attention model")),
    ],
    ids=lambda value: getattr(value, "args", [None, value])[1],
)
def test_llama_servers_tokens_and_acceptance(kind, model):
    """llama-server aborts if its draft model is a hybrid."""
    file, name, spec_type = DRAFTERS[kind]
    with with_drafter(kind, model, n_max=3, spec_type=spec_type, **AS_LLAMA_SERVER) as engine:
        ours = engine.generate(PROMPT, **FIXED)
    flags = (
        "-md",
        file(),
        "--spec-type",
        spec_type,
        "--spec-draft-n-max",
        3,
        "--spec-draft-p-min",
        0,
    )
    with Peer(model(), "-c", 1024, "-t", 2, "-dev", "none", *flags) as peer:
        theirs = peer.complete(PROMPT, FIXED["max_tokens"])
    assert ours.token_ids == theirs["tokens"]
    assert abs(ours.stats.accepted_by_source[name] - theirs["timings"]["draft_n_accepted"]) <= 3
    assert 20 < ours.stats.accepted < 0.9 * ours.stats.drafted


@needs_our_kernels
@pytest.mark.parametrize("kind", DRAFTERS)
def test_the_same_text_alone_and_in_a_batch(kind):
    prompts = [PROMPT, PROMPT[:1], drafters.RING.tolist() * 3]
    with with_drafter(kind, n_parallel=3, n_ctx=3072, draft_window=64, n_ubatch=64) as engine:
        plain = [engine.generate(prompt, n_max=0, **SEEDED).token_ids for prompt in prompts]
        assert engine.generate(PROMPT, **SEEDED).token_ids == plain[0]
        batch = engine.generate_batch(prompts, adaptive=False, n_max=3, **SEEDED)
    assert [answer.token_ids for answer in batch] == plain
    assert all(answer.stats.accepted > 10 for answer in batch)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_its_state_is_saved_with_a_session(kind, tmp_path):
    def drafter_state(engine):
        (conversation,) = engine._loop.call_between_requests(
            lambda: [*engine._loaded.cache.export()]
        )
        return {k: v.tobytes() for k, v in conversation.state.items() if k != "model"}

    with with_drafter(kind) as engine:
        first = engine.generate(PROMPT, **FIXED)
        engine.save_session(tmp_path / "session")
        saved, prompt = drafter_state(engine), PROMPT + first.token_ids
        expected = engine.generate(prompt, **FIXED).stats
    with with_drafter(kind) as engine:
        engine.load_session(tmp_path / "session")
        assert drafter_state(engine) == saved and sum(map(len, saved.values())) > 50_000
        stats = engine.generate(prompt, **FIXED).stats
    assert stats.cached_tokens == len(prompt) - 1
    assert stats.accepted_per_position == expected.accepted_per_position


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_it_counts_in_the_plan(kind):
    file = DRAFTERS[kind][0]()
    needs = [plan_for(hybrid(), n_ctx=1024, draft_model=f).memory["CPU"] for f in (None, file)]
    tokenizer_bytes = 6 << 20  # of the file's size
    assert needs[1]["head"] - needs[0]["head"] > file.stat().st_size - tokenizer_bytes
    assert needs[1]["cache"] > needs[0]["cache"]  # the snapshots


def test_the_policy_is_offered_both_a_head_and_a_block():
    model = functools.partial(made, drafters.write_ring_model, "qwen35", heads=1)
    with with_drafter("dflash", model, spec_type="draft-mtp,draft-dflash") as engine:
        assert engine.head_path == engine.path and engine.drafter_path == DRAFTERS["dflash"][0]()
        assert [s.name for s in engine._loaded.resources.draft_sources][:2] == ["dflash", "head"]
        stats = engine.generate(PROMPT, max_tokens=200, temperature=0).stats
    assert stats.accepted_by_source and stats.accepted_by_source.keys() <= {"dflash", "head"}


def test_a_small_model_samples_with_the_models_noise():
    """Drafting for itself, it is then never wrong, even with a trimmed vocabulary."""
    with load(attention(), draft_model=attention(), draft_vocab=2000) as engine:
        stats = engine.generate(PROMPT, adaptive=False, **SEEDED | {"temperature": 3}).stats
    assert stats.acceptance_rate > 0.95


@pytest.mark.parametrize(
    ("model", "drafter", "options", "cause"),
    [
        (hybrid, demo_model, {}, r"cannot draft for model.gguf: its vocabulary \(49152 tokens"),
        (demo_model, DRAFTERS["dflash"][0], {}, "cannot draft for .*takes rows of 256"),
        (hybrid, lambda: made(drafters.write_eagle3, layers=[1, 2, 30]), {}, "reads layers"),
        (lambda: made(families.write_step35), DRAFTERS["eagle3"][0], {}, "cannot export.*step35"),
        (hybrid, DRAFTERS["eagle3"][0], {"spec_type": "draft-dflash"}, "not include draft-eagle3"),
        (hybrid, DRAFTERS["eagle3"][0], {"spec_type": "draft-mtp"}, "add draft-eagle3 to"),
        (hybrid, lambda: None, {"spec_type": "draft-dspark"}, "needs a drafter.*-md"),
    ],
    ids=["vocabulary", "width", "layers", "architecture", "type", "mtp", "none"],
)
def test_a_file_for_another_model_is_refused(model, drafter, options, cause):
    with pytest.raises(MTPUnavailableError, match=cause):
        load(model(), draft_model=drafter(), **options)


def test_a_small_model_with_as_many_tokens_but_other_ones_is_refused(tmp_path):
    other = tmp_path / "other.gguf"
    other.write_bytes(attention().read_bytes().replace(b"<|im_start|>", b"<|im_begin|>"))
    with pytest.raises(MTPUnavailableError, match=r"other\.gguf cannot draft.*vocabularies differ"):
        load(hybrid(), draft_model=other)


def test_a_drafter_beside_a_model_is_used_if_asked_for_or_if_there_is_no_head(tmp_path):
    files = {
        "Ring-Q8_0.gguf": hybrid(),
        "Headed-Q8_0.gguf": made(drafters.write_ring_model, "qwen35", heads=1),
        "dflash-Ring-Q8_0.gguf": DRAFTERS["dflash"][0](),
        "eagle3-Ring-BF16.gguf": DRAFTERS["eagle3"][0](),
        "dflash-Headed-Q8_0.gguf": DRAFTERS["dflash"][0](),
    }
    for name, path in files.items():
        (tmp_path / name).symlink_to(path)

    def found(model, **options):
        with load(tmp_path / f"{model}-Q8_0.gguf", **options) as engine:
            return engine.drafter_path and engine.drafter_path.name

    assert found("Ring") == "dflash-Ring-Q8_0.gguf"
    assert found("Ring", spec_type="draft-eagle3") == "eagle3-Ring-BF16.gguf"
    assert found("Ring", spec_type="ngram-mod") is found("Headed") is None
    assert found("Headed", spec_type=["draft-dflash", "draft-mtp"]) == "dflash-Headed-Q8_0.gguf"
