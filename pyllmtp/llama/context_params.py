"""Turns the engine's options into llama.cpp's parameters for a context."""

from typing import Any

from pyllmtp.llama.cores import usable_threads
from pyllmtp.llama.native import TYPES, lib
from pyllmtp.options import MAX_DEPTH, EngineOptions

MAX_DRAFT_TOKENS = 64  # the longest draft that one pass verifies, from any source

_PIPELINE_DEPTH = 4  # prefill passes that llama.cpp can have in flight across several devices

_ROPE_NUMBERS = """rope_freq_base rope_freq_scale yarn_orig_ctx yarn_ext_factor yarn_attn_factor
yarn_beta_fast yarn_beta_slow""".split()
ROPE_OPTIONS = ["rope_scaling", "rope_scale", *_ROPE_NUMBERS]
_FLASH_ATTN = {
    "auto": lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


def model_context_params(
    options: EngineOptions, n_ctx: int, drafts_often: bool = False, n_devices: int = 1
) -> Any:
    if n_devices > 1 and not options["n_batch"]:
        options = options | {"n_batch": _PIPELINE_DEPTH * options["n_ubatch"]}
    params = context_params(options, n_ctx, options["cache_type_k"], options["cache_type_v"])
    # Snapshots take much memory, and pay only if nearly every round drafts.
    params.n_rs_seq = options["n_max"] if drafts_often else 0
    # Every slot can verify the deepest draft of a head. Longer ones share the rows that there are.
    longest = min(MAX_DRAFT_TOKENS + 1, params.n_ubatch)
    # A small batch has fewer rows than that, which lowers the depth.
    params.n_outputs_max = min(max(params.n_seq_max * (MAX_DEPTH + 1), longest), params.n_ubatch)
    params.n_outputs_max_per_seq = longest
    params.moe_cache_size = options["moe_cache_mib"] << 20
    params.moe_cache_cpu_share = options["moe_cache_cpu_share"]
    return params


def context_params(options: EngineOptions, n_ctx: int, type_k: str, type_v: str) -> Any:
    params = lib.llama_context_default_params()
    params.n_seq_max = slots = options["n_parallel"]
    params.kv_unified = options["kv_unified"]
    n_parts = 1 if params.kv_unified else slots
    params.n_ctx = n_parts * -(-n_ctx // (256 * n_parts)) * 256
    params.n_batch = min(options["n_batch"] or options["n_ubatch"], params.n_ctx)
    params.n_ubatch = max(min(options["n_ubatch"], params.n_batch), slots)
    params.n_batch = max(params.n_batch, slots)
    params.n_threads = params.n_threads_batch = usable_threads(options["n_threads"])
    params.flash_attn_type = _FLASH_ATTN[options["flash_attn"]]
    params.type_k, params.type_v = TYPES[type_k], TYPES[type_v]
    params.swa_full = False
    params.offload_kqv, params.op_offload = options["offload_kqv"], options["op_offload"]
    for name in _ROPE_NUMBERS:
        if (value := options.get(name)) is not None:
            setattr(params, name, value)
    if options["rope_scale"]:
        params.rope_freq_scale = 1 / options["rope_scale"]
    if kind := options["rope_scaling"]:
        params.rope_scaling_type = getattr(lib, f"LLAMA_ROPE_SCALING_TYPE_{kind.upper()}")
    return params
