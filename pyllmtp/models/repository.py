"""A repository on Hugging Face: its files on the hub, together with those in the cache."""

import logging
import math
import os
import tempfile
from pathlib import Path

from pyllmtp.errors import ModelLoadError
from pyllmtp.models import hub
from pyllmtp.models.file import ModelFile
from pyllmtp.models.hub import HubError, Listing
from pyllmtp.models.hub_cache import DEFAULT_BRANCH, CachedCopy, HubCache
from pyllmtp.models.names import first_shards, shard_names

logger = logging.getLogger("pyllmtp")

# Seconds to wait for the hub: briefly when the cache can serve the load without it.
CHECK_TIMEOUT, DOWNLOAD_TIMEOUT = 3.0, 30.0


class Repository:
    """Until `connect` succeeds, only the cached files are seen."""

    def __init__(
        self,
        repo: str,
        revision: str | None,
        update: bool,
        offline: bool = False,
        stand_ins: Path | None = None,
    ) -> None:
        """With a folder for `stand_ins`, a file is only its header there, and then a hole."""
        self._stand_ins = stand_ins
        self.repo, self._revision, self._update = repo, revision, update
        self._cache = HubCache(repo)
        self._cache.remove_abandoned_parts()
        self._copies, self._refs = self._cache.copies(), self._cache.refs()
        self._listing: Listing | None = None
        self._timeout = 0.0
        self._read_files: dict[Path, ModelFile] = {}
        self._fetched: dict[str, ModelFile] = {}
        self.error: HubError | None = None  # why the hub is not being asked any more
        if offline:
            message = f"{repo} is not in the cache, and offline is set. Leave it out to download."
            self.error, self._timeout = HubError(message, "offline is set"), math.inf

    def connect(self, have_cached_copy: bool) -> None:
        """Ask the hub for its files. A failure is kept in `error`."""
        timeout = CHECK_TIMEOUT if have_cached_copy and not self._update else DOWNLOAD_TIMEOUT
        if timeout <= self._timeout:
            return
        self._timeout, self.error = timeout, None
        try:
            self._listing = self._listing or hub.list_files(self.repo, self._revision, timeout)
        except HubError as error:
            self.error = error

    @property
    def names(self) -> list[str]:
        """The hub's GGUF files and the cached ones. `update` and `revision` take only the hub's."""
        if self._listing and (self._update or self._revision):
            return first_shards([*self._listing.files])
        return first_shards([*(self._listing.files if self._listing else ()), *self.names_on_disk])

    @property
    def names_on_disk(self) -> list[str]:
        return sorted({copy.name for copy in self._copies if self._is_acceptable(copy)})

    def label(self, name: str) -> str:
        return f"{self.repo}/{name}"

    def header(self, name: str) -> ModelFile:
        """What a file holds, without downloading it."""
        if file := self._without_download(name):
            return file
        try:
            commit = self._commit_to_download(name)
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, "header.gguf")
                headers = [hub.read_header(self.repo, commit, s, copy) for s in shard_names(name)]
        except ModelLoadError as error:
            return self._after_failure(name, error)
        return ModelFile.from_headers(Path(self.label(name)), headers)

    def fetch(self, name: str) -> ModelFile:
        """The file on disk, downloaded if need be."""
        if name in self._fetched:
            return self._fetched[name]
        if file := self._without_download(name):
            self._report_if_outdated(name)
        else:
            try:
                file = (
                    self._stand_in(name, self._stand_ins)
                    if self._stand_ins
                    else self._download(name)
                )
            except ModelLoadError as error:
                file = self._after_failure(name, error)
        if (
            self._revision and self._listing and not self._stand_ins
        ):  # so that this revision also opens offline
            self._cache.set_ref(self._revision, self._listing.commit)
        self._fetched[name] = file
        return file

    def _download(self, name: str) -> ModelFile:
        commit = self._commit_to_download(name)
        logger.info("Fetching %s from Hugging Face.", self.label(name))
        assert self._listing
        uploads, folder = self._listing.files, self._cache.folder
        paths = [hub.download(self.repo, commit, s, uploads[s], folder) for s in shard_names(name)]
        if not self._revision:
            self._cache.set_ref(DEFAULT_BRANCH, commit)
        return self._read(paths[0])

    def _stand_in(self, name: str, folder: Path) -> ModelFile:
        commit = self._commit_to_download(name)
        for shard in shard_names(name):
            if not (copy := folder / self.label(shard)).resolve().is_relative_to(folder.resolve()):
                raise ModelLoadError(f"{self.label(shard)} is no file's name. Choose another file.")
            size = hub.read_header(self.repo, commit, shard, copy).end
            os.truncate(copy, max(size, copy.stat().st_size))
        return self._read(folder / self.label(name))

    def _commit_to_download(self, name: str) -> str:
        if self.error:
            raise self.error
        assert self._listing
        if missing := [shard for shard in shard_names(name) if shard not in self._listing.files]:
            raise ModelLoadError(f"{self.repo} lacks the shard {missing[0]}. Choose another quant.")
        return self._listing.commit

    def _after_failure(self, name: str, error: ModelLoadError) -> ModelFile:
        """An update that fails leaves the older copy in use."""
        if isinstance(error, HubError) and not error.answered:
            self.error = error  # so that each further file does not wait for its own timeout
        if not (copy := self._best_copy(name)):
            raise error
        logger.warning("Keeping the cached %s. %s", self.label(name), error)
        self._fetched[name] = self._read(copy.path)
        return self._fetched[name]

    def _without_download(self, name: str) -> ModelFile | None:
        """The cached file, unless there is none or `update` is to replace it."""
        if name in self._fetched:
            return self._fetched[name]
        copy = self._best_copy(name)
        if not copy or (self._update and self._listing and not copy.is_current(self._listing)):
            return None
        return self._read(copy.path)

    def _best_copy(self, name: str) -> CachedCopy | None:
        """The one that equals the hub's, or else the default branch's, or else the newest."""

        def rank(copy: CachedCopy) -> tuple[bool, ...]:
            current = self._listing and copy.is_current(self._listing)
            on_default_branch = copy.commit == self._refs.get(DEFAULT_BRANCH)
            return not current, not on_default_branch, self._is_of_another_branch(copy)

        copies = [copy for copy in self._copies if copy.name == name and self._is_acceptable(copy)]
        return min(copies, key=rank, default=None)

    def _is_acceptable(self, copy: CachedCopy) -> bool:
        """Whether a copy is of the right revision. With none given, an outdated one will do."""
        if self._revision and self._listing:
            return copy.commit == self._listing.commit
        if self._revision:
            return copy.commit == self._refs.get(self._revision, self._revision)
        if self._listing and self._is_of_another_branch(copy):
            return bool(copy.is_current(self._listing))
        return True

    def _is_of_another_branch(self, copy: CachedCopy) -> bool:
        return copy.commit in self._refs.values() and copy.commit != self._refs.get(DEFAULT_BRANCH)

    def _report_if_outdated(self, name: str) -> None:
        copy, listing = self._best_copy(name), self._listing
        if copy and listing and copy.is_current(listing) is False:
            change = "has a newer upload" if name in listing.files else "is no longer on the hub"
            logger.warning(
                "%s %s. Using the cached copy; pass update=True (--update) to get the current one.",
                self.label(name),
                change,
            )

    def _read(self, path: Path) -> ModelFile:
        if path not in self._read_files:
            self._read_files[path] = ModelFile.read(path)
        return self._read_files[path]
