"""Where costs are kept between runs, and the form of those files."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from pyllmtp.system.storage import cache_folder, replacing

logger = logging.getLogger("pyllmtp")


def costs_folder() -> Path:
    return cache_folder() / "costs"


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


def store_state(path: Path, kind: str, version: int, state: object) -> None:
    document = {"format": kind, "version": version, "checksum": digest(state), "state": state}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(document).encode())


def write_state(path: Path, kind: str, version: int, state: object) -> None:
    """As `store_state`, for what a run can do without."""
    try:
        store_state(path, kind, version, state)
    except OSError as error:
        logger.info("Costs could not be kept in %s: %s", path.parent, error)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
