"""What the planner has learnt, kept in the cache folder for the next run."""

import os
from collections.abc import Mapping
from contextlib import suppress
from math import exp, log
from pathlib import Path
from typing import Any

from pyllmtp.decode.planner import Planner
from pyllmtp.load.cost_files import digest, read_state, write_state
from pyllmtp.load.machine import build, hardware
from pyllmtp.load.resources import Resources
from pyllmtp.models.file import ModelFile

FORMAT, VERSION = "pyllmtp-costs", 2
_MAX_FILES = 64
# The options that change a round's cost, besides those that show in where the tensors are.
_OPTIONS = """cache_type_k cache_type_v flash_attn draft_vocab moe_cache_mib split_mode rpc
    cpu_moe_draft devices_draft n_gpu_layers_draft""".split()


def situation_name(file: ModelFile, resources: Resources, options: Mapping[str, Any]) -> str:
    """It changes with the model, its drafters, placement and kernels, the machine and the build."""
    model = resources.model
    return digest(
        [
            file.fingerprint,
            [(source.name, source.state_id) for source in resources.draft_sources],
            [model.tensor_devices(), model.kernels, model.threads, resources.context.snapshots],
            [options[name] for name in _OPTIONS],
            hardware() | build(),
            *(choice.variants for choice in resources.gpu_kernels),
            *filter(None, [options["moe_cache_cpu_share"], options["repack"]]),
        ]
    )


def restore_learnt(path: Path, planner: Planner) -> None:
    version, state = read_state(path, FORMAT, VERSION)
    if not version:
        return
    state = _from_version_1(state) if version == 1 else state
    planner.cost_states = {(size, doublings): costs for size, doublings, costs in state["costs"]}
    for model, (bias, slope) in zip(planner.acceptance, state["acceptance"], strict=True):
        model.bias, model.slope = bias, slope


def save_learnt(path: Path, planner: Planner) -> None:
    if not planner.cost_states:
        return
    costs = [[*bucket, state] for bucket, state in planner.cost_states.items()]
    acceptance = [(model.bias, model.slope) for model in planner.acceptance]
    write_state(path, FORMAT, VERSION, {"costs": costs, "acceptance": acceptance})
    with suppress(OSError):
        for old in sorted(path.parent.glob("*.json"), key=os.path.getmtime)[:-_MAX_FILES]:
            old.unlink()


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """That had the machine's speed in its filter, and a source's wait and step in seconds."""
    costs = []
    for (doublings, size), bucket in state["buckets"]:
        *verify, speed, change, settling = bucket["mean"]
        plain = exp(verify[0] + speed) / size
        entries = [*(cost - verify[0] for cost in verify), change, settling, log(bucket["replay"])]
        for stepwise, queued in (source["steps"] for source in state["sources"]):
            wait, step = queued if any(queued) else stepwise if any(stepwise) else (0, plain / 10)
            entries += [log((wait + step) / plain), log((wait + 4 * step) / (wait + step), 4)]
        costs.append([size, doublings, entries])
    acceptance = [source["acceptance"][0][:2] for source in state["sources"]]
    return {"costs": costs, "acceptance": acceptance}
