"""A device's error, wherever it surfaces, fails the requests and loses no stored conversation."""

import os
import subprocess
import warnings
from pathlib import Path

import pytest

from pyllmtp import DecodeError, ModelLoadError, PlacementWarning
from pyllmtp.llama import native
from pyllmtp.llama.native import lib
from tests.conftest import PROMPT, load, load_family
from tests.devices.workers import only
from tests.makers import synthetic
from tests.server.running import client_for, launched, serving

REQUEST = {"max_tokens": 4, "temperature": 0, "adaptive": False}
STORED, FIRST, SECOND = ([1000 * number + i for i in range(40)] for number in (1, 2, 3))
NEVER = 2**62


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    yield
    lib.mtp_fail_device_call(0)


def count_calls(work):
    lib.mtp_fail_device_call(NEVER)
    work()
    return NEVER - lib.mtp_fail_device_call(0)


def repair(engine):
    """An injected fault leaves the device whole, so one engine can take many."""
    engine._loop.call(engine._model.placement.forget_device_error)


@pytest.mark.parametrize("family", ["tiny", "gemma4"])
def test_a_fault_at_each_call_of_a_request(workers, family):
    def work():
        """A conversation is stored, one is restored, and drafts are verified and rolled back."""
        return engine.generate(FIRST + SECOND[:4], n_max=6, **REQUEST).token_ids

    def prepare():
        return [
            engine.generate(prompt, **REQUEST | {"max_tokens": 1}) for prompt in (FIRST, STORED)
        ]

    with load_family(family, **only(workers[0])) as engine:
        prepare()
        expected = work()
        for number in range(1, 10_000):
            first, _ = prepare()
            assert first.stats.cached_tokens > 30, f"call {number - 1} lost a stored conversation"
            lib.mtp_fail_device_call(number)
            try:
                assert work() == expected
            except DecodeError as error:
                assert "an injected fault" in str(error)
            else:
                assert lib.mtp_fail_device_call(0), f"the fault at call {number} went unnoticed"
                break
            with pytest.raises(DecodeError, match="an injected fault"):
                engine.check_health()
            repair(engine)
    assert number > 50


def test_a_fault_during_a_load(device, monkeypatch):
    """The warm-up gives up a path that fails, with a warning. Any other fault fails the load."""

    def free_with_no_fault(*arguments, free=native._free):
        """A fault in freeing something is ignored on purpose."""
        n_calls_left = lib.mtp_fail_device_call(0)
        free(*arguments)
        lib.mtp_fail_device_call(n_calls_left)

    monkeypatch.setattr(native, "_free", free_with_no_fault)
    n_calls = count_calls(lambda: load(**device[0]).close())
    numbers = sorted({round(n_calls ** (step / 12)) for step in range(12)})
    outcomes = set()
    for number in numbers:
        lib.mtp_fail_device_call(number)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PlacementWarning)
                load(**device[0]).close()
            outcomes.add("warned")
            said = str([str(warning.message) for warning in caught])
        except ModelLoadError as error:
            outcomes.add("refused")
            said = str(error)
        assert "an injected fault" in said, f"at call {number}"
    assert "refused" in outcomes
    with load(**device[0]) as engine:
        assert engine.generate(PROMPT, **REQUEST).token_ids


def test_conversations_can_be_saved_after_a_fault(device, tmp_path):
    with load(**device[0]) as engine:
        for prompt in STORED, FIRST:
            engine.generate(prompt, **REQUEST)
        lib.mtp_fail_device_call(1)
        for _ in range(2):
            with pytest.raises(DecodeError, match=r"failed: .*an injected fault"):
                engine.generate(SECOND, **REQUEST)
        engine.save_session(tmp_path / "saved")
    with load(**device[0]) as engine:
        engine.load_session(tmp_path / "saved")
        assert engine.generate(STORED, **REQUEST).stats.cached_tokens > 30


def test_the_server_reports_a_fault(device):
    with load(**device[0]) as engine, serving(engine) as url, client_for(url) as http:
        assert http.get("/health").status_code == 200
        lib.mtp_fail_device_call(3)
        assert http.post("/completion", json={"prompt": FIRST}).status_code == 500
        reply = http.get("/health")
        assert reply.status_code == 503 and "an injected fault" in reply.text


@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_lost_vulkan_device_ends_the_server(device, tmp_path, call):
    """The driver's own error, through ggml's own handling of it."""
    if not device[0]["devices"].startswith("Vulkan"):
        pytest.skip("this replaces calls to the Vulkan driver")
    library, trigger, folder = tmp_path / "lost.so", tmp_path / "trigger", tmp_path / "cache"
    source = Path(__file__).with_name("lost_device.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    env = os.environ | {"LD_PRELOAD": str(library), "LOSE_AT": call, "LOSE_IF": str(trigger)}
    flags = "-c", 1024, "--port", 0, "--cache-dir", folder, *device[1]
    with launched(synthetic(), *flags, env=env) as process, client_for(process.url) as http:
        for prompt in STORED, FIRST:
            http.post("/completion", json={"prompt": prompt, "n_predict": 2}).raise_for_status()
        trigger.touch()
        assert http.post("/completion", json={"prompt": SECOND}).status_code == 500
        assert http.get("/health").status_code == 503
        assert process.wait(30) == 1
        assert "Vulkan0 failed" in process.rest.result().splitlines()[-1]
    assert list(folder.glob("*.session"))
