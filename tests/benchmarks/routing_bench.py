"""A real model's routing, against the constants by which the plan prices the expert cache."""

import pytest

from pyllmtp import Engine
from pyllmtp.plan.experts import VERIFY_TOKENS, miss_rate, read_share
from tests.benchmarks.decode_bench import AS_GRANITE
from tests.benchmarks.harness import QUESTIONS
from tests.benchmarks.routing import distinct_experts, hit_rate, routes
from tests.conftest import user
from tests.makers import made, synthetic
from tests.makers.granite import write_granite

N_EXPERTS, ROUTED_SHARE = 32, 8 / 32


def answers(model):
    """Each with its question."""
    with Engine(model, n_ctx=1024, devices="none") as engine:
        prompts = [engine.apply_template([user(text)]).token_ids for text in QUESTIONS]
        written = engine.generate_batch(prompts, max_tokens=200, temperature=0.7, seed=1)
    return [prompt + answer.token_ids for prompt, answer in zip(prompts, written, strict=True)]


def test_the_plans_constants_against_granites_routing(benchmark):
    model = made(write_granite)
    chosen = benchmark.pedantic(routes, (model, answers(model)), rounds=1)
    read = {width: distinct_experts(chosen, width) for width in range(1, 6)}
    benchmark.extra_info["experts read, by width"] = {n: f"{x:.2f}" for n, x in read.items()}
    assert read_share(ROUTED_SHARE, True) == pytest.approx(
        ROUTED_SHARE * read[VERIFY_TOKENS], rel=0.03
    )

    for width in 1, VERIFY_TOKENS:
        hits = {n / 10: hit_rate(chosen, N_EXPERTS, n / 10, width) for n in range(1, 10)}
        benchmark.extra_info[f"hit rate at width {width}"] = {
            s: f"{x:.2f}" for s, x in hits.items()
        }
        for share, hit in hits.items():
            priced = 1 - miss_rate(share, one_pass := read_share(ROUTED_SHARE, width > 1))
            assert priced == pytest.approx(hit, abs=0.05) if share > one_pass else priced <= hit


def test_the_synthetic_routers_share_experts_as_granites_do(benchmark):
    model = synthetic("a3b-small", "q4_k", **AS_GRANITE)
    with Engine(model, n_ctx=256, devices="none") as engine:
        text = engine.generate([1000], max_tokens=60, temperature=0).token_ids
    read = distinct_experts(benchmark.pedantic(routes, (model, [text]), rounds=1), VERIFY_TOKENS)
    benchmark.extra_info["experts read"] = f"{read:.2f}"
    assert ROUTED_SHARE * read == pytest.approx(read_share(ROUTED_SHARE, True), rel=0.05)
