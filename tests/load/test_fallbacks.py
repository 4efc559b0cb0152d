from types import SimpleNamespace

import pytest

from pyllmtp import InvalidOptionError, PlacementWarning
from pyllmtp.llama.context import Operation
from pyllmtp.llama.placement import Placement
from pyllmtp.load.fallbacks import judge
from pyllmtp.options import EngineOptions, resolve
from tests.conftest import load
from tests.devices.conftest import GPUS

CARD = SimpleNamespace(name="ROCm0", backend="ROCm")
FEATURES = {"ROCm": {"FA_QUANTS": "q4_0-q4_0,q8_0-q8_0,f16-f16"}}
ON_GPU = Operation("FLASH_ATTN_EXT", "", "ROCm0", "ROCm0")
OUTPUT = Operation("q4_K", "blk.3.attn_output.weight", "ROCm0", "ROCm0")
EXPERTS = Operation("q4_K", "blk.3.ffn_up_exps.weight", "ROCm0", "CPU")


def warnings_for(*operations, overrides=(), **given):
    placement = Placement([CARD], overrides=overrides)
    return "\n".join(judge(operations, placement, resolve(EngineOptions, given), "", FEATURES))


def test_what_the_user_chose_is_not_a_fallback():
    assert not warnings_for(ON_GPU, OUTPUT, cache_type_k="q8_0", cache_type_v="q8_0")
    assert not warnings_for(ON_GPU, EXPERTS, overrides=[("_exps", None)])
    assert not warnings_for(Operation("FLASH_ATTN_EXT", "", "CPU", "CPU"), cache_type_k="q5_0")
    assert not warnings_for(OUTPUT, flash_attn=False)


def test_each_fallback_names_its_remedy():
    assert "both to q8_0" in warnings_for(ON_GPU._replace(runs_on="CPU"), cache_type_k="iq4_nl")
    assert "FA_QUANTS=q8_0-q4_0" in warnings_for(ON_GPU, cache_type_k="q8_0", cache_type_v="q4_0")
    assert "ffn_up_exps.weight (q4_K) runs on the CPU" in warnings_for(ON_GPU, EXPERTS)
    assert "Flash attention is off" in warnings_for(OUTPUT)


@pytest.mark.skipif(bool(GPUS), reason="there is a GPU")
def test_asking_for_a_gpu_where_there_is_none():
    with pytest.warns(PlacementWarning, match="the model runs on the CPU.*(GGML_CUDA|driver)"):
        load(n_gpu_layers=99, devices=None).close()
    with pytest.raises(InvalidOptionError, match=r"no device 'CUDA0'.*(GGML_CUDA|driver)"):
        load(devices="CUDA0")


@pytest.mark.parametrize(
    "options",
    [
        {"override_tensor": "exps"},
        {"override_tensor": "(=CPU"},
        {"override_tensor": "a=TPU"},
        {"tensor_split": [1, 2, 3]},
    ],
    ids=str,
)
def test_bad_placement_options(options):
    with pytest.raises(InvalidOptionError, match=next(iter(options))):
        load(**options)
