"""Deciding the context size and the placement, and refusing what cannot fit, before any load."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pyllmtp.errors import ModelLoadError
from pyllmtp.llama.context import Operation
from pyllmtp.llama.context_params import model_context_params
from pyllmtp.llama.devices import cpu
from pyllmtp.llama.placement import Placement
from pyllmtp.load.dry_run import dry_run
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.options import EngineOptions

MARGIN = 1 << 30  # left free on each device, as llama-server does
_SHARED = "integrated GPU"  # a part of the host's needs
_fitting = threading.Lock()  # llama.cpp's fit swaps the global logger


@dataclass(frozen=True)
class LoadPlan:
    placement: Placement
    n_ctx: int
    memory: dict[str, Counter[str]]  # by device: bytes of weights, cache, compute, head and other
    warnings: list[str]
    spare_host_memory: int
    operations: list[Operation]  # of a pass, if the model has devices
    reduced: bool = False  # whether the context or the GPU's share was cut to fit the memory


def free_memory(placement: Placement) -> dict[str, int]:
    return {device.name: device.memory()[0] for device in [*placement.all_devices, cpu()]}


def make_plan(files: EngineFiles, options: EngineOptions) -> LoadPlan:
    """Use the options as given if they fit. Otherwise llama.cpp adjusts those left unset."""
    placement = Placement.from_options(options, files.model.head_layers)
    n_ctx = options["n_ctx"] or _default_context(files, options)
    plan, free = _measure(files, options, placement, n_ctx), free_memory(placement)
    needs = _needs(plan.memory, placement, free)
    targets = _fit_targets(placement, options)
    fits = all(needs[name].total() + targets[name] <= free[name] for name in needs)
    if fits or not options["fit"] or files.model.only_embeds:
        return plan

    # llama.cpp counts only the model, its cache and its snapshots. Add the rest to the margins.
    margins = {
        name: targets[name] + plan.memory[name]["head"] + plan.memory[name]["other"]
        for name in free
    }
    for device in placement.devices:
        if device.shares_host_memory:  # leave the host its part of the one pool
            hosts_own = max(0, free["CPU"] - free[device.name])
            margins[device.name] += max(0, plan.memory["CPU"].total() - hosts_own)
    margins["CPU"] += cpu().memory()[1] - free["CPU"]
    context = model_context_params(options, n_ctx, files.drafts_often, len(placement.devices))
    if not options["n_ctx"]:
        context.n_ctx = 0
    with _fitting:
        path, least = files.model.path, options["fit_ctx"]
        fitted = placement.fitted(path, files.head_inside, context, margins, least)
    if options["n_gpu_layers"] is not None:
        fitted = placement
    fitting = min(n_ctx, context.n_ctx or n_ctx)
    if fitted is placement and fitting == n_ctx:
        return plan
    return replace(_measure(files, options, fitted, fitting), reduced=True)


def _default_context(files: EngineFiles, options: EngineOptions) -> int:
    if per_slot := options["kv_unified_per_slot"]:
        return per_slot * options["n_parallel"]
    overridden = (options["override_kv"] or {}).get(f"{files.model.architecture}.context_length")
    return overridden if type(overridden) is int else files.model.number("context_length") or 4096


def _fit_targets(placement: Placement, options: EngineOptions) -> dict[str, int]:
    """The bytes to leave free on each device. The last given value also holds for later devices."""
    given = options["fit_target"]
    sizes = [mib << 20 for mib in given] if isinstance(given, Sequence) else [MARGIN]
    devices = enumerate(placement.all_devices or [cpu()])
    return {"CPU": MARGIN} | {device.name: sizes[min(i, len(sizes) - 1)] for i, device in devices}


def why_it_cannot_fit(plan: LoadPlan, options: EngineOptions) -> str | None:
    return next((shortage.message for shortage in _shortages(plan, options)), None)


def check_fit(plan: LoadPlan, options: EngineOptions) -> list[str]:
    """Refuse a plan that exceeds free memory, or return warnings if the user insists on it.

    A driver may spill into host memory, as AMD's does. The host has nowhere to spill to.
    """
    insists = not options["fit"] or None not in (options["n_gpu_layers"], options["n_ctx"])
    shortages = list(_shortages(plan, options))
    for shortage in shortages:
        if not insists or not shortage.is_a_devices:
            raise ModelLoadError(shortage.message)
    return [f"{shortage.message} Trying as it is, which may be slow." for shortage in shortages]


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


class _Shortage(NamedTuple):
    message: str
    is_a_devices: bool  # false if the host's own needs exceed its free memory


def _shortages(plan: LoadPlan, options: EngineOptions) -> Iterator[_Shortage]:
    free = free_memory(plan.placement)
    for name, needs in _needs(plan.memory, plan.placement, free).items():
        if name == "CPU" and options["load_mode"] in ("auto", "mmap"):
            del needs["weights"]  # mapped weights can be paged out
        if needs.total() <= free[name] or not free[name]:  # some devices do not report memory
            continue
        parts = ", ".join(f"{part} {gib(size)}" for part, size in needs.most_common() if size)
        is_a_devices = name != "CPU" or needs.total() - needs[_SHARED] <= free[name]
        moves = " or n_gpu_layers, set cpu_moe," if name != "CPU" else ""
        yield _Shortage(
            f"With n_ctx={plan.n_ctx} the model needs {gib(needs.total())} on {name} ({parts}), "
            f"and {gib(free[name])} is free. Lower n_ctx{moves} or n_ubatch, set cache_type_k and "
            "cache_type_v to q8_0, or take a smaller quantization.",
            is_a_devices,
        )


def _needs(
    memory: dict[str, Counter[str]], placement: Placement, free: dict[str, int]
) -> dict[str, Counter[str]]:
    """What each device that is used must have free. An integrated GPU's needs are the host's too.

    Such a GPU may also have memory that the firmware set aside for it. No back end reports how
    much, but it is at least what the GPU has free beyond the host's.
    """
    needs = {name: memory[name].copy() for name in free if name in memory}
    for device in placement.all_devices:
        if device.shares_host_memory and device.name in needs:
            set_aside = max(0, free[device.name] - free["CPU"])
            needs["CPU"][_SHARED] += max(0, needs[device.name].total() - set_aside)
    return needs


def _measure(
    files: EngineFiles, options: EngineOptions, placement: Placement, n_ctx: int
) -> LoadPlan:
    memory, warnings, operations = dry_run(files, options, placement, n_ctx)
    free = free_memory(placement)
    spare = free["CPU"] - _needs(memory, placement, free)["CPU"].total()
    return LoadPlan(placement, n_ctx, memory, warnings, spare, operations)
