"""Where our files go, and writing them so that a failure loses nothing."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_PART_PREFIX, _PART_SUFFIX = ".pyllmtp-", ".part"
_ABANDONED_SECONDS = 600  # another process may still be writing a newer part


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole and on the disk."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError("it is not a plain file")
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=_PART_PREFIX, suffix=_PART_SUFFIX)
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def remove_abandoned_parts(folder: Path) -> None:
    """Delete what `replacing` left behind in a process that was killed."""
    for path in folder.glob(f"{_PART_PREFIX}*{_PART_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyllmtp"
