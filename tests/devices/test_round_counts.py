"""What a round asks of a device, counted by a relay in front of an RPC worker."""

from contextlib import closing

import pytest

from tests.conftest import FAMILIES, MODELS, PROMPT, load, load_family
from tests.devices.relay import Relay
from tests.devices.workers import only
from tests.peer import Peer, mtp_flags

FIXED = {"n_max": 3, "adaptive": False, "ignore_eos": True, "seed": 1}
SAMPLING = {
    "greedy": {"temperature": 0},
    "top_k": {"temperature": 0.7, "top_k": 20},
    "penalties": {"temperature": 0.7, "top_k": 20, "presence_penalty": 1.5, "repeat_penalty": 1.1},
}


@pytest.fixture
def relay(workers):
    with closing(Relay(workers[0])) as relay:
        yield relay


def per_round(relay, generate, lengths=(16, 400)):
    """`generate` returns its number of rounds. The difference of two runs leaves out the prompt."""
    totals = []
    for tokens in lengths[0], *lengths:  # the first is a warm-up
        relay.counts.clear()
        totals.append((generate(tokens), relay.counts.copy()))
    (few, before), (many, after) = totals[1:]
    return {name: (after[name] - before[name]) / (many - few) for name in after}


@pytest.mark.parametrize("family", ["tiny", "gemma4"])
def test_two_waits_and_few_bytes(relay, family):
    with load_family(family, **only(relay)) as engine:
        for name, sampling in SAMPLING.items():

            def generate(tokens, sampling=sampling):
                stats = engine.generate(PROMPT, max_tokens=tokens, **FIXED | sampling).stats
                assert stats.acceptance_length > 1.25
                return stats.rounds

            counts = per_round(relay, generate)
            print(f"\n{family}, {name}: {counts}")
            assert counts["waits"] < 2.2  # two, and the share of an occasional checkpoint
            assert counts["bytes"] < 100_000


@pytest.mark.parametrize("family", ["tiny", "gemma4"])
def test_a_round_asks_less_than_llama_servers(relay, family):
    model, head = FAMILIES[family]() if family in FAMILIES else (MODELS[family](), None)

    def ours(tokens):
        request = FIXED | {"temperature": 0, "cache_prompt": False}
        return engine.generate(PROMPT, max_tokens=tokens, **request).stats.rounds

    def theirs(tokens):
        timings = peer.complete(PROMPT, tokens, ignore_eos=True)["timings"]
        return tokens - timings["draft_n_accepted"]

    with load(model, draft_model=head, **only(relay)) as engine:
        our = per_round(relay, ours, (16, 80))
    flags = ["--rpc", relay.endpoint, "-dev", "RPC0", "-c", 1024, *mtp_flags(3)]
    with Peer(model, *flags, *["-md", head] * bool(head)) as peer:
        their = per_round(relay, theirs, (16, 80))
    print(f"\n{family} at depth 3. pyllmtp: {our}\nllama-server: {their}")
    assert our["waits"] == pytest.approx(2, abs=0.05)
    assert our["waits"] < their["waits"] and our["bytes"] < their["bytes"]


@pytest.mark.parametrize("family", ["tiny", "gemma4"])
def test_no_shape_loses_its_graph_when_the_depth_changes(relay, family):
    def run_each_depth():
        """Within 256 tokens, since llama.cpp widens its view of the cache by that many."""
        for depth in 1, 2, 3, 4, 2, 4, 1, 3:
            engine.generate(prompt, max_tokens=40, temperature=0, **FIXED | {"n_max": depth})

    with load_family(family, **only(relay)) as engine:
        prompt = engine.tokenize(PROMPT)
        run_each_depth()
        relay.counts.clear()
        run_each_depth()
    assert relay.counts["graphs sent"] > 0 == relay.counts["graphs lost"]


@pytest.mark.parametrize("family", ["tiny", "gemma4"])
def test_the_gates_count_of_passes_has_each_draft_step_and_verify(relay, family):
    with load_family(family, **only(relay)) as engine:
        before = engine.n_decodes
        stats = engine.generate(PROMPT, max_tokens=60, temperature=0, **FIXED).stats
        n_in_rounds = stats.drafted + stats.rounds
        assert n_in_rounds <= engine.n_decodes - before <= n_in_rounds + 6  # and the prefill's


def test_a_long_lookup_draft_leaves_the_state_on_the_device(relay, monkeypatch):
    # Otherwise a greedy request must repeat, so it would not copy from an earlier one.
    monkeypatch.setattr("pyllmtp.load.resources.is_width_invariant", lambda *_: True)
    request = FIXED | {"n_max": 15, "temperature": 0, "max_tokens": 96}
    with load(spec_type="ngram", **only(relay)) as engine:
        plain = engine.generate(PROMPT, **request | {"n_max": 0})
        state_bytes = engine._loaded.resources.context.state_size(0, whole=False)
        # Lookup copies this changed answer, so some of its drafts are rolled back.
        changed = [token + (i % 40 == 30) for i, token in enumerate(plain.token_ids)]
        engine.generate(engine.tokenize(PROMPT) + changed, max_tokens=1)
        engine.generate(PROMPT, max_tokens=1)
        stream = engine.stream(PROMPT, **request)
        relay.counts.clear()
        stats = list(stream)[-1].stats
    assert stats.rounds_per_depth[15] >= 4 and stats.accepted < stats.drafted
    assert relay.counts["bytes"] < min(state_bytes, 5000 * (stats.drafted + stats.rounds))


@pytest.mark.parametrize(
    "request_options", [{"top_k": 0}, {"logprobs": 3}, {"logit_bias": {5: 1.0}}], ids=str
)
def test_only_the_rows_that_are_sampled_are_read_whole(relay, request_options):
    with load(**only(relay)) as engine:
        relay.counts.clear()
        request = FIXED | request_options | {"cache_prompt": False, "n_max": 8}
        stats = engine.generate(PROMPT, max_tokens=40, **request).stats
    assert stats.drafted > 1.5 * stats.accepted
    assert relay.counts["bytes"] // (4 * 151_936) == 40
