"""Drafters in a file of their own, on a device."""

import pytest

from tests.draft.test_drafter_files import FIXED, MAIN_KINDS, PROMPT, with_drafter

REQUEST = FIXED | {"max_tokens": 32}


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_it_drafts_about_as_on_the_cpu(device, kind):
    with with_drafter(kind) as engine:
        expected = engine.generate(PROMPT, **REQUEST)
    with with_drafter(kind, **device[0]) as engine:
        answer, source = (
            engine.generate(PROMPT, **REQUEST),
            engine._loaded.resources.draft_sources[0],
        )
        if "rpc" in device[0]:
            assert source.queues_steps == (kind == "attention model")
    assert answer.token_ids[:4] == expected.token_ids[:4]
    assert answer.stats.accepted > expected.stats.accepted / 2 > 4


@pytest.mark.parametrize("drafter_is_there", [True, False])
def test_a_drafter_has_its_own_devices_and_layers(device, drafter_is_there):
    name = device[0]["devices"]
    apart = (
        {"devices": "none", "devices_draft": name}
        if drafter_is_there
        else {"n_gpu_layers_draft": 0}
    )
    with with_drafter("attention model", **device[0] | apart) as engine:
        drafter = engine._loaded.resources.draft_sources[0].context.model
        assert (name in drafter.tensor_devices().values()) == drafter_is_there
        assert (name in engine.tensor_devices().values()) != drafter_is_there
        assert engine.generate(PROMPT, **REQUEST).stats.accepted > 4
