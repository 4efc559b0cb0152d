"""The settings that `pyllmtp tune` found for one model on this machine."""

import json
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllmtp.errors import ProfileWarning, PyllmtpError
from pyllmtp.load.machine import hardware
from pyllmtp.models.file import ModelFile
from pyllmtp.options import EngineOptions, resolve
from pyllmtp.system.storage import replacing
from pyllmtp.system.text_files import read_text

logger = logging.getLogger("pyllmtp")
FORMAT, VERSION = "pyllmtp-profile", 2

_PLACEMENT = {"devices", "rpc", "n_gpu_layers", "cpu_moe", "n_cpu_moe", "override_tensor"}
_PLACEMENT |= {"split_mode", "tensor_split", "moe_cache_mib"}
_CACHES = {"cache_type_k", "cache_type_v", "flash_attn"}
# Each setting that a profile may hold, and the explicit options that override it.
_OVERRULED_BY = {
    "devices": _PLACEMENT,
    "n_cpu_moe": _PLACEMENT,
    "moe_cache_mib": {"moe_cache_mib"},
    "n_threads": {"n_threads"},
    "n_threads_batch": {"n_threads", "n_threads_batch"},
    "n_ubatch": {"n_ubatch", "n_batch"},
    "spec_type": {"spec_type", "draft_model", "n_max", "adaptive"},
    "flash_attn": _CACHES | {"cache_type_v_draft"},
    "cache_type_k": _CACHES,
    "cache_type_v": _CACHES,
}
_LONGEST_TRIAL_OF_VERSION_1 = 4096 + 256  # tokens
_SIZES = "n_ctx", "n_parallel", "cache_type_k", "cache_type_v"


def overruled(setting: str, given: Mapping[str, Any]) -> bool:
    return bool(_OVERRULED_BY[setting] & given.keys())


def save_profile(
    model: ModelFile,
    settings: dict[str, Any],
    given: Mapping[str, Any],
    filled_context: bool = False,
) -> Path:
    """`filled_context` is true if the trials were about as long as the context that was `given`."""
    path = _folder() / f"{model.fingerprint}.json"
    about: dict[str, object] = {
        "model": model.path.name,
        "hardware": hardware(),
        "sizes": _sizes(given),
    }
    about |= {"placement": _placement(given), "filled_context": filled_context}
    document = {"format": FORMAT, "version": VERSION, **about, "settings": settings}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(document, indent=2).encode())
    except OSError as error:
        raise PyllmtpError(f"Cannot save {path}: {error}. Set XDG_CONFIG_HOME.") from None
    return path


def with_profile(model: ModelFile, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options `given`, plus those settings of the model's profile that they do not override."""
    folder = _folder()  # a fingerprint takes some reads, so the folder is checked first
    if (
        not os.access(folder, os.R_OK)
        or not (path := folder / f"{model.fingerprint}.json").exists()
    ):
        return dict(given)
    try:
        profile = _read(path)
    except ValueError as error:
        remedy = "Run `pyllmtp tune` again, or delete it."
        warnings.warn(
            f"Setting aside the profile {path}: {error} {remedy}", ProfileWarning, stacklevel=5
        )
        return dict(given)
    settings, options, unfit = profile["settings"], resolve(EngineOptions, given), set[str]()
    if profile["sizes"] != _sizes(given):  # the memory left would differ, and the head's gain
        unfit |= {"n_cpu_moe", "moe_cache_mib", "spec_type"}
    if profile["placement"] != _placement(given):
        unfit.add("moe_cache_mib")
    if not profile["filled_context"]:
        unfit.add("spec_type")
    if settings.get("n_ubatch", 2**16) < 16 * options["n_parallel"]:  # it would lower the depth
        unfit.add("n_ubatch")
    used = {k: v for k, v in settings.items() if not overruled(k, given) and k not in unfit}
    logger.info("Using the tuning profile %s: %s", path, used or "the defaults")
    return used | dict(given)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(str(path)))
        kind, version = document["format"], int(document["version"])
        if version <= VERSION:
            settings, sizes, made_on = (document[k] for k in ("settings", "sizes", "hardware"))
            resolve(EngineOptions, settings)
            filled = 0 < (sizes["n_ctx"] or 0) <= _LONGEST_TRIAL_OF_VERSION_1
            if kind != FORMAT or settings.keys() - _OVERRULED_BY:
                raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is damaged.") from None
    if version > VERSION:
        raise ValueError("it comes from a later pyllmtp.")
    if made_on != hardware():
        raise ValueError("it is stale, since the devices, the cores or the kernels have changed.")
    return {"placement": None, "filled_context": filled, **document}


def _sizes(given: Mapping[str, Any]) -> dict[str, Any]:
    options: Mapping[str, Any] = resolve(EngineOptions, given)
    return {name: options[name] for name in _SIZES}


def _placement(given: Mapping[str, Any]) -> str:
    options: Mapping[str, Any] = resolve(EngineOptions, given)
    return repr([options[name] for name in sorted({*_PLACEMENT, "n_ubatch", "fit_target"})])


def _folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "pyllmtp", "profiles")
