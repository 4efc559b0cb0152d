"""Reading the text files that people save, and writing ours so that a failure loses nothing."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pyllmtp.errors import InvalidOptionError

_PART_PREFIX, _PART_SUFFIX = ".pyllmtp-", ".part"
_ABANDONED_SECONDS = 600  # another process may still be writing a newer part


def read_text(path: str) -> str:
    """A text file, or standard input for "-", whatever its byte-order mark and line ends."""
    name = "Standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InvalidOptionError(f"Cannot read {name}: {error.strerror}.") from None
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidOptionError(
            f"{name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InvalidOptionError(f"{name} holds NUL bytes. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def system_value(path: Path) -> str:
    """A file of /sys or /proc. It is empty where the system lacks or hides it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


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
