"""The trials of kernels on each GPU of this machine, and a model that runs the variants."""

from functools import partial

import pytest

from pyllmtp.cli import main
from pyllmtp.llama.devices import choose_devices
from pyllmtp.llama.graphs import Backend
from pyllmtp.llama.trial import OK, Trial
from pyllmtp.llama.trial_operations import operation_of
from pyllmtp.load import assembly, cost_files, kernel_choice, kernel_trials
from tests.conftest import assert_same_until_a_near_tie, clear_of_near_ties, load
from tests.devices.conftest import GPUS
from tests.makers import synthetic

pytestmark = [
    pytest.mark.parametrize("gpu", GPUS),
    pytest.mark.filterwarnings(r"ignore:(output|token_embd)\.weight:pyllmtp.PlacementWarning"),
]
QUANTIZED_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


def one_read(device):
    """The variant of our attention that every card of this back end has."""
    return "one read, scalar" if device.backend == "Vulkan" else "one read"


@pytest.mark.parametrize(
    "signature", ["matmul q4_K 2048 512", "experts q8_0 256 256 16 2 1"], ids=["dense", "experts"]
)
def test_every_variant_of_a_matmul_is_right(gpu, signature):
    trial = Trial(Backend(*choose_devices([gpu], None)), operation_of(signature))
    verdicts = [trial.run(variant).verdict for variant in trial.variants()]
    assert len(verdicts) > 1 and set(verdicts) == {OK}


def test_a_model_runs_the_chosen_attention(gpu, monkeypatch):
    def ours(devices, operations):
        (signature,) = {op.signature for op in operations if op.signature.startswith("attention")}
        variant = one_read(devices[0])
        return [kernel_choice.KernelChoice(devices[0], signature, {}, [variant] * 16)]

    monkeypatch.setattr(assembly, "choose_gpu_kernels", ours)
    request = {"max_tokens": 16, "temperature": 0, "logprobs": 5, "cache_prompt": False}
    request |= {"n_max": 3, "adaptive": False}
    model, options = synthetic("tiny-wide-heads"), {"devices": gpu, **QUANTIZED_CACHE}
    with load(model, kernels="stock", **options) as engine:
        assert engine.gpu_kernels == []
        prompt = clear_of_near_ties(engine, list(range(300, 340)))
        stock = engine.generate(prompt, **request)
    with load(model, **options) as engine:
        answer = engine.generate(prompt, **request)
    assert_same_until_a_near_tie(answer, stock)
    assert answer.logprobs != stock.logprobs  # so another kernel did run


def test_check_prints_the_trials_which_a_later_load_only_reads(gpu, monkeypatch, tmp_path, capsys):
    def of_attention(devices, operations):
        attention = [op for op in operations if op.signature.startswith("attention")]
        return kernel_choice.choose_gpu_kernels(devices, attention, seconds=300)

    monkeypatch.setattr(assembly, "choose_gpu_kernels", of_attention)
    monkeypatch.setattr(cost_files, "costs_folder", lambda: tmp_path)
    monkeypatch.setattr("pyllmtp.cli.check._SECONDS", 1)
    model = synthetic("tiny-wide-heads")
    assert not main(["check", str(model), "-dev", gpu, "-ctk", "q8_0", "-ctv", "q8_0"])
    operation = "attention, q8_0/q8_0, 4/2 heads of 256"
    variant = one_read(*choose_devices([gpu], None))
    assert f"{operation} | {variant} | ok | yes | short: " in capsys.readouterr().out

    monkeypatch.setattr(kernel_trials, "_try_unfinished", partial(pytest.fail, "tried again"))
    with load(model, devices=gpu, **QUANTIZED_CACHE) as engine:
        assert engine.gpu_kernels[0].results[variant].verdict == OK
