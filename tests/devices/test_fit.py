"""Fitting to a small device. Its free memory is faked, and the needs are real."""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from pyllmtp import Engine, ModelLoadError, PlacementWarning
from pyllmtp.cli import main
from pyllmtp.llama.devices import Device
from pyllmtp.load.expert_speeds import expert_speeds
from pyllmtp.load.free_memory import Described
from pyllmtp.load.plan_messages import plan_warnings, why_it_cannot_fit
from pyllmtp.plan.machine import Speeds
from tests.conftest import MODELS, PROMPT
from tests.devices.workers import Worker, only
from tests.load.test_plan import big_model, plan_for, with_table
from tests.makers import ROOT, synthetic

MIB = 2**20


@pytest.fixture
def free_on_devices(monkeypatch):
    def report(*sizes, real=Device.memory):
        left = iter(sizes)
        by_name = functools.cache(lambda name: next(left, sizes[-1]))

        def memory(device):
            return real(device) if device.kind == "CPU" else (by_name(device.name),) * 2

        monkeypatch.setattr(Device, "memory", memory)

    return report


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_weights_move_to_the_cpu_to_leave_room_for_the_head(device, model, free_on_devices):
    path, name = MODELS[model](), device[0]["devices"]
    options = device[0] | {"n_ctx": 1024, "n_ubatch": 512, "fit_target": 0}
    whole = plan_for(path, **options).memory[name]
    assert whole["head"] > 2 * MIB  # so a plan that forgot it would change nothing
    free_on_devices(room := whole.total() - 2 * MIB)

    assert 0 < plan_for(path, **options).memory[name].total() <= room
    with Engine(path, **options) as engine:
        moved = [n for n, d in engine.tensor_devices().items() if "blk." in n and d == "CPU"]
        assert moved and all("_exps" in n for n in moved) == (model == "tiny-moe")
        assert engine.generate(PROMPT, max_tokens=16, adaptive=False).stats.accepted


def test_a_placement_that_was_given_is_refused_rather_than_changed(device, free_on_devices):
    free_on_devices(MIB)
    with pytest.raises(
        ModelLoadError, match=f"on {device[0]['devices']} .*n_gpu_layers, set cpu_moe"
    ):
        Engine(MODELS["tiny"](), n_gpu_layers=99, **device[0])


@pytest.mark.parametrize("insisting", [{"n_gpu_layers": 99}, {"fit": False}], ids=str)
def test_a_plan_that_the_user_insists_on_is_tried(device, free_on_devices, insisting):
    free_on_devices(MIB)
    with pytest.warns(PlacementWarning) as caught:
        engine = Engine(MODELS["tiny"](), n_ctx=1024, **insisting, **device[0])
    with engine:
        assert any("is free" in str(w.message) and "Trying" in str(w.message) for w in caught)
        assert {d for n, d in engine.tensor_devices().items() if "blk." in n} != {"CPU"}
        assert engine.generate(PROMPT, max_tokens=4).text


def test_35b_on_a_small_card_with_no_flags(workers, free_on_devices, free_memory):
    free_on_devices(7000 * MIB), free_memory(28 << 30)
    plan = plan_for(big_model(), **(options := only(workers[0])))
    on_card, room = plan.memory[options["devices"][0]], (7000 - 1024) * MIB
    assert (plan.n_ctx, plan.settings.n_ubatch, plan.settings.n_max) == (65_536, 4096, 4)
    assert plan.files.head and not plan_warnings(plan)
    assert 0.85 * room < on_card.total() <= room

    # A worker prefills without the host's experts, so it lacks the buffer that a card has for them.
    absent = plan_for(big_model(), Described([7000 * MIB]), **plan.chosen).memory["GPU0"]
    uploads = sum(plan.files.model.expert_bytes.values()) // 41
    assert absent.total() - uploads == pytest.approx(on_card.total(), rel=0.03)


def test_two_cards_are_both_filled(workers, free_on_devices, free_memory):
    free_on_devices(*(sizes := [6000 * MIB, 12_000 * MIB])), free_memory(28 << 30)
    plan = plan_for(big_model(), **only(*workers))
    assert plan.n_ctx == 65_536 and 0 < plan.settings.n_cpu_moe < 30
    for card, size in zip(plan.free.cards, sizes, strict=True):
        assert 0.85 < plan.memory[card.name].total() / (size - 1024 * MIB) <= 1


@pytest.mark.parametrize(
    "given",
    [
        {"n_ctx": 20_000},
        {"n_ubatch": 512},
        {"n_cpu_moe": 40},
        {"moe_cache_mib": 0},
        {"load_mode": "mmap"},
    ],
    ids=str,
)
def test_what_was_given_stays(workers, free_on_devices, free_memory, monkeypatch, given):
    free_on_devices(9000 * MIB), free_memory(28 << 30)
    monkeypatch.setattr(
        "pyllmtp.load.plan.expert_speeds", lambda *_: Speeds(30e9, 30e9, 50e9, 50e9)
    )
    monkeypatch.setattr(Device, "can_pin", True)
    plan = plan_for(big_model(), **given, **only(workers[0]))
    assert plan.options.items() >= given.items() and not why_it_cannot_fit(plan)
    assert (
        plan.chosen.keys()
        == {"n_ctx", "n_ubatch", "n_cpu_moe", "moe_cache_mib", "load_mode"} - given.keys()
    )


def test_the_launch_line_gives_the_same_plan(workers, free_on_devices, free_memory, capsys):
    def inspected(*arguments):
        assert main(["inspect", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    free_on_devices(7000 * MIB), free_memory(28 << 30)
    flags = "--rpc", workers[0].endpoint, "-dev", only(workers[0])["devices"][0]
    first = inspected(str(big_model()), *flags, "--api-key", "sesame")
    assert (
        first["verdict"]
        == f"fits, with the experts of {first['chosen']['n_cpu_moe']} layers in RAM"
    )
    assert "sesame" not in first["launch_line"]
    again = inspected(*shlex.split(first["launch_line"])[2:], "--fit", "off")
    assert again["memory"] == first["memory"] and not again["chosen"]


def test_a_planned_cache_loads_and_a_seed_repeats(
    device, free_on_devices, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr("pyllmtp.load.cost_files.costs_folder", lambda: tmp_path)
    monkeypatch.setattr("pyllmtp.load.plan.expert_speeds", lambda *_: Speeds(1e9, 1e9, 50e9, 50e9))
    path, options = synthetic("tiny-many-experts"), device[0] | {"n_ctx": 512, "fit_target": 0}
    free_on_devices(plan_for(path, **options).memory[options["devices"]].total() - 60 * MIB)
    with caplog.at_level("INFO", "pyllmtp"), Engine(path, **options) as engine:
        first, second = (engine.generate(PROMPT, seed=1, max_tokens=12, logprobs=0) for _ in "ab")
    assert first.logprobs == second.logprobs
    assert re.search(
        r"Context: 512 .*\n.*Weights: .* of 4 layers .* cached on .*\n.*Memory: ", caplog.text
    )


def test_speeds_are_measured_once(device, monkeypatch, tmp_path):
    monkeypatch.setattr("pyllmtp.load.cost_files.costs_folder", lambda: tmp_path)
    plan = plan_for(MODELS["tiny-moe"](), n_ctx=512, **device[0])
    arguments = plan.placement.devices[0], plan.files.model, plan.options
    speeds = expert_speeds(*arguments)
    assert min(speeds) > 0 and expert_speeds(*arguments) == speeds


@pytest.fixture
def integrated(workers, monkeypatch):
    monkeypatch.setattr(Device, "shares_host_memory", property(lambda d: d.kind != "CPU"))
    return only(workers[0])


@pytest.mark.parametrize("set_aside", [0, 8 << 30])
def test_an_integrated_gpu_takes_its_memory_from_the_host(
    integrated, free_on_devices, free_memory, set_aside
):
    """Like AMD's driver, it reports the host's memory as free, whoever holds it."""
    free_on_devices(psutil.virtual_memory().total + set_aside), free_memory(2 << 30)
    problem = why_it_cannot_fit(plan_for(synthetic("0.8b", hollow=True), n_ctx=2**18, **integrated))
    assert ("integrated GPU" in problem) if not set_aside else not problem


def test_beside_an_integrated_gpu_nothing_is_mapped_unless_asked(
    integrated, free_on_devices, free_memory
):
    free_on_devices(psutil.virtual_memory().total), free_memory(4 << 30)
    usual, mapped, lazy = (
        plan_for(with_table(), n_ctx=4096, **integrated, **options)
        for options in ({}, {"load_mode": "mmap"}, {"lazy_mode": "on"})
    )
    assert "--lazy-mode on" in why_it_cannot_fit(usual)
    for plan in mapped, lazy:
        assert not why_it_cannot_fit(plan) and not plan.is_reduced
        assert plan.settings.n_ubatch == 2048


FILL = """
import json, sys
from pyllmtp import Engine
with Engine(sys.argv[1], **json.loads(sys.argv[2])) as engine:
    engine.generate(list(range(100, 90 + engine.n_ctx)), adaptive=False, ignore_eos=True)
    print("full", flush=True)
    sys.stdin.read()
"""


def filled(path, options, **how):
    command = [sys.executable, "-c", FILL, path, json.dumps(options | {"profile": False})]
    child = subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **how
    )
    assert child.stdout.readline() == b"full\n"
    return child


def planned_for_three_quarters(path, options, free_on_devices):
    """Options that repeat the plan for a device that is too small, and what that device needs."""
    options = options | {"fit_target": 0, "kernels": "stock"}
    whole = plan_for(path, **options)
    free_on_devices(whole.memory[name := whole.free.cards[0].name].total() * 3 // 4)
    plan = plan_for(path, **options)
    assert plan.is_reduced
    return options | plan.chosen | {"moe_cache_mib": 0}, plan.memory[name].total()


def test_a_worker_takes_what_was_planned(free_on_devices):
    """The model is large enough to outweigh the worker's own graphs and messages."""
    with closing(Worker(threads=2)) as worker:
        path, process = synthetic("0.8b"), psutil.Process(worker.process.pid)
        options, planned = planned_for_three_quarters(
            path, only(worker) | {"n_ctx": 128}, free_on_devices
        )
        options["devices"], before = "RPC0", process.memory_info().rss
        with filled(path, options):
            assert process.memory_info().rss - before == pytest.approx(planned, rel=0.05)


def test_vulkan_takes_what_was_planned(device, free_on_devices, tmp_path):
    if not device[0]["devices"].startswith("Vulkan"):
        pytest.skip("it reads Vulkan's log of allocations")
    path, environment = synthetic("tiny-many-experts"), os.environ | {"GGML_VK_MEMORY_LOGGER": "1"}
    options, planned = planned_for_three_quarters(
        path, device[0] | {"n_ctx": 1024}, free_on_devices
    )
    with (tmp_path / "log").open("w") as log, filled(path, options, env=environment, stderr=log):
        taken = peak_device_bytes((tmp_path / "log").read_text())
    assert taken == pytest.approx(planned, rel=0.05)


def peak_device_bytes(log):
    """The software device calls pinned host memory its own too, so the line before must tell."""
    held, peak, is_hosts = {}, 0, False
    for line in log.splitlines():
        if found := re.search(r": ([+-])([\d.]+) (\w+) \w+ at (\w+)", line):
            sign, size, unit, place = found.groups()
            is_new = sign == "+" and not is_hosts
            held[place] = is_new * float(size) * 1024 ** "BKMG".index(unit[0])
            peak, is_hosts = max(peak, sum(held.values())), is_hosts and sign == "-"
        is_hosts |= "host_malloc" in line or "staging" in line
    return peak
