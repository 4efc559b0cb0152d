"""One repository's folder in the Hugging Face cache, which other programs share.

It has `blobs/CHECKSUM` for the contents, `snapshots/COMMIT/NAME` for links to them, and
`refs/BRANCH` for the commit that a branch or tag was last seen at.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pyllmtp.models.hub import PART_SUFFIX, Listing
from pyllmtp.models.names import first_shards, shard_names

DEFAULT_BRANCH = "main"
_RESUME_SECONDS = 7 * 24 * 3600
_ABANDONED_SECONDS = 600  # another process may still be writing a newer part
_CHECKSUM = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class CachedCopy:
    """A GGUF file with all of its shards, in the snapshot of one commit."""

    snapshot: Path
    name: str

    @property
    def path(self) -> Path:
        return self.snapshot / self.name

    @property
    def commit(self) -> str:
        return self.snapshot.name

    def is_current(self, listing: Listing) -> bool | None:
        """Whether the hub still has these contents. None if the cache cannot tell."""
        if self.commit == listing.commit:
            return True
        verified = True
        for shard in shard_names(self.name):
            path, upload = self.snapshot / shard, listing.files.get(shard)
            if not upload or upload.size not in (None, path.stat().st_size):
                return False
            checksum = path.readlink().name if path.is_symlink() else ""
            if not upload.checksum or not _CHECKSUM.fullmatch(checksum):
                verified = False
            elif checksum != upload.checksum:
                return False
        return True if verified else None


def _cache_folders() -> list[Path]:
    """llama-server's cache has the same layout. Downloads go to the first, and both are read."""
    from huggingface_hub import constants  # slow to import, and a local file does not need it

    names = filter(None, [os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE])
    return [Path(name).expanduser() for name in names]


def cached_repos() -> list[str]:
    folders = (path for cache in _cache_folders() for path in cache.glob("models--*--*"))
    return sorted({path.name.removeprefix("models--").replace("--", "/", 1) for path in folders})


class HubCache:
    def __init__(self, repo: str) -> None:
        self._folders = [cache / f"models--{repo.replace('/', '--')}" for cache in _cache_folders()]
        self.folder = self._folders[0]

    def copies(self) -> list[CachedCopy]:
        """The last downloaded first. A file with a missing shard or blob is left out."""
        times = {}
        for snapshot in (path for folder in self._folders for path in folder.glob("snapshots/*")):
            names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
            for name in first_shards(names):
                with suppress(OSError):
                    if all((snapshot / shard).is_file() for shard in shard_names(name)):
                        times[CachedCopy(snapshot, name)] = (snapshot / name).lstat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def refs(self) -> dict[str, str]:
        """The commit of each branch and tag."""
        commits = {}
        for folder in reversed(self._folders):
            for path in (folder / "refs").rglob("*"):
                with suppress(OSError, UnicodeError):
                    commits[path.relative_to(folder / "refs").as_posix()] = path.read_text().strip()
        return commits

    def set_ref(self, revision: str, commit: str) -> None:
        """huggingface_hub does this itself only for a download that is not pinned to a commit."""
        if revision != commit and self.refs().get(revision) != commit:
            with suppress(OSError):  # a read-only cache still serves its files
                path = self.folder / "refs" / revision
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(commit)

    def remove_abandoned_parts(self) -> None:
        """huggingface_hub's own parts can never be resumed."""
        for suffix, seconds in (PART_SUFFIX, _RESUME_SECONDS), (".incomplete", _ABANDONED_SECONDS):
            for part in self.folder.glob(f"blobs/*{suffix}"):
                with suppress(OSError):
                    if time.time() - part.stat().st_mtime > seconds:
                        part.unlink()
