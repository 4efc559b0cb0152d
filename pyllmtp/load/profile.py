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
FORMAT, VERSION = "pyllmtp-profile", 1

_PLACEMENT = {"devices", "rpc", "n_gpu_layers", "cpu_moe", "n_cpu_moe", "override_tensor"}
_PLACEMENT |= {"split_mode", "tensor_split", "moe_cache_mib"}
_CACHES = {"cache_type_k", "cache_type_v", "flash_attn"}
# Each setting that a profile may hold, and the explicit options that override it.
_OVERRULED_BY = {
    "devices": _PLACEMENT,
    "n_cpu_moe": _PLACEMENT,
    "n_threads": {"n_threads"},
    "n_threads_batch": {"n_threads", "n_threads_batch"},
    "n_ubatch": {"n_ubatch", "n_batch"},
    "spec_type": {"spec_type", "draft_model", "n_max", "adaptive"},
    "flash_attn": _CACHES | {"cache_type_v_draft"},
    "cache_type_k": _CACHES,
    "cache_type_v": _CACHES,
}
_LONGEST_TRIAL = 4096 + 256  # tokens
_SIZES = "n_ctx", "n_parallel", "cache_type_k", "cache_type_v"


def overruled(setting: str, given: Mapping[str, Any]) -> bool:
    return bool(_OVERRULED_BY[setting] & given.keys())


def save_profile(model: ModelFile, settings: dict[str, Any], given: Mapping[str, Any]) -> Path:
    path = _folder() / f"{model.fingerprint}.json"
    about = {"model": model.path.name, "hardware": hardware(), "sizes": _sizes(given)}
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
        settings, sizes = _read(path)
    except ValueError as error:
        remedy = "Run `pyllmtp tune` again, or delete it."
        warnings.warn(
            f"Setting aside the profile {path}: {error} {remedy}", ProfileWarning, stacklevel=5
        )
        return dict(given)
    unfit = {"n_cpu_moe"} if sizes != _sizes(given) else set()  # the memory left would differ
    options = resolve(EngineOptions, given)
    if settings.get("n_ubatch", 2**16) < 16 * options["n_parallel"]:  # it would lower the depth
        unfit.add("n_ubatch")
    if sizes != _sizes(given) or not 0 < (options["n_ctx"] or 0) <= _LONGEST_TRIAL:
        unfit.add("spec_type")  # the head was not measured at this length
    used = {k: v for k, v in settings.items() if not overruled(k, given) and k not in unfit}
    logger.info("Using the tuning profile %s: %s", path, used or "the defaults")
    return used | dict(given)


def _read(path: Path) -> tuple[dict[str, Any], object]:
    try:
        document = json.loads(read_text(str(path)))
        kind, version = document["format"], int(document["version"])
        if version <= VERSION:
            settings, sizes, made_on = (document[k] for k in ("settings", "sizes", "hardware"))
            resolve(EngineOptions, settings)
            if kind != FORMAT or settings.keys() - _OVERRULED_BY:
                raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is damaged.") from None
    if version > VERSION:
        raise ValueError("it comes from a later pyllmtp.")
    if made_on != hardware():
        raise ValueError("it is stale, since the devices, the cores or the kernels have changed.")
    return settings, sizes


def _sizes(given: Mapping[str, Any]) -> dict[str, Any]:
    options: Mapping[str, Any] = resolve(EngineOptions, given)
    return {name: options[name] for name in _SIZES}


def _folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "pyllmtp", "profiles")
