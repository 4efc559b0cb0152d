"""A whole load: from a model's name to a running engine thread."""

import logging
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyllmtp.cache.checkpoint_costs import CheckpointCosts
from pyllmtp.cache.files import Origin, session_path
from pyllmtp.cache.folder import Folder
from pyllmtp.cache.prefix import PrefixCache
from pyllmtp.cache.slots import ModelSlots
from pyllmtp.chat.template import template_source
from pyllmtp.decode.drafter import Drafter
from pyllmtp.decode.engine_loop import EngineLoop
from pyllmtp.decode.engine_thread import Shutdown
from pyllmtp.decode.planner import Planner
from pyllmtp.decode.repeatable import RepeatablePlanners
from pyllmtp.decode.scheduler import Scheduler
from pyllmtp.decode.target import ModelTarget
from pyllmtp.errors import PlacementWarning
from pyllmtp.llama import LLAMA_COMMIT
from pyllmtp.llama.context_params import ROPE_OPTIONS
from pyllmtp.load import cost_files
from pyllmtp.load.attempts import load_what_works
from pyllmtp.load.cost_table import CostTable, tables_of
from pyllmtp.load.engine_files import EngineFiles, find_with_profile
from pyllmtp.load.head_status import log_head_status, log_unused_sources
from pyllmtp.load.kernel_choice import choose_gpu_kernels
from pyllmtp.load.kernel_coverage import log_low_coverage
from pyllmtp.load.learnt_costs import restore_learnt, save_learnt, situation_name
from pyllmtp.load.plan import LoadPlan, make_plan
from pyllmtp.load.plan_messages import check_fit, decisions, plan_warnings
from pyllmtp.load.resources import Resources, device_errors_fail_the_load, load_resources
from pyllmtp.models.locate import Name
from pyllmtp.options import EngineOptions, resolve
from pyllmtp.system.progress import progress_bar

logger = logging.getLogger("pyllmtp")

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 512 << 20, 8192 << 20  # bounds of the default budget
_UNLIMITED_BYTES = 2**62
_SHAPE_THE_STATE = ["kv_unified", "override_kv", *ROPE_OPTIONS]
# When the engine closes, a pass that takes longer is aborted. Its work is then not kept.
_LAST_PASS_SECONDS = 3.0


@dataclass(frozen=True)
class LoadedEngine:
    files: EngineFiles
    options: EngineOptions
    template: str | None  # the chat template, if it is not the model's own
    resources: Resources
    origin: Origin
    cache: PrefixCache
    loop: EngineLoop
    warnings: list[str]

    def check_health(self) -> None:
        with self.loop.using_model():
            self.resources.model.placement.raise_known_failure()


def load_engine(model: Name, given: Mapping[str, Any]) -> LoadedEngine:
    """Its warnings point at whoever called its caller."""
    found, given = find_with_profile(model, given)
    template = template_source(resolve(EngineOptions, given)["chat_template"])

    def load(plan: LoadPlan) -> tuple[Resources, list[str]]:
        files, options, of_the_plan = (
            plan.files,
            plan.options,
            check_fit(plan) + plan_warnings(plan),
        )
        for topic, decision in decisions(plan).items():
            logger.info("%s: %s", topic.title(), decision)
        for warning in of_the_plan:
            warnings.warn(warning, PlacementWarning, stacklevel=5)
        _ = files.model.fingerprint, files.model.tensor_fingerprint  # it may be replaced later
        gpu_kernels = []  # tried now, while the cards' memory is still free
        if options["kernels"] != "stock":
            gpu_kernels = choose_gpu_kernels(plan.placement.devices, plan.operations)
        with progress_bar("Loading", 100, options["progress"]) as bar:

            def show(share: float) -> None:
                bar.update(100 * share - bar.n)

            loaded = load_resources(files, options, plan.placement, plan.n_ctx, gpu_kernels, show)
            return loaded, of_the_plan

    plan, (resources, of_the_plan) = load_what_works(found, partial(make_plan, given=given), load)
    files, options = plan.files, plan.options
    with ExitStack() as on_failure:
        on_failure.callback(resources.close)
        log_head_status(files.model, files.head, files.head_problem, files.drafter)
        log_unused_sources(options)
        log_low_coverage(files.model, resources.model)
        for warning in resources.warnings:
            warnings.warn(warning, PlacementWarning, stacklevel=3)
        origin = _session_origin(files, resources, options)
        uploads_experts = bool(plan.n_host_expert_layers and options["op_offload"])
        target = ModelTarget(resources.context, uploads_experts)
        cache = _create_cache(origin, resources, plan, CheckpointCosts(target.min_prefill_batch))
        loop = _start_loop(plan, resources, cache, target)
        on_failure.pop_all()
    all_warnings = [*of_the_plan, *resources.warnings]
    return LoadedEngine(files, options, template, resources, origin, cache, loop, all_warnings)


def _session_origin(files: EngineFiles, resources: Resources, options: EngineOptions) -> Origin:
    file, settings = files.model, {name: options.get(name) for name in _SHAPE_THE_STATE}
    settings["lora"] = [(adapter.checksum, scale) for adapter, scale in files.adapters]
    changed = "".join(f", {k}={v}" for k, v in settings.items() if v or type(v) is float)
    state_ids = (source.state_id for source in resources.draft_sources)
    return Origin(
        file.fingerprint,
        file.path.name,
        f"{options['cache_type_k']}/{options['cache_type_v']}",
        f"llama.cpp {LLAMA_COMMIT}, {options['n_parallel']} slots{changed}",
        "; ".join(filter(None, state_ids)),
        file.tensor_fingerprint,
    )


def _create_cache(
    origin: Origin, resources: Resources, plan: LoadPlan, costs: CheckpointCosts
) -> PrefixCache:
    options = plan.options
    if (mib := options["cache_ram_mib"]) is None:
        budget = min(
            max(plan.free.host_spare(plan.memory) // 2, _MIN_CACHE_BYTES), _MAX_CACHE_BYTES
        )
    else:
        budget = _UNLIMITED_BYTES if mib < 0 else mib << 20
    folder = None
    if options["cache_dir"] is not None:
        folder = Folder(session_path(options["cache_dir"]), origin, options["cache_dir_mib"] << 20)
    slots = ModelSlots(resources.context, resources.draft_sources)
    n_slots, n_checkpoints = options["n_parallel"], options["ctx_checkpoints"]
    n_shared_cells = plan.n_ctx if options["kv_unified"] and n_slots > 1 else 0
    return PrefixCache(slots, n_slots, budget, folder, n_checkpoints, n_shared_cells, costs)


def _start_loop(
    plan: LoadPlan, resources: Resources, cache: PrefixCache, target: ModelTarget
) -> EngineLoop:
    """From here on, the engine thread owns the cache and the resources, and will close them."""
    model, context, sources = resources.model, resources.context, resources.draft_sources
    file, options = plan.files.model, plan.options
    planner = Planner(sources, target.max_rollback)
    situation = situation_name(file, resources, options)
    learnt = cost_files.costs_folder() / f"{situation}.json" if options["profile"] else None
    if learnt:
        restore_learnt(learnt, planner)
    repeatable = None
    if sources and not resources.is_width_invariant:
        with device_errors_fail_the_load(model.placement):
            table = CostTable(tables_of(file) / situation, context, sources, target.max_rollback)
        repeatable = RepeatablePlanners(sources, target.max_rollback, table)
    drafter = Drafter(sources, options["p_min"], context.max_outputs)
    scheduler = Scheduler(planner, drafter, target, cache, options["n_parallel"], repeatable)

    def begin_closing() -> None:
        context.abort_passes_after(_LAST_PASS_SECONDS)
        cache.start_writing()

    def save() -> None:
        if learnt:
            save_learnt(learnt, planner)
        cache.close()

    shutdown = Shutdown(resources.close, begin_closing, save)
    single_threaded = model.threads == model.prompt_threads == 1 and not model.placement.devices
    return EngineLoop(scheduler, shutdown, survives_fork=single_threaded)
