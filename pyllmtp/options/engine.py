"""The options of an engine."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from pyllmtp.options.base import Depth, Names, Option, Share, listed, none_if, within

_SPEC_TYPES = "auto", "none", "draft-mtp", "draft-simple", "draft-eagle3", "draft-dflash", "ngram"
_DFLASH_VARIANTS = "draft-dflash2", "draft-dspark", "draft-lilicorr"
_MIN_BATCH = 32  # a smaller batch would only be slower

CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]


def _usable_revision(revision: str) -> str:
    """It becomes a file's name in the cache, so it must not lead out of that folder."""
    if not re.fullmatch(r"\w[\w./+@-]*", revision) or ".." in revision:
        raise ValueError("a revision is the name of a branch or a tag, or a commit's hash")
    return revision


def _known_spec_types(given: str | Sequence[str]) -> str:
    """Returns our names, with commas. llama.cpp has several for lookup and for DFlash."""
    names = set()
    for name in map(str.strip, given.split(",") if isinstance(given, str) else given):
        name = "ngram" if name.startswith("ngram-") else name
        names.add("draft-dflash" if name in _DFLASH_VARIANTS else name)
    if not names or not names <= {*_SPEC_TYPES}:
        raise ValueError(f"choose from {', '.join(_SPEC_TYPES)}")
    if len(names) > 1:
        names.discard("none")  # llama-server's list starts with it
    return "auto" if "auto" in names else ",".join(sorted(names))


def _adapter_pairs(given: object) -> object:
    """One path, a list of paths or of pairs, or a mapping from path to scale."""
    given = [given] if isinstance(given, Path) else listed(given)
    if isinstance(given, Mapping):
        return list(given.items())
    if isinstance(given, list | tuple):
        is_one_pair = len(given) == 2 and isinstance(given[1], int | float)
        entries = [given] if is_one_pair else given
        return [(entry, 1.0) if isinstance(entry, str | Path) else entry for entry in entries]
    return given


def _metadata(given: object) -> object:
    """A mapping, or llama-server's KEY=TYPE:VALUE entries."""
    if not isinstance(entries := listed(given), list | tuple):
        return given
    kinds = {"int": int, "float": float, "str": str, "bool": {"true": True, "false": False}.get}
    values = {}
    for entry in entries:
        if not (found := re.fullmatch(r"(.+?)=(int|float|str|bool):(.*)", str(entry))):
            raise ValueError("write KEY=TYPE:VALUE, where TYPE is int, float, bool or str")
        values[found[1]] = kinds[found[2]](found[3])  # type: ignore[operator]
    return values


def _fits_llama_cpp(text: str) -> str:
    if len(text.encode()) > 127:
        raise ValueError("a key or a value may have 127 bytes")
    return text


_Short = Annotated[str, AfterValidator(_fits_llama_cpp)]
_Metadata = Mapping[_Short, bool | Annotated[int, within(-(2**63), 2**63 - 1)] | float | _Short]
_Adapters = Sequence[tuple[str | Path, Annotated[float, Field(allow_inf_nan=False)]]]
_Factor = Annotated[Annotated[float, Field(gt=0, allow_inf_nan=False)] | None, none_if(0)]
_YarnValue = Annotated[float, within(-1)] | None
_Count = Annotated[Annotated[int, within(1)] | None, none_if(0, -1)]
_Size = Literal["auto"] | Annotated[int, within(16)] | None
_Batch = Annotated[int, within(1, 65536), AfterValidator(lambda size: max(size, _MIN_BATCH))]
_Threads = Annotated[int, within(1, 512)] | None


@with_config(ConfigDict(extra="forbid"))
class EngineOptions(TypedDict, total=False):
    """Keywords of `Engine`."""

    draft_model: Annotated[
        str | Path | None,
        Option(
            None,
            "A head, a small model, or an EAGLE-3 or DFlash drafter: a path, owner/repo[:quant] or "
            "owner/repo/file.gguf. Default: the head inside the model, or else what is beside it.",
            "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
        ),
    ]
    mmproj: Annotated[
        str | Path | None,
        Option(
            "auto",
            "The projector, for images: a path, owner/repo[:quant] or owner/repo/file.gguf. "
            "`auto` takes the one beside the model.",
            "-mm",
            none_flags="--no-mmproj --no-mmproj-auto",
        ),
    ]
    revision: Annotated[
        Annotated[str, AfterValidator(_usable_revision)] | None,
        Option(None, "A branch, tag or commit of the model's repository on Hugging Face."),
    ]
    update: Annotated[
        bool, Option(False, "Download cached files again if Hugging Face has a newer upload.")
    ]
    offline: Annotated[bool, Option(False, "Use only cached files, and never ask Hugging Face.")]
    lora: Annotated[
        Annotated[_Adapters | Sequence[str | Path] | str | Path, BeforeValidator(_adapter_pairs)]
        | None,
        Option(None, "LoRA adapters: GGUF paths, or pairs of a path and a scale."),
    ]
    override_kv: Annotated[
        Annotated[_Metadata, BeforeValidator(_metadata)] | None,
        Option(None, "Metadata that replaces the file's: a mapping, or `KEY=TYPE:VALUE` entries."),
    ]
    check_tensors: Annotated[bool, Option(False, "Check the weights for invalid values at load.")]
    embeddings: Annotated[
        bool,
        Option(
            False,
            "Let a model that writes text also `embed`. Embedding and reranking models always can.",
            "--embedding",
        ),
    ]
    pooling: Annotated[
        Literal["none", "mean", "cls", "last", "rank"] | None,
        Option(None, "How a text's tokens become one embedding. Default: the model's own."),
    ]
    mmproj_device: Annotated[
        str | None,
        Option(None, "The projector's device, or `none`. Default: the model's first.", "-mmdev"),
    ]
    image_min_tokens: Annotated[_Count, Option(None, "An image is scaled up to this many tokens.")]
    image_max_tokens: Annotated[
        _Count, Option(None, "An image is scaled down to this many tokens.")
    ]
    video_fps: Annotated[float, within(0, 1000), Option(4.0, "Frames a second; 0 is all.")]
    video_timestamp_interval: Annotated[
        int, within(0), Option(5000, "Milliseconds between a video's timestamps; 0 is none.")
    ]
    jinja: Annotated[
        bool, Option(True, "If false, use the built-in template that is most like the model's.")
    ]
    spm_infill: Annotated[bool, Option(False, "In an infill prompt, put the suffix first.")]
    chat_template: Annotated[
        str | Path | None,
        Option(
            None,
            "A Jinja template's text or file, or a built-in name such as `llama3`. "
            "Default: the model's own.",
        ),
    ]
    n_ctx: Annotated[
        Annotated[Annotated[int, within(2, 2**24)] | None, none_if(0)],
        Option(
            None,
            "Tokens of context, divided among the slots. Default: the plan chooses.",
            "-c --ctx-size",
        ),
    ]
    n_parallel: Annotated[
        int, within(1, 64), Option(1, "Slots: requests that run at a time.", "-np --parallel")
    ]
    kv_unified: Annotated[
        bool, Option(False, "The slots share the whole context, instead of dividing it.", "-kvu")
    ]
    kv_unified_per_slot: Annotated[
        _Count, Option(None, "With `kv_unified`, the most tokens of one request.")
    ]
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        Option(None, "How positions are stretched. Default here and below: the model's own."),
    ]
    rope_scale: Annotated[_Factor, Option(None, "The factor by which the context is stretched.")]
    rope_freq_scale: Annotated[_Factor, Option(None, "The inverse of `rope_scale`.")]
    rope_freq_base: Annotated[_Factor, Option(None, "RoPE's base frequency.")]
    yarn_orig_ctx: Annotated[_Count, Option(None, "The context that the model was trained with.")]
    yarn_ext_factor: Annotated[_YarnValue, Option(None, "YaRN's mix of extrapolation.")]
    yarn_attn_factor: Annotated[_YarnValue, Option(None, "YaRN's scale of attention.")]
    yarn_beta_fast: Annotated[_YarnValue, Option(None, "YaRN's low correction dimension.")]
    yarn_beta_slow: Annotated[_YarnValue, Option(None, "YaRN's high correction dimension.")]
    n_batch: Annotated[
        _Batch | None,
        Option(
            None,
            "Prompt tokens in one call; fewer than 32 count as 32. Default: `n_ubatch`, "
            "times four on several devices.",
            "-b --batch-size",
        ),
    ]
    n_ubatch: Annotated[
        _Batch,
        Option(
            512,
            "Prompt tokens in one pass; fewer than 32 count as 32. Unless given, the plan chooses.",
            "-ub --ubatch-size",
        ),
    ]
    n_threads: Annotated[
        _Threads,
        Option(
            None,
            "Threads for decoding, at most the available CPUs. Default: the physical cores.",
            "-t --threads",
        ),
    ]
    n_threads_batch: Annotated[
        _Threads,
        Option(None, "Threads for prefill. Default: `n_threads`.", "-tb --threads-batch"),
    ]
    flash_attn: Annotated[
        Literal["auto"] | bool, Option("auto", "Flash attention.", "-fa --flash-attn")
    ]
    cache_type_k: Annotated[CacheType, Option("f16", "The model's K cache.", "-ctk --cache-type-k")]
    cache_type_v: Annotated[CacheType, Option("f16", "The model's V cache.", "-ctv --cache-type-v")]
    cache_type_k_draft: Annotated[
        CacheType, Option("f16", "The head's K cache.", "-ctkd --spec-draft-type-k")
    ]
    cache_type_v_draft: Annotated[
        CacheType, Option("f16", "The head's V cache.", "-ctvd --spec-draft-type-v")
    ]
    load_mode: Annotated[
        Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"],
        Option(
            "auto",
            "How the weights get into memory; `none` reads them in. With `auto`, the plan "
            "chooses between that and `mmap`.",
            "-lm",
        ),
    ]
    lazy_mode: Annotated[
        Literal["auto", "on", "off"],
        Option(
            "auto",
            "Read a table of per-layer embeddings from disk as it is needed. `auto` does so above "
            "4 GiB, except beside an integrated GPU when nothing is mapped.",
            "-lzm",
        ),
    ]
    repack: Annotated[
        bool,
        Option(
            False,
            "Keep a second copy of the IQ2 and IQ3 experts in host memory, which the CPU unpacks "
            "faster, with the same results. Unless given, the plan chooses.",
        ),
    ]
    cache_ram_mib: Annotated[
        Annotated[int, within(-1)] | None,
        Option(
            None,
            "Host memory for checkpoints and idle conversations; -1 is no limit. "
            "Default: half of what the model leaves, from 512 to 8192.",
            "-cram --cache-ram",
        ),
    ]
    ctx_checkpoints: Annotated[
        int,
        within(0),
        Option(32, "Most checkpoints of one conversation.", "-ctxcp --swa-checkpoints"),
    ]
    cache_dir: Annotated[
        str | Path | None, Option(None, "A folder that keeps conversations across restarts.")
    ]
    cache_dir_mib: Annotated[
        int, within(1), Option(32768, "This model's size limit in `cache_dir`.")
    ]
    n_gpu_layers: Annotated[
        Annotated[int, within(-1)] | None,
        Option(None, "Layers on the GPU; -1 is all. Default: all that fit.", "-ngl --gpu-layers"),
    ]
    n_gpu_layers_draft: Annotated[
        Annotated[int, within(-1)] | None,
        Option(
            None,
            "The same for `draft_model`. Default: all, if any of the model is on a GPU.",
            "-ngld --gpu-layers-draft --spec-draft-ngl",
        ),
    ]
    fit: Annotated[
        bool,
        Option(
            True,
            "Adjust the options that are unset until the model fits. If false, change nothing, "
            "and try a plan even if it exceeds a device's free memory.",
            "-fit",
        ),
    ]
    fit_target: Annotated[
        Annotated[
            Annotated[Sequence[Annotated[int, within(0)]], Field(min_length=1)] | int | None,
            BeforeValidator(lambda value: [value] if isinstance(value, int) else listed(value)),
        ],
        Option(None, "MiB that `fit` leaves free on each device. Default: 1024.", "-fitt"),
    ]
    fit_ctx: Annotated[
        int,
        within(256),
        Option(4096, "`fit` moves layers to the CPU to keep this much context.", "-fitc"),
    ]
    offload_kqv: Annotated[bool, Option(True, "Keep the KV cache on the GPU.", "-kvo --kv-offload")]
    op_offload: Annotated[
        bool, Option(True, "Let the GPU prefill with weights that are kept in host memory.")
    ]
    main_gpu: Annotated[
        int, within(0), Option(0, "The index of the device for `split_mode` none or row.", "-mg")
    ]
    numa: Annotated[
        Literal["distribute", "isolate", "numactl"] | None,
        Option(None, "How threads are placed on NUMA nodes. It holds for the whole process."),
    ]
    n_cpu_ffn: Annotated[
        int,
        within(0, 1024),
        Option(0, "Keep the dense FFN weights of this many layers in host memory.", "-ncffn"),
    ]
    cpu_moe: Annotated[bool, Option(False, "Keep all experts in host memory.", "-cmoe --cpu-moe")]
    n_cpu_moe: Annotated[
        int,
        within(0, 1024),
        Option(0, "Keep the experts of this many layers in host memory.", "-ncmoe --n-cpu-moe"),
    ]
    cpu_moe_draft: Annotated[
        bool,
        Option(False, "Keep the head's experts in host memory.", "-cmoed --spec-draft-cpu-moe"),
    ]
    override_tensor: Annotated[
        Names | None,
        Option(
            None, "Rules `PATTERN=DEVICE` that place tensors by name. The first match wins.", "-ot"
        ),
    ]
    moe_cache_mib: Annotated[
        int,
        within(0),
        Option(0, "GPU memory that caches the host's experts. Unless given, the plan chooses."),
    ]
    moe_cache_cpu_share: Annotated[
        Share,
        Option(
            0.0,
            "The share of that cache's misses that the CPU computes, in place of an upload. Above "
            "0 it can be faster, but a seed no longer repeats its text.",
        ),
    ]
    devices: Annotated[
        Names | None,
        Option(
            None,
            "GPUs by the names that `pyllmtp doctor` shows, or `none`. Default: all.",
            "-dev --device",
        ),
    ]
    devices_draft: Annotated[
        Names | None,
        Option(
            None,
            "The same for `draft_model`. Default: the model's.",
            "-devd --device-draft --spec-draft-device",
        ),
    ]
    split_mode: Annotated[
        Literal["none", "layer", "row", "tensor"],
        Option("layer", "How several devices share the model; `none` uses `main_gpu`.", "-sm"),
    ]
    tensor_split: Annotated[
        Annotated[Sequence[Annotated[float, within(0)]], BeforeValidator(listed)] | None,
        Option(None, "Each device's share. Default: by free memory.", "-ts"),
    ]
    rpc: Annotated[
        Names | None, Option(None, "`HOST:PORT` of each `pyllmtp worker` to use as a device.")
    ]
    spec_type: Annotated[
        Annotated[str | Sequence[str], AfterValidator(_known_spec_types)],
        Option(
            "auto",
            "Where drafts come from: `auto` for all that are there, `none`, or a list of "
            "`draft-mtp`, `draft-simple`, `draft-eagle3`, `draft-dflash` and `ngram`.",
        ),
    ]
    draft_sources: Annotated[
        Sequence[Callable[[Any], Any]] | None,
        Option(None, "Loaders of draft sources, in place of the usual ones."),
    ]
    n_max: Annotated[
        Depth,
        Option(
            4, "Most tokens that a head or a draft model drafts in a round.", "--spec-draft-n-max"
        ),
    ]
    adaptive: Annotated[
        bool, Option(True, "Choose the depth from measured costs. If false, draft `n_max`.")
    ]
    p_min: Annotated[
        Share,
        Option(
            0.0,
            "End a draft where the head's confidence is below this.",
            "--spec-draft-p-min --draft-p-min",
        ),
    ]
    draft_vocab: Annotated[
        _Size,
        Option("auto", "How many common tokens the head scores, besides recent ones; None is all."),
    ]
    draft_window: Annotated[
        _Size, Option("auto", "Recent tokens that the head attends to; None is all.")
    ]
    kernels: Annotated[
        Literal["auto", "stock", "avx2", "avx_vnni", "avx512", "avx512_no_vbmi"],
        Option(
            "auto",
            "`auto` takes our best kernels for the CPU, and tries each GPU's at the first load. "
            "`stock` leaves both to ggml. The others name our kernels for the CPU.",
        ),
    ]
    profile: Annotated[
        bool, Option(True, "Use what `pyllmtp tune` saved, and the costs learnt in earlier runs.")
    ]
    progress: Annotated[bool, Option(False, "Show bars for the load and for long prompts.")]


def spec_types(options: EngineOptions) -> set[str]:
    return set(str(options["spec_type"]).split(","))
