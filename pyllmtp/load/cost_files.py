"""Where costs are kept between runs, and the form of those files."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllmtp.load.machine import build, hardware
from pyllmtp.load.resources import Resources
from pyllmtp.models.file import ModelFile
from pyllmtp.system.storage import cache_folder, replacing

logger = logging.getLogger("pyllmtp")

# The options that change a round's cost, besides those that show in where the tensors are.
_OPTIONS = """cache_type_k cache_type_v flash_attn draft_vocab moe_cache_mib split_mode rpc
    cpu_moe_draft devices_draft n_gpu_layers_draft""".split()


def costs_folder() -> Path:
    return cache_folder() / "costs"


def situation_name(file: ModelFile, resources: Resources, options: Mapping[str, Any]) -> str:
    """It changes with the model, the draft sources, the placement, the machine and the build."""
    model = resources.model
    return digest(
        [
            file.fingerprint,
            [(source.name, source.state_id) for source in resources.draft_sources],
            [model.tensor_devices(), model.kernels, model.threads, resources.context.snapshots],
            [options[name] for name in _OPTIONS],
            hardware() | build(),
        ]
    )


def read_state(path: Path, kind: str, newest: int) -> tuple[int, Any]:
    """A file's version and state. They are 0 and None if it cannot be used."""
    try:
        document = json.loads(path.read_bytes())
        is_ours = document["format"] == kind and document["version"] in range(1, newest + 1)
        if not is_ours or document["checksum"] != digest(document["state"]):
            raise ValueError
        return document["version"], document["state"]
    except FileNotFoundError:
        pass
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        logger.info("Ignoring %s, which is damaged or from a later version.", path)
    return 0, None


def write_state(path: Path, kind: str, version: int, state: object) -> None:
    document = {"format": kind, "version": version, "checksum": digest(state), "state": state}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(document).encode())
    except OSError as error:
        logger.info("Costs could not be kept in %s: %s", path.parent, error)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
