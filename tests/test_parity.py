"""With llama-server's kernels, head and depth, our loop gives its tokens and its acceptance."""

import pytest

from tests.conftest import MODELS, PROMPT, load
from tests.makers import made
from tests.makers.granite import write_granite
from tests.peer import Peer, mtp_flags

AS_LLAMA_SERVER = {"kernels": "stock", "draft_vocab": None, "draft_window": None, "adaptive": False}


def assert_parity(path, depth, flags=(), replays=False, **options):
    with load(path, n_threads=2, n_max=depth, **AS_LLAMA_SERVER | options) as engine:
        prompt = engine.tokenize(PROMPT)
        ours = engine.generate(prompt, max_tokens=64, temperature=0, ignore_eos=True)
    flags = flags if "-dev" in flags else [*flags, "-dev", "none"]
    with Peer(path, "-c", 1024, "-t", 2, *mtp_flags(depth), *flags) as peer:
        theirs = peer.complete(prompt, 64, ignore_eos=True)
    assert ours.token_ids == theirs["tokens"]
    accepted = theirs["timings"].get("draft_n_accepted", 0)
    if replays:  # llama-server's replay writes a token too, so fewer of its tokens are drafts
        assert ours.stats.accepted >= accepted
    else:
        assert abs(ours.stats.accepted - accepted) <= depth
    assert accepted >= 10 or not depth


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("model", ["tiny", "tiny-moe", "demo"])
def test_same_tokens_and_acceptance(model, depth):
    assert_parity(MODELS[model](), depth)


def test_p_min_means_the_same():
    assert_parity(MODELS["tiny"](), 3, ["--spec-draft-p-min", 0.8], p_min=0.8)


def test_a_real_model_with_experts():
    assert_parity(made(write_granite), 0, spec_type="none")
