"""Between the engine's options and the plan's terms."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pyllmtp.llama.model import choose_kernels
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.host_weights import repacked_sizes
from pyllmtp.options import MAX_DEPTH, EngineOptions
from pyllmtp.plan.choice import Limits
from pyllmtp.plan.machine import Card
from pyllmtp.plan.sizes import Settings
from pyllmtp.system.memory import has_huge_pages

AGENT_CONTEXT = 65_536  # tokens in each slot; a coding agent's first request takes up to a third
_LARGER_UBATCHES, _SMALLER_UBATCHES = (4096, 2048, 1024), (256, 128)
_HUGE_PAGES_ABOVE = 256 << 20
_PLACING = "tensor_split", "override_tensor", "cpu_moe", "n_cpu_moe", "n_cpu_ffn"


def limits_of(
    files: EngineFiles, options: EngineOptions, given: Collection[str], cards: Sequence[Card]
) -> Limits:
    """`given` names the options that the user or a tuning profile set. `cards` have no margins."""
    usual = _usual_settings(files, options)
    split = [*(options["tensor_split"] or ()), *[0.0] * len(cards)][: len(cards)]
    shares = split if any(split) else [card.room or 1 for card in cards]
    fixed = Limits(usual, usual.n_ctx, usual.n_ctx, shares=shares)
    if not options["fit"] or files.model.only_embeds:
        return fixed

    # llama.cpp would divide an expert cache among several cards without regard to their room.
    can_cache = len(cards) == 1 and not cards[0].is_integrated and options["split_mode"] != "tensor"
    limits = replace(
        fixed,
        may_cache=can_cache and "moe_cache_mib" not in given and 0 < files.model.routed_share < 1,
        may_pin=options["load_mode"] == "auto" and options["op_offload"],
        may_use_huge_pages=options["load_mode"] == "auto"
        and _gains_from_huge_pages(files, options),
        may_repack="repack" not in given and bool(repacked_sizes(files.model, options)),
    )
    is_placed = options["n_gpu_layers"] is not None or any(map(options.get, _PLACING))
    if not is_placed and options["split_mode"] in ("layer", "none"):
        limits = replace(limits, shares=None)
    if "n_ubatch" not in given:
        # A pass must hold every slot's longest draft. Some projectors shrink an image to fit one.
        least = usual.n_ubatch if files.projector else (MAX_DEPTH + 1) * options["n_parallel"]
        most = (options["n_batch"] or _LARGER_UBATCHES[0]) * options["op_offload"]
        limits = replace(
            limits,
            smaller_ubatches=[size for size in _SMALLER_UBATCHES if size >= least],
            larger_ubatches=[size for size in _LARGER_UBATCHES if size <= most],
        )
    if options["n_ctx"]:
        return limits
    n_parts = 1 if options["kv_unified"] else options["n_parallel"]
    least = min(usual.n_ctx, options["fit_ctx"])
    asked_for_drafts = any(map(options.get, ["draft_model", "draft_sources"])) or "n_max" in given
    return replace(
        limits,
        wanted_ctx=max(least, min(usual.n_ctx, n_parts * AGENT_CONTEXT)),
        min_ctx=least,
        min_n_max=1 if usual.has_head and "n_max" not in given else None,
        may_drop_head=usual.has_head and options["spec_type"] == "auto" and not asked_for_drafts,
    )


def chosen_options(
    settings: Settings, limits: Limits, n_layers: int, layers_per_card: Sequence[int] = ()
) -> dict[str, Any]:
    """Those that make the `settings` differ from the usual ones, apart from the context."""
    usual, is_split = limits.usual, not limits.shares and len(layers_per_card) > 1
    changes = {
        "n_ubatch": settings.n_ubatch != usual.n_ubatch and settings.n_ubatch,
        "n_max": settings.n_max != usual.n_max and settings.n_max,
        "spec_type": settings.has_head != usual.has_head and "ngram",
        "n_cpu_moe": settings.n_cpu_moe,
        "tensor_split": is_split and any(layers_per_card) and [*layers_per_card],
        "moe_cache_mib": limits.may_cache and settings.expert_cache >> 20,
        "repack": settings.repacks != usual.repacks,
        "load_mode": settings.reads_in != usual.reads_in and "none",
    }
    chosen: dict[str, Any] = {name: value for name, value in changes.items() if value}
    if settings.n_cpu_layers != usual.n_cpu_layers:
        chosen["n_gpu_layers"] = n_layers - settings.n_cpu_layers
    return chosen


def _gains_from_huge_pages(files: EngineFiles, options: EngineOptions) -> bool:
    """Our kernels ask for them. A mapped file has small ones, each of which costs a page walk."""
    is_large = files.model.bytes_read_per_token > _HUGE_PAGES_ABOVE
    return is_large and choose_kernels(options["kernels"]) != "stock" and has_huge_pages()


def _usual_settings(files: EngineFiles, options: EngineOptions) -> Settings:
    n_on_gpu = -1 if options["n_gpu_layers"] is None else options["n_gpu_layers"]
    return Settings(
        options["n_ctx"] or _default_context(files, options),
        options["n_ubatch"],
        options["n_max"],
        files.drafts_often,
        n_cpu_layers=0 if n_on_gpu < 0 else max(0, files.model.n_layers - n_on_gpu),
        expert_cache=options["moe_cache_mib"] << 20,
        reads_in=options["load_mode"] in ("none", "mlock", "dio"),
        repacks=options["repack"],
    )


def _default_context(files: EngineFiles, options: EngineOptions) -> int:
    if per_slot := options["kv_unified_per_slot"]:
        return per_slot * options["n_parallel"]
    overridden = (options["override_kv"] or {}).get(f"{files.model.architecture}.context_length")
    return overridden if type(overridden) is int else files.model.number("context_length") or 4096
