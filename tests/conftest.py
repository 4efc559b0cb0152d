import functools
from types import SimpleNamespace

import psutil
import pytest

from pyllmtp import Engine
from pyllmtp.decode.costs import CostModel
from pyllmtp.llama import kernel_sets
from pyllmtp.load import cost_files
from pyllmtp.models.demo import demo_model
from tests.makers import families, made, synthetic

PROMPT = "The old lighthouse keeper had one rule, and it was this:"
MODELS = {
    "tiny": synthetic,
    "tiny-q4_k": functools.partial(synthetic, "tiny", "q4_k"),
    "tiny-moe": functools.partial(synthetic, "tiny-moe"),
    "tiny-moe-q4_k": functools.partial(synthetic, "tiny-moe", "q4_k"),
    "headless": functools.partial(synthetic, heads=0),
    "demo": demo_model,
}
FAMILIES = {  # a model, and its head if that is another file
    "sidecar": lambda: (synthetic(only="trunk"), synthetic(only="head")),
    "chained": lambda: (made(families.write_step35), None),
    "gemma4": lambda: (made(families.write_gemma4), made(families.write_gemma4_assistant)),
    "qwen3next": lambda: (made(families.write_qwen3next), None),
    "qwen4exp": lambda: (made(families.write_qwen4exp), None),
}
needs_our_kernels = pytest.mark.skipif(not kernel_sets(), reason="this CPU runs ggml's kernels")


def load_family(name, **options):
    """One of FAMILIES with its head, or one of MODELS."""
    model, head = FAMILIES[name]() if name in FAMILIES else (name, None)
    return load(model, draft_model=head, **options)


def assert_same_until_a_near_tie(got, reference, near=0.25, min_tokens=4):
    """Two answers agree for at least `min_tokens`, and may then part only at a near-tie.

    `near` is in log-probability. Back ends differ because they quantize activations differently.
    """
    assert reference.logprobs
    for position, (ours, theirs) in enumerate(zip(got.logprobs, reference.logprobs, strict=True)):
        if ours.token_id != theirs.token_id:
            assert position >= min_tokens, f"the answers already differ at token {position}"
            assert theirs.logprob - theirs.top.get(ours.token_id, -99) < near
            return
        assert ours.logprob == pytest.approx(theirs.logprob, abs=near)


def clear_of_near_ties(engine, prompt, near=0.25, min_tokens=4):
    """Extend a prompt by its greedy answer, up to where the next tokens have clear winners.

    Another back end must then agree on those, whichever way its rounding goes.
    """
    prompt = engine.tokenize(prompt) if isinstance(prompt, str) else prompt
    answer = engine.generate(prompt, max_tokens=24, temperature=0, logprobs=2, cache_prompt=False)
    clear = [entry.logprob - min(entry.top.values()) > near for entry in answer.logprobs]
    starts = range(len(clear) - min_tokens + 1)
    return prompt + answer.token_ids[: next(i for i in starts if all(clear[i : i + min_tokens]))]


def user(content):
    return {"role": "user", "content": content}


def load(model="tiny", **options):
    """An engine with one thread by default, so that two test processes can share two cores."""
    path = MODELS[model]() if isinstance(model, str) else model
    return Engine(path, **{"n_ctx": 1024, "n_threads": 1, "devices": "none"} | options)


@pytest.fixture(scope="session", autouse=True)
def _no_saved_profiles(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_learnt_costs(tmp_path_factory):
    """Each engine gets an empty folder, so that no test depends on the ones before it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cost_files, "costs_folder", lambda: tmp_path_factory.mktemp("costs"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_kernel_trials():
    """With those empty folders, every load on a GPU would run them, and might choose otherwise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyllmtp.load.assembly.choose_gpu_kernels", lambda *_: [])
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_expert_cache_by_chance():
    """Whether the plan takes one would depend on this machine's speeds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyllmtp.load.plan.expert_speeds", lambda *_: None)
        yield


@pytest.fixture
def cheap_checkpoints(monkeypatch):
    """Boundaries and stop strings get their checkpoints, however slow or busy the machine is."""
    monkeypatch.setattr("pyllmtp.cache.checkpoints._UNNOTICED_SECONDS", 3600)


@pytest.fixture
def gpu_costs(monkeypatch):
    """The policy is told that a verify costs 20 ms and 1.5% more a token, and a step 1 ms."""

    def verify(costs, length, _seconds, real=CostModel.add_verify):
        real(costs, length, 0.02 * (1 + 0.015 * length))

    def draft(costs, source, n_tokens, _seconds, real=CostModel.add_draft):
        real(costs, source, n_tokens, 0.001 * n_tokens)

    monkeypatch.setattr(CostModel, "add_verify", verify)
    monkeypatch.setattr(CostModel, "add_draft", draft)
    monkeypatch.setattr(CostModel, "add_replay", lambda *_: None)


@pytest.fixture
def free_memory(monkeypatch):
    total = psutil.virtual_memory().total
    return lambda free: monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=free, total=total)
    )


@pytest.fixture(scope="module")
def tiny():
    with load() as engine:
        yield engine


@pytest.fixture(scope="module")
def demo():
    with load("demo") as engine:
        yield engine
