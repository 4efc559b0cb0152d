"""Connects loaded resources into a prefix cache, a scheduler and a running engine thread."""

from pyllmtp.cache.files import Origin, session_path
from pyllmtp.cache.folder import Folder
from pyllmtp.cache.prefix import PrefixCache
from pyllmtp.cache.slots import ModelSlots
from pyllmtp.decode.depth import DepthPolicy
from pyllmtp.decode.drafter import Drafter
from pyllmtp.decode.engine_loop import EngineLoop
from pyllmtp.decode.engine_thread import Shutdown
from pyllmtp.decode.scheduler import Scheduler
from pyllmtp.decode.target import ModelTarget
from pyllmtp.llama import LLAMA_COMMIT
from pyllmtp.llama.context_params import ROPE_OPTIONS
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.learnt_costs import LearntCosts
from pyllmtp.load.plan import LoadPlan
from pyllmtp.load.resources import Resources
from pyllmtp.models.file import ModelFile
from pyllmtp.options import EngineOptions

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 512 << 20, 8192 << 20  # bounds of the default budget
_UNLIMITED_BYTES = 2**62
_SHAPE_THE_STATE = ["kv_unified", "override_kv", *ROPE_OPTIONS]
# When the engine closes, a pass that takes longer is aborted. Its work is then not kept.
_LAST_PASS_SECONDS = 3.0


def session_origin(files: EngineFiles, resources: Resources, options: EngineOptions) -> Origin:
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


def create_cache(
    origin: Origin, resources: Resources, options: EngineOptions, plan: LoadPlan
) -> PrefixCache:
    if (mib := options["cache_ram_mib"]) is None:
        budget = min(max(plan.spare_host_memory // 2, _MIN_CACHE_BYTES), _MAX_CACHE_BYTES)
    else:
        budget = _UNLIMITED_BYTES if mib < 0 else mib << 20
    folder = None
    if options["cache_dir"] is not None:
        folder = Folder(session_path(options["cache_dir"]), origin, options["cache_dir_mib"] << 20)
    slots = ModelSlots(resources.context, resources.draft_sources)
    n_slots, n_checkpoints = options["n_parallel"], options["ctx_checkpoints"]
    n_shared_cells = plan.n_ctx if options["kv_unified"] and n_slots > 1 else 0
    return PrefixCache(slots, n_slots, budget, folder, n_checkpoints, n_shared_cells)


def start_loop(
    file: ModelFile, resources: Resources, cache: PrefixCache, options: EngineOptions
) -> EngineLoop:
    """From here on, the engine thread owns the cache and the resources, and will close them."""
    model, sources = resources.model, resources.draft_sources
    target = ModelTarget(resources.context)
    policy = DepthPolicy(sources, target.max_rollback)
    learnt = LearntCosts(file, resources, options) if options["profile"] and sources else None
    if learnt:
        learnt.restore(policy)
    drafter = Drafter(sources, policy, options["p_min"], resources.context.max_outputs)
    scheduler = Scheduler(target, drafter, cache, options["n_parallel"])

    def begin_closing() -> None:
        resources.context.abort_passes_after(_LAST_PASS_SECONDS)
        cache.start_writing()

    def save() -> None:
        if learnt:
            learnt.save(policy)
        cache.close()

    shutdown = Shutdown(resources.close, begin_closing, save)
    single_threaded = model.threads == model.prompt_threads == 1 and not model.placement.devices
    return EngineLoop(scheduler, shutdown, survives_fork=single_threaded)
