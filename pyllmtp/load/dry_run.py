"""A load that allocates nothing, to learn what a real one would need and where it would run."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import NamedTuple

from pyllmtp.llama import flush_log, vision
from pyllmtp.llama.context import Operation
from pyllmtp.llama.device_checks import saves_undo_states_on_device
from pyllmtp.llama.model import LayerShape, Model
from pyllmtp.llama.placement import Placement
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.fallbacks import find_fallbacks, find_missing_gpu
from pyllmtp.load.host_weights import experts_to_repack
from pyllmtp.load.resources import create_contexts, device_errors_fail_the_load
from pyllmtp.options import EngineOptions
from pyllmtp.plan.sizes import Memory

_TOKENIZER_BYTES = 400  # for each token: its text, its merges, and the maps over them


class DryRun(NamedTuple):
    memory: Memory  # a table that is left on disk counts among the host's weights
    mappable: int  # of those; ggml may repack the others
    layers: list[LayerShape]
    n_snapshots: int
    warnings: list[str]
    operations: list[Operation]  # of the model's own passes, if it has devices


def dry_run(files: EngineFiles, options: EngineOptions, placement: Placement, n_ctx: int) -> DryRun:
    memory: dict[str, Counter[str]] = defaultdict(Counter)
    with ExitStack() as owner, device_errors_fail_the_load(placement):
        model = Model(
            files.model.path,
            options,
            placement,
            with_head=files.head_inside,
            dry=True,
            values={**(options["override_kv"] or {}), **files.model.without_tokenizer},
        )
        owner.enter_context(model)
        context, embedder, sources = create_contexts(model, files, options, n_ctx, owner)
        placement.check_devices()

        for device, weights, cache, compute, _ in (buffers := context.memory()):
            memory[device].update(weights=weights, cache=cache, compute=compute)
        for device, _, cache, compute, _ in (
            embedder.memory() if embedder and embedder is not context else ()
        ):
            memory[device]["other"] += cache + compute
        for source in sources:
            for device, size in source.memory().items():
                memory[device]["head"] += size
        if sources and saves_undo_states_on_device(context):
            for device, size in model.recurrent_state_bytes().items():
                memory[device]["other"] += options["n_parallel"] * size
        logits_bytes = 4 * (context.max_outputs + (embedder.max_outputs if embedder else 0))
        memory["CPU"]["other"] += sum(sum(a.tensor_bytes.values()) for a, _ in files.adapters)
        memory["CPU"]["other"] += model.n_vocab * (_TOKENIZER_BYTES + logits_bytes)
        memory["CPU"]["other"] += sum(experts_to_repack(model, files.model, options).values())
        if files.projector:
            for device, size in vision.measure(files.projector.path, model, options)[0].items():
                memory[device]["other"] += size
        layers, operations, warnings = model.layers(), [], []
        if placement.devices and context is not embedder:
            operations = context.operations()
            warnings = find_fallbacks(operations, placement, sources, options)
    flush_log(quietly=True)
    warnings = find_missing_gpu(placement, options) + warnings
    mappable = sum(buffer.mappable for buffer in buffers)
    return DryRun(memory, mappable, layers, context.snapshots, warnings, operations)
