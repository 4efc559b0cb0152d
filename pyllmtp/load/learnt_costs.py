"""What the depth policy has learnt, kept in the cache folder for the next run."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllmtp.decode.depth import DepthPolicy
from pyllmtp.load.machine import build, hardware
from pyllmtp.load.resources import Resources
from pyllmtp.models.file import ModelFile
from pyllmtp.system.storage import cache_folder, replacing

logger = logging.getLogger("pyllmtp")
FORMAT, VERSION = "pyllmtp-costs", 1

_MAX_FILES = 64
# The options that change a round's cost, besides those that show in where the tensors are.
_OPTIONS = """cache_type_k cache_type_v flash_attn draft_vocab moe_cache_mib split_mode rpc
    cpu_moe_draft devices_draft n_gpu_layers_draft""".split()


def costs_folder() -> Path:
    return cache_folder() / "costs"


class LearntCosts:
    """One file for each model, set of draft sources, placement, machine and build.

    A change to any of those leads to another file, so a stale one is never read.
    """

    def __init__(self, file: ModelFile, resources: Resources, options: Mapping[str, Any]) -> None:
        model = resources.model
        situation = [
            file.fingerprint,
            [(source.name, source.state_id) for source in resources.draft_sources],
            [model.tensor_devices(), model.kernels, model.threads, resources.context.snapshots],
            [options[name] for name in _OPTIONS],
            hardware() | build(),
        ]
        self._path = costs_folder() / f"{_digest(situation)}.json"

    def restore(self, policy: DepthPolicy) -> None:
        try:
            document = json.loads(self._path.read_bytes())
            state = document["state"]
            is_ours = (document["format"], document["version"]) == (FORMAT, VERSION)
            if not is_ours or document["checksum"] != _digest(state):
                raise ValueError
        except FileNotFoundError:
            return
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            logger.info("Ignoring %s, which is damaged or from another version.", self._path)
            return
        policy.restore(state)

    def save(self, policy: DepthPolicy) -> None:
        if not (state := policy.export())["buckets"]:
            return
        document = {
            "format": FORMAT,
            "version": VERSION,
            "checksum": _digest(state),
            "state": state,
        }
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as file:
                file.write(json.dumps(document).encode())
            for old in sorted(self._path.parent.glob("*.json"), key=os.path.getmtime)[:-_MAX_FILES]:
                old.unlink()
        except OSError as error:
            logger.info("The learnt costs could not be kept in %s: %s", self._path.parent, error)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
