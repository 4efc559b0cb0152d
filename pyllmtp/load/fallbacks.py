"""Warnings for work that was meant for a GPU, but runs on the CPU or by a slow path."""

import re
from collections.abc import Iterator, Mapping, Sequence

from pyllmtp.draft.families import SharedCacheHead
from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.context import Operation
from pyllmtp.llama.devices import backend_features
from pyllmtp.llama.missing_gpu import gpu_problems, why_no_gpu
from pyllmtp.llama.placement import Placement
from pyllmtp.options import EngineOptions

_ATTENTION = "FLASH_ATTN_EXT"


def find_missing_gpu(placement: Placement, options: EngineOptions) -> list[str]:
    wants_cpu = options["devices"] is not None or options["n_gpu_layers"] == 0
    expects_gpu = options["n_gpu_layers"] or gpu_problems()
    if placement.devices or wants_cpu or not expects_gpu:
        return []
    return [
        f"No GPU can be used, so the model runs on the CPU. {why_no_gpu()} To choose the CPU, set "
        "devices='none' (-dev none)."
    ]


def find_fallbacks(
    operations: list[Operation],
    placement: Placement,
    sources: Sequence[DraftSource],
    options: EngineOptions,
) -> list[str]:
    features = backend_features()
    found = list(judge(operations, placement, options, "", features))
    for source in sources:
        suffix = "" if isinstance(source, SharedCacheHead) else "_draft"  # of its cache's options
        for context in source.contexts():
            found += judge(context.operations(), context.model.placement, options, suffix, features)
    return list(dict.fromkeys(found))


def judge(
    operations: list[Operation],
    placement: Placement,
    options: Mapping[str, object],
    suffix: str,
    features: dict[str, dict[str, str]],
) -> Iterator[str]:
    names = f"cache_type_k{suffix}", f"cache_type_v{suffix}"
    pair = f"{options[names[0]]}-{options[names[1]]}"
    remedy = f"Set {names[0]} and {names[1]} both to f16, or both to q8_0"
    backends = {device.name: device.backend for device in placement.devices}
    offloaded = [op for op in operations if op.meant_for != "CPU"]

    for op in offloaded:
        compiled = features.get(backends.get(op.runs_on, ""), {}).get("FA_QUANTS", "all").split(",")
        if op.kind == _ATTENTION and op.runs_on == "CPU":
            yield (
                f"Attention runs on the CPU, because {op.meant_for} has no flash attention for a "
                f"{pair} cache at this head size. {remedy}, or set flash_attn=False."
            )
        elif op.kind == _ATTENTION and not {pair, "all"} & {*compiled} and pair != "f16-f16":
            yield (
                f"{op.runs_on} converts the whole {pair} cache to f16 on every call. {remedy}, or "
                f"reinstall with CMAKE_ARGS=-DGGML_CUDA_FA_QUANTS={pair} among your flags."
            )
        elif op.runs_on == "CPU" and op.weights and not placement.overridden(op.weights):
            name = re.sub(r"^blk\.\d+\.", "", op.weights)  # one warning for all layers
            yield (
                f"{name} ({op.kind}) runs on the CPU, because {op.meant_for} refuses its type or "
                "size. Take another quantization of the model, or another back end."
            )
        elif op.runs_on == "CPU" and not op.weights:
            yield f"{op.kind} runs on the CPU, as {op.meant_for} lacks it. Try another back end."

    attends_on_gpu = any(".attn_output." in op.weights for op in offloaded)
    flash = any(op.kind == _ATTENTION for op in operations)
    if attends_on_gpu and not flash and options["flash_attn"] == "auto":
        yield (
            f"Flash attention is off, because the GPU has none for a {pair} cache at this head "
            f"size. Long contexts will be slow. {remedy}, or set flash_attn=False to accept it."
        )
