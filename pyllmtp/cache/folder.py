"""The `cache_dir` folder: one session file for each conversation.

A file that cannot be read or written is logged, and never fails a request.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pyllmtp.cache.conversation import UNSCOPED, Conversation
from pyllmtp.cache.files import Origin, read_session, write_session
from pyllmtp.errors import InvalidOptionError, SessionError
from pyllmtp.llama.context import State
from pyllmtp.system.storage import remove_abandoned_parts

logger = logging.getLogger("pyllmtp")
_MAX_FILES = 1024  # each one's tokens are read at start-up, and compared with every prompt


class Folder:
    """One thread may write while another reads."""

    def __init__(self, path: Path, origin: Origin, budget: int) -> None:
        """Models may share a folder. Each has `budget` bytes of it."""
        self._path, self._origin, self._budget = path, origin, budget
        self._prefix = _digest(f"{origin.model} {origin.cache_types}".encode())
        self._index: dict[Path, Conversation] = {}  # tokens and positions only; no states
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
        except (OSError, ValueError) as error:
            raise InvalidOptionError(f"cache_dir must be a folder to write in: {error}.") from None
        remove_abandoned_parts(path)
        for file, status in self._files():
            try:
                for entry in read_session(file, origin, states=False):
                    self._index[file] = replace(entry, last_used=status.st_mtime)
            except SessionError as error:
                logger.warning("Ignoring a file in cache_dir. %s", error)

    def __iter__(self) -> Iterator[Conversation]:
        return iter(self._index.copy().values())

    def read(self, entry: Conversation) -> Conversation | None:
        """The entry with its states loaded, or None if its file is missing or damaged."""
        file = self._file_of(entry)
        try:
            return next((c for c in read_session(file, self._origin) if c.state), None)
        except SessionError as error:
            logger.warning("Ignoring a file in cache_dir. %s", error)
            self._index.pop(file, None)
        return None

    def touch(self, conversation: Conversation) -> bool:
        """Record the conversation's last use in its file. Returns false if it has no file."""
        entry = self._index.get(file := self._file_of(conversation))
        if not entry or entry.intact < conversation.intact:
            return False
        entry.last_used = max(entry.last_used, conversation.last_used)
        try:
            os.utime(file, (entry.last_used, entry.last_used))
        except OSError:
            return False
        return True

    def write(self, conversation: Conversation) -> None:
        if self.touch(conversation):
            return
        file = self._file_of(conversation)
        try:
            self._check_size(conversation.n_bytes)
            self._path.mkdir(parents=True, exist_ok=True)  # it may have been deleted
            write_session(file, self._origin, [conversation], self._check_size)
        except (SessionError, OSError) as error:
            logger.warning("A conversation could not be saved to cache_dir. %s", error)
            return
        places: dict[int, State] = {place: {} for place in conversation.checkpoints}
        self._index[file] = replace(conversation, checkpoints=places, state={})
        self.touch(conversation)
        for path, entry in self._index.copy().items():
            if path != file and conversation.replaces(entry):
                self._delete(path)
        self._enforce_budget()
        remove_abandoned_parts(self._path)

    def erase(self, is_erased: Callable[[Conversation], bool]) -> None:
        for path, entry in self._index.copy().items():
            if is_erased(entry):
                try:
                    path.unlink(missing_ok=True)
                except OSError as error:
                    raise SessionError(
                        f"Cannot erase {path}: {error.strerror}. Delete it."
                    ) from None
                self._index.pop(path, None)

    def _check_size(self, n_bytes: int) -> None:
        if n_bytes > self._budget:
            raise SessionError(
                f"It takes {n_bytes / 2**20:.1f} MiB, and cache_dir_mib is {self._budget >> 20}. "
                "Raise that."
            )

    def _enforce_budget(self) -> None:
        total = 0
        for count, (path, status) in enumerate(self._files()):
            total += status.st_size
            if total > self._budget or count >= _MAX_FILES:
                self._delete(path)

    def _delete(self, path: Path) -> None:
        self._index.pop(path, None)
        with suppress(OSError):
            path.unlink()

    def _file_of(self, conversation: Conversation) -> Path:
        scope = b"" if conversation.scope == UNSCOPED else repr((*conversation.scope,)).encode()
        return self._path / f"{self._prefix}-{_digest(scope + conversation.key.tobytes())}.session"

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        """The most recently used first. Another process may delete any of them at any time."""
        files = []
        for path in self._path.glob(f"{self._prefix}-*.session"):
            with suppress(OSError):
                files.append((path, path.stat()))
        return sorted(files, key=lambda file: file[1].st_mtime_ns, reverse=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
