"""Translates the arguments of llama-cpp-python's `Llama` into the options of an `Engine`."""

import os
from collections.abc import Mapping
from typing import Any

from pyllmtp.compat.llama_chat_format import template_of
from pyllmtp.errors import InvalidOptionError, UnsupportedError
from pyllmtp.models.locate import Locator
from pyllmtp.notices import Notices

_CACHE_TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0"}
_CACHE_TYPES |= {20: "iq4_nl", 30: "bf16"}


def _numbered(names: str, first: int) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


# For each argument that takes one of llama.h's numbers: our option, their prefix, and the names.
_ENUMS = {
    "split_mode": ("split_mode", "LLAMA_SPLIT_MODE", _numbered("none layer row tensor", 0)),
    "pooling_type": (
        "pooling",
        "LLAMA_POOLING_TYPE",
        _numbered("unspecified none mean cls last rank", -1),
    ),
    "rope_scaling_type": (
        "rope_scaling",
        "LLAMA_ROPE_SCALING_TYPE",
        _numbered("unspecified none linear yarn", -1),
    ),
    "type_k": ("cache_type_k", "GGML_TYPE", _CACHE_TYPES),
    "type_v": ("cache_type_v", "GGML_TYPE", _CACHE_TYPES),
    "numa": ("numa", "GGML_NUMA_STRATEGY", _numbered("disabled distribute isolate numactl", 0)),
}
RANDOM_SEED = 2**32 - 1
CONSTANTS = {"LLAMA_DEFAULT_SEED": RANDOM_SEED, "LLAMA_ATTENTION_TYPE_UNSPECIFIED": -1}
CONSTANTS |= {"LLAMA_ATTENTION_TYPE_CAUSAL": 0, "LLAMA_ATTENTION_TYPE_NON_CAUSAL": 1}
CONSTANTS |= {
    f"{prefix}_{name.upper()}": number
    for _, prefix, names in _ENUMS.values()
    for number, name in names.items()
}
_RENAMED = {"embedding": "embeddings", "kv_overrides": "override_kv", "rpc_servers": "rpc"}
_DEFAULTS = {"n_ctx": 512, "n_gpu_layers": 0, "mmproj": None}
_IGNORED = "device f16_kv logits_all lora_base mul_mat_q no_perf swa_full".split()
# LangChain passes these unasked, with n_parts. Its RoPE is Llama 2's, and spoils newer models.
_LANGCHAINS_DEFAULTS = {"n_batch": 8, "rope_freq_base": 10000.0, "rope_freq_scale": 1.0}
_ONLY_TO_TOKENIZE = {"devices": "none", "load_mode": "mmap", "spec_type": "none"}


def engine_options(
    model: str | os.PathLike[str], arguments: Mapping[str, Any], notices: Notices
) -> dict[str, Any]:
    """What is not translated here goes to `Engine` as it is, so its own options work too."""
    given = {_RENAMED.get(k, k): value for k, value in arguments.items() if value is not None}
    if given.pop("tokenizer", None):
        raise UnsupportedError("tokenizer is not supported. The GGUF file's own is always used.")
    if given.pop("n_parts", None) is not None:
        given = {k: v for k, v in given.items() if (k, v) not in _LANGCHAINS_DEFAULTS.items()}
    if given.pop("vocab_only", False):
        given = _ONLY_TO_TOKENIZE | given
    if (attention := given.pop("attention_type", -1)) != -1:
        architecture = Locator([model], None, update=False).model(model).file.architecture
        causal = {f"{architecture}.attention.causal": attention == 0}
        given["override_kv"] = causal | given.get("override_kv", {})
    for name in _IGNORED:
        if given.pop(name, None):
            notices.log(f"Ignoring {name}, which does not change the answer.")
    for name, (option, prefix, names) in _ENUMS.items():
        if isinstance(number := given.get(name), int):
            if number not in names:
                raise InvalidOptionError(
                    f"{name}={number} is not supported. Use a {prefix}_ value."
                )
            del given[name]
            given |= {} if names[number] in ("unspecified", "disabled") else {option: names[number]}
    if "n_batch" in given:
        given["n_ubatch"] = min(given["n_batch"], given.get("n_ubatch", 512))
    maps, locks = given.pop("use_mmap", True), given.pop("use_mlock", False)
    if locks or not maps:
        given["load_mode"] = "+".join(["mmap"] * maps + ["mlock"] * locks) or "none"
    scale = given.pop("lora_scale", 1.0)
    if path := given.pop("lora_path", None):
        given["lora"] = [(path, scale)]
    if chat_format := given.pop("chat_format", None):
        given["chat_template"] = template_of(chat_format)
    if handler := given.pop("chat_handler", None):
        given["mmproj"] = _projector_of(handler)
    if not isinstance(drafter := given.get("draft_model", ""), str | os.PathLike):
        notices.log(f"Ignoring {type(drafter).__name__}. Drafting is on, with lookup.")
        del given["draft_model"]
    return _DEFAULTS | given


def _projector_of(handler: object) -> object:
    if not (path := getattr(handler, "clip_model_path", None)):
        raise UnsupportedError(
            "A chat_handler is supported only to name a projector. For another prompt format, "
            "give a Jinja template as chat_template."
        )
    return path
