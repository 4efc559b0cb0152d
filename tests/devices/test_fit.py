"""Fitting to a small device. Its size is faked by a margin that takes up the rest."""

import pytest

from pyllmtp import Engine, ModelLoadError
from pyllmtp.llama.devices import Device
from pyllmtp.load import plan
from tests.conftest import MODELS, PROMPT
from tests.load.test_plan import plan_for


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_layers_move_to_the_cpu_to_leave_room_for_the_head(device, model, monkeypatch):
    path, options, name = MODELS[model](), device[0] | {"n_ctx": 1024}, device[0]["devices"]
    whole = plan_for(path, **options)
    room = whole.memory[name].total() - (2 << 20)
    free = plan.free_memory(whole.placement)
    monkeypatch.setattr(plan, "MARGIN", free[name] - room)
    monkeypatch.setattr(plan, "free_memory", lambda _: free)

    fitted = plan_for(path, **options)
    assert whole.memory[name]["head"] > 2 << 20  # so a fit that forgot it would change nothing
    assert 0 < fitted.memory[name].total() <= room
    with Engine(path, **options) as engine:
        assert {"CPU", name} == {d for n, d in engine.tensor_devices().items() if "blk." in n}
        assert engine.generate(PROMPT, max_tokens=16, adaptive=False).stats.accepted


def test_a_placement_that_was_given_is_refused_rather_than_changed(device, monkeypatch):
    memory = Device.memory
    monkeypatch.setattr(
        Device, "memory", lambda d: memory(d) if d.kind == "CPU" else (2**20, 2**30)
    )
    with pytest.raises(
        ModelLoadError, match=f"on {device[0]['devices']} .*n_gpu_layers, set cpu_moe"
    ):
        Engine(MODELS["tiny"](), n_ctx=1024, n_gpu_layers=99, **device[0])
