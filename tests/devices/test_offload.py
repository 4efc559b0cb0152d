"""The whole loop on a device: an RPC worker, and each GPU that this build sees."""

import pytest

from pyllmtp import PlacementWarning
from pyllmtp.llama import expert_matmuls
from pyllmtp.llama.context import Context, Span
from tests.conftest import (
    FAMILIES,
    MODELS,
    PROMPT,
    assert_same_until_a_near_tie,
    clear_of_near_ties,
    load,
    load_family,
    needs_our_kernels,
)
from tests.makers import synthetic
from tests.test_parity import assert_parity

Q8_CACHES = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
SETUPS = {
    "full": ("tiny", {}, []),
    "partial": ("tiny", {"n_gpu_layers": 4}, ["-ngl", 4]),
    "cpu_moe": ("tiny-moe", {"cpu_moe": True}, ["--cpu-moe"]),
    "q8_0": ("tiny", Q8_CACHES, ["-ctk", "q8_0", "-ctv", "q8_0"]),
}
GREEDY = {"max_tokens": 32, "temperature": 0, "logprobs": 2, "adaptive": False}


@pytest.mark.parametrize("setup", SETUPS)
def test_parity(device, setup):
    model, options, flags = SETUPS[setup]
    assert_parity(MODELS[model](), 3, [*device[1], *flags], **device[0], **options)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_cpus_tokens_through_every_kind_of_rollback(device, whole_device, setup):
    model, options, _ = SETUPS[setup]
    # The output matrix takes seconds a round on a software device, so it goes there only once.
    placement, _ = whole_device if setup == "full" else device
    with load(model, **options | {"devices": "none", "n_gpu_layers": None}) as engine:
        prompt = clear_of_near_ties(engine, PROMPT)
        reference = engine.generate(prompt, n_max=3, **GREEDY)
    with load(model, **placement, **options) as engine:
        runs = [engine.generate(prompt, n_max=n, cache_prompt=False, **GREEDY) for n in (0, 3, 7)]
    for run in runs:
        assert_same_until_a_near_tie(run, reference)
    assert runs[1].stats.acceptance_length > 2 < runs[2].stats.acceptance_length


def test_queued_steps_draft_what_single_steps_do(whole_device):
    """In a batch, and with the settings that the device applies in the sampler's place."""
    sampled = {"temperature": 0.8, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.5}
    request = {"max_tokens": 16, "n_max": 3, "adaptive": False, "cache_prompt": False} | sampled
    with load(n_parallel=2, **whole_device[0]) as engine:
        head, context = engine._loaded.resources.draft_sources[0], engine._loaded.resources.context
        assert head.queues_steps and context.logits_stay_on_device
        queued = engine.generate_batch([PROMPT, PROMPT[::-1]], **request)
        head._lm_head.may_queue = context.logits_stay_on_device = False
        single = engine.generate_batch([PROMPT, PROMPT[::-1]], **request)
    for ours, theirs in zip(queued, single, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.stats.accepted_per_position == theirs.stats.accepted_per_position
        assert ours.stats.acceptance_length > 1.5


@needs_our_kernels
def test_our_kernels_run_the_experts_of_a_wide_verify(device):
    """ggml would upload the experts to a GPU for a batch of 32 tokens or more."""
    with load("tiny-moe", cpu_moe=True, n_parallel=8, **device[0]) as engine:
        context, before = engine._loaded.resources.context, expert_matmuls()
        context.verify([Span(slot, 0, [1000 + slot] * 5, 5) for slot in range(8)])
    assert expert_matmuls() - before == 4 * 3  # layers, and the gate, up and down of each


@pytest.mark.parametrize("family", FAMILIES)
def test_two_turns_with_partial_offload_and_a_q8_0_cache(device, family):
    model, head = FAMILIES[family]()

    def turns(engine):
        return [engine.generate(p, **GREEDY | {"max_tokens": 16}) for p in (first, second)]

    with load(model, draft_model=head, **Q8_CACHES) as engine:
        first = clear_of_near_ties(engine, PROMPT)
        second = clear_of_near_ties(engine, first + engine.tokenize(PROMPT, add_special=False))
        references = turns(engine)
    placement = device[0] | {"n_gpu_layers": 2 if head else 5}
    with load(model, draft_model=head, **Q8_CACHES, **placement) as engine:
        offloaded = turns(engine)
    for got, reference in zip(offloaded, references, strict=True):
        assert_same_until_a_near_tie(got, reference)
        assert got.stats.accepted


def offloaded_layers(tensors, part):
    names = (name for name, place in tensors.items() if part in name and place != "CPU")
    return sorted({int(name.split(".")[1]) for name in names})


@pytest.mark.parametrize(
    ("options", "blocks", "experts"),
    [
        ({}, [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
        ({"n_gpu_layers": 3}, [3, 4], [3, 4]),
        ({"cpu_moe": True}, [0, 1, 2, 3, 4], []),
        ({"n_cpu_moe": 2}, [0, 1, 2, 3, 4], [2, 3, 4]),
        ({"cpu_moe_draft": True}, [0, 1, 2, 3, 4], [0, 1, 2, 3]),
        ({"override_tensor": r"blk\.[13]\..*exps=CPU"}, [0, 1, 2, 3, 4], [0, 2, 4]),
    ],
    ids=str,
)
def test_where_tensors_land(device, options, blocks, experts):
    with load("tiny-moe", **device[0], **options) as engine:
        tensors = engine.tensor_devices()
    assert offloaded_layers(tensors, "shexp") == blocks
    assert offloaded_layers(tensors, "_exps") == experts


def test_cpu_moe_draft_with_a_head_in_its_own_file(device):
    model, head = synthetic("tiny-moe", only="trunk"), synthetic("tiny-moe", only="head")
    with load(model, draft_model=head, cpu_moe_draft=True, **device[0]) as engine:
        assert offloaded_layers(engine.tensor_devices(), "_exps") == [0, 1, 2, 3]
        tensors = engine._loaded.resources.draft_sources[0].context.model.tensor_devices()
        assert (offloaded_layers(tensors, "shexp"), offloaded_layers(tensors, "_exps")) == ([4], [])


def test_the_expert_cache(device):
    results, prompt = [], None
    for size in 0, 16:
        with load("tiny-moe", cpu_moe=True, moe_cache_mib=size, **device[0]) as engine:
            cached = sum(
                m.cache for m in engine._loaded.resources.context.memory() if m.device != "CPU"
            )
            prompt = prompt or clear_of_near_ties(engine, PROMPT)
            results.append((cached, engine.generate(prompt, **GREEDY | {"max_tokens": 12})))
    assert results[1][0] - results[0][0] > 2**20
    assert_same_until_a_near_tie(results[1][1], results[0][1])


@pytest.mark.parametrize(
    ("flash_attn", "warning"), [(True, "Attention runs on the CPU"), ("auto", "attention is off")]
)
def test_attention_that_vulkan_lacks_is_reported(device, flash_attn, warning):
    if not device[0]["devices"].startswith("Vulkan"):
        pytest.skip("only Vulkan refuses a bf16 K cache beside an f16 V cache")
    with pytest.warns(PlacementWarning, match=f"{warning}.*bf16-f16.*cache_type_k"):
        load(cache_type_k="bf16", flash_attn=flash_attn, **device[0]).close()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_that_falls_back_to_the_cpu_is_reported(device, family, monkeypatch):
    def operations(context, real=Context.operations):
        found = real(context)
        of_model = any(op.weights.startswith("blk.2.") for op in found)
        return found if of_model else [op._replace(runs_on="CPU") for op in found]

    monkeypatch.setattr(Context, "operations", operations)
    with pytest.warns(PlacementWarning) as caught:
        load_family(family, **device[0]).close()
    option = "cache_type_k and" if family == "gemma4" else "cache_type_k_draft and"
    assert any(option in str(warning.message) for warning in caught)


def test_a_seed_repeats_its_log_probabilities_after_a_restart(device, monkeypatch, tmp_path):
    monkeypatch.setattr("pyllmtp.load.cost_files.costs_folder", lambda: tmp_path)
    answers = []
    for _ in range(2):
        with load(**device[0]) as engine:
            assert not engine._loaded.resources.is_width_invariant
            answers += [engine.generate(PROMPT, seed=1, max_tokens=32, logprobs=0) for _ in "ab"]
    assert all(answer.logprobs == answers[0].logprobs for answer in answers)
    assert all(a.stats.rounds_per_depth == answers[0].stats.rounds_per_depth for a in answers)
