"""Each model family with each setting, and each pair of settings, gives the CPU's answers."""

import pytest
from allpairspy import AllPairs

from pyllmtp.llama.devices import choose_devices
from pyllmtp.models.file import ModelFile
from tests.conftest import (
    FAMILIES,
    MODELS,
    PROMPT,
    assert_same_until_a_near_tie,
    clear_of_near_ties,
    load,
)
from tests.makers import made
from tests.makers.adapter import write_adapter
from tests.makers.families import write_gemma4

FILES = FAMILIES | {
    "qwen35moe": lambda: (MODELS["tiny-moe"](), None),
    "gemma4-moe": lambda: (made(write_gemma4, experts=True), FAMILIES["gemma4"]()[1]),
}
SETTINGS = {
    "family": list(FILES),
    "cache": ["f16", "q8_0"],
    "slots": [1, 2],
    **{name: [False, True] for name in ("unified", "partial", "cpu_moe", "two_devices", "lora")},
}
CASES = [dict(zip(SETTINGS, values, strict=True)) for values in AllPairs([*SETTINGS.values()])]
GREEDY = {"max_tokens": 12, "temperature": 0, "logprobs": 2, "adaptive": False, "n_max": 3}


def name_of(case):
    return "-".join(name if value is True else str(value) for name, value in case.items() if value)


def adapter_for(model):
    architecture = ModelFile.read(model).architecture
    has_shared_experts = architecture in ("qwen35moe", "qwen3next", "qwen4exp")
    return made(write_adapter, architecture=architecture, experts=has_shared_experts)


def with_a_second_device(options, worker):
    endpoints = [*filter(None, [options.get("rpc")]), worker.endpoint]
    second = choose_devices(None, [worker.endpoint])[0].name
    return {"rpc": endpoints, "devices": [options["devices"], second], "tensor_split": [1, 1]}


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_cpus_answers(device, workers, case):
    model, head = FILES[case["family"]]()
    options = {"draft_model": head, "cache_type_k": case["cache"], "cache_type_v": case["cache"]}
    options |= {"lora": adapter_for(model) if case["lora"] else None}
    with load(model, **options) as engine:
        prompts = [clear_of_near_ties(engine, prompt) for prompt in (PROMPT, PROMPT[::-1])]
        references = engine.generate_batch(prompts, **GREEDY)

    options |= with_a_second_device(device[0], workers[1]) if case["two_devices"] else device[0]
    options |= {"n_parallel": case["slots"], "kv_unified": case["unified"]}
    options |= {"cpu_moe": case["cpu_moe"], "n_gpu_layers": 4 if case["partial"] else None}
    with load(model, **options) as engine:
        answers = engine.generate_batch(prompts, **GREEDY)
        assert len({*engine.tensor_devices().values()} - {"CPU"}) == 1 + case["two_devices"]
    for answer, reference in zip(answers, references, strict=True):
        assert_same_until_a_near_tie(answer, reference)
    assert sum(answer.stats.accepted for answer in answers)
