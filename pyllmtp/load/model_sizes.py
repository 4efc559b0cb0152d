"""A model's sizes for the plan: its weights from the header, and all else from four dry runs."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from pyllmtp.llama.devices import cpu
from pyllmtp.llama.placement import EXPERTS, Placement
from pyllmtp.load.dry_run import DryRun, dry_run
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.host_weights import lazy_bytes, repacked_sizes
from pyllmtp.models.file import LAZY_TABLE, ModelFile
from pyllmtp.options import EngineOptions
from pyllmtp.plan.sizes import HOST, Growth, Layer, ModelSizes

_CONTEXTS, _UBATCHES = (16_384, 65_536), (512, 2048)
_INPUT_TENSORS = "token_embd.weight", "position_embd.weight", LAZY_TABLE


def measure_sizes(files: EngineFiles, options: EngineOptions, placement: Placement) -> ModelSizes:
    """The first device stands for all. If there is none, the CPU does."""
    file, devices = files.model, placement.devices[:1]
    host_rules = [rule for rule in placement.overrides if rule[1].name == HOST]
    on_one = Placement(devices, overrides=[*host_rules, (EXPERTS, cpu())])
    plain: EngineOptions = {"n_batch": None, "moe_cache_mib": 0, "repack": False}
    runs = {
        (n_ctx, n_ubatch): dry_run(files, options | plain | {"n_ubatch": n_ubatch}, on_one, n_ctx)
        for n_ctx, n_ubatch in product(_CONTEXTS, _UBATCHES)
    }

    def growth(size: Callable[[DryRun], int]) -> Growth:
        return Growth.through({settings: size(run) for settings, run in runs.items()})

    def on_device(part: str) -> Growth:
        return growth(lambda run: run.memory[devices[0].name if devices else HOST][part])

    # With no device, the host's share is what a device would not take over.
    host_parts = ["compute", "other", *["head"] * bool(devices)]
    host_parts += [] if options["offload_kqv"] else ["cache"]
    cache = on_device("cache") if options["offload_kqv"] else Growth()
    layers, host_weights = _weights(file, placement, repacked_sizes(file, options))
    n_slots = options["n_parallel"] * options["offload_kqv"]
    return ModelSizes(
        _with_caches(layers, runs[min(runs)], cache, n_slots),
        host_weights - lazy_bytes(file, options, placement),
        compute=on_device("compute"),
        drafting=on_device("head"),
        other=on_device("other") if devices else Growth(),
        host=growth(lambda run: sum(run.memory[HOST][part] for part in host_parts)),
        routed_share=file.routed_share,
    )


def with_uploads(model: ModelSizes) -> ModelSizes:
    """For sizes from the CPU alone. A prefill on a GPU also holds one layer's experts."""
    experts = max(layer.experts + layer.host_experts for layer in model.layers)
    return replace(model, compute=model.compute._replace(fixed=model.compute.fixed + experts))


def _weights(
    file: ModelFile, placement: Placement, repacked: Mapping[str, int]
) -> tuple[list[Layer], int]:
    """Each layer's, and those that stay on the host."""
    n_blocks, host_weights = file.n_layers - 1, 0
    layers = [Counter[str]() for _ in range(n_blocks + 1)]
    for name, size in file.tensor_bytes.items():
        block = re.match(r"blk\.(\d+)\.", name)
        layer = layers[min(int(block[1]), n_blocks) if block else n_blocks]
        is_on_host = name in _INPUT_TENSORS or placement.keeps_on_host(name)
        if name in file.expert_bytes:
            layer["host_experts" if is_on_host else "experts"] += size
            layer["repacked"] += repacked.get(name, 0)
        elif is_on_host:
            host_weights += size
        else:
            layer["weights"] += size
    if "output.weight" not in file.tensor_bytes:  # the last layer gets a copy of the embeddings
        layers[-1]["weights"] += file.tensor_bytes.get("token_embd.weight", 0)
    return [
        Layer(
            x["weights"],
            x["experts"],
            x["host_experts"],
            is_head=i in file.head_layers,
            repacked=x["repacked"],
        )
        for i, x in enumerate(layers)
    ], host_weights


def _with_caches(layers: list[Layer], run: DryRun, cache: Growth, n_slots: int) -> list[Layer]:
    """Divides the `cache` among the layers. A window's part does not grow with the context."""
    states = [n_slots * shape.state_bytes for shape in run.layers]
    fixed = cache.fixed - (1 + run.n_snapshots) * sum(states)
    growing = _shares([shape.cached_values * (not shape.has_window) for shape in run.layers])
    windows = _shares([shape.cached_values * shape.has_window for shape in run.layers])
    of_trunk = [
        layer._replace(
            cache=Growth(
                state + window * fixed, grows * cache.per_token, window * cache.per_batch_token
            ),
            snapshot=state if run.n_snapshots else 0,
        )
        for layer, state, grows, window in zip(layers, states, growing, windows, strict=False)
    ]
    return of_trunk + layers[len(of_trunk) :]


def _shares(sizes: Sequence[int]) -> list[float]:
    return [size / sum(sizes) if any(sizes) else 1 / len(sizes) for size in sizes]
