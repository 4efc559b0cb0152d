"""Session files: a zip of NumPy arrays, each with a checksum, and a JSON manifest among them."""

import errno
import json
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from pyllmtp.cache.conversation import Conversation, Scope
from pyllmtp.errors import SessionError
from pyllmtp.llama.context import State
from pyllmtp.system.storage import replacing

FORMAT, VERSION = "pyllmtp-session", 2  # version 1 has no scope
_GENERATION_PROMPT = 8  # tokens; assumed where a manifest has no "answer_start"


@dataclass(frozen=True)
class Origin:
    """What wrote a session. Its fields are keys of the manifest.

    A different `model` or `cache_types` is refused. A different `layout` means that the tokens are
    prefilled again, and a different `head` that the draft sources start empty.
    """

    model: str  # a fingerprint
    model_name: str
    cache_types: str
    layout: str  # llama.cpp's commit, and the settings that shape its state
    head: str  # the `state_id` of every draft source that saves a state
    tensors: str = ""  # a second fingerprint, which older files lack


def write_session(
    path: Path | IO[bytes],
    origin: Origin,
    conversations: Iterable[Conversation],
    check_size: Callable[[int], None] = lambda n_bytes: None,
) -> None:
    """If `check_size` raises, no file is left."""
    arrays: dict[str, Any] = {}
    entries = []
    for i, c in enumerate(conversations):
        entries.append(
            {
                "prompt_length": c.prompt_length,
                "answer_start": c.answer_start,
                "settled": c.intact,
                "checkpoints": [*c.checkpoints],
                "salt": c.scope.salt,
                "adapter_scales": c.scope.adapter_scales,
                "stays_in_memory": c.stays_in_memory,
            }
        )
        arrays[f"{i}/tokens"] = c.key
        for place, state in [("end", c.state), *c.checkpoints.items()]:
            arrays |= {f"{i}/{place}/{name}": part for name, part in state.items()}
    manifest = {"format": FORMAT, "version": VERSION, "origin": asdict(origin)}
    text = json.dumps(manifest | {"conversations": entries, "arrays": [*arrays]})
    try:
        with replacing(path) if isinstance(path, Path) else nullcontext(path) as file:
            np.savez(file, manifest=np.frombuffer(text.encode(), np.uint8), **arrays)
            check_size(file.tell())
    except (OSError, ValueError) as error:
        if error.__context__ and not isinstance(error.__context__, Exception):
            raise error.__context__ from None  # Ctrl-C, which leaves zipfile unable to close
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise SessionError(
            f"Could not write {path}: {getattr(error, 'strerror', None) or error}. "
            f"{'Free some space, or choose' if is_full else 'Choose'} another place. An earlier "
            "file of that name is unchanged."
        ) from None


def read_session(path: Path | IO[bytes], origin: Origin, states: bool = True) -> list[Conversation]:
    """Each conversation's state is left empty if `states` is false or its layout differs."""
    try:
        opened = path.open("rb") if isinstance(path, Path) else nullcontext(path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SessionError(f"Cannot read {path}: {reason}. Give a saved session's path.") from None
    try:
        with opened as file, np.load(file, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].tobytes())
            writer = _checked_origin(path, manifest, origin)
            readable = writer.layout == origin.layout

            def state(prefix: str) -> State:
                names = [n for n in manifest["arrays"] if n.startswith(prefix)]
                wanted = names if writer.head == origin.head else [f"{prefix}model"]
                return {n.removeprefix(prefix): arrays[n] for n in wanted if states and readable}

            return [
                Conversation(
                    arrays[f"{i}/tokens"].astype(np.int32).ravel(),
                    int(entry["prompt_length"]),
                    bool(entry["settled"]),
                    {int(place): state(f"{i}/{place}/") for place in entry["checkpoints"]},
                    state(f"{i}/end/"),
                    _answer_start(entry),
                    scope=Scope(entry.get("salt", ""), (*entry.get("adapter_scales", ()),)),
                    stays_in_memory=entry.get("stays_in_memory", False),
                )
                for i, entry in enumerate(manifest["conversations"])
                if states or readable
            ]
    except SessionError:
        raise
    except MemoryError:
        raise SessionError(f"There is not enough memory to read {path}. Free some.") from None
    except Exception:  # a damaged byte can raise nearly anything in zipfile, NumPy or json
        raise SessionError(
            f"{path} is cut off, damaged, or not a pyllmtp session. Save the session again."
        ) from None


def session_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SessionError(f"A session's path must be a str or a Path, not {path!r}.")
    # Path.expanduser raises on an unknown user. The result is absolute, to outlast a chdir.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def _answer_start(entry: dict[str, Any]) -> int:
    length = int(entry["prompt_length"])
    return int(entry.get("answer_start", max(length - _GENERATION_PROMPT, length // 2)))


def _checked_origin(path: object, manifest: dict[str, Any], ours: Origin) -> Origin:
    if manifest["format"] != FORMAT:
        raise ValueError(manifest["format"])
    if manifest["version"] > VERSION:
        raise SessionError(
            f"{path} has format version {manifest['version']}, and this pyllmtp reads up to "
            f"{VERSION}. Upgrade pyllmtp."
        )
    theirs = Origin(**manifest["origin"])
    if theirs.model != ours.model or theirs.tensors not in ("", ours.tensors):
        raise SessionError(
            f"{path} belongs to another model, a file named {theirs.model_name}. "
            "Open it with that model."
        )
    if theirs.cache_types != ours.cache_types:
        raise SessionError(
            f"{path} was saved with cache types {theirs.cache_types}, and this engine has "
            f"{ours.cache_types}. Set cache_type_k and cache_type_v to match."
        )
    return theirs
