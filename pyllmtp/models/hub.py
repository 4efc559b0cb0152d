"""Requests to Hugging Face: the list of a repository's files, a file's header, and a download.

huggingface_hub is imported inside each function, because it is slow to import and a local file
does not need it. Its errors have no common base class across versions, so any is caught.
"""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from pyllmtp.errors import ModelLoadError
from pyllmtp.llama.gguf import Header, try_read_header

# A header does not state its length, so more is read until it parses. Most of it is the
# tokenizer, which takes about 10 MB for 250,000 tokens.
_HEADER_SIZES = [1 << 18, *(mib << 20 for mib in (2, 8, 12, 16, 32, 64))]
_RETRY_SECONDS = 1, 2, 4
PART_SUFFIX = ".downloadInProgress"  # llama-server's, so that each resumes what the other began
Result = TypeVar("Result")


class HubError(ModelLoadError):
    """A request failed. `answered` is false if the hub could not be reached or stopped replying."""

    def __init__(self, message: str, cause: str = "", answered: bool = False) -> None:
        super().__init__(message)
        self.cause, self.answered = cause, answered


@dataclass(frozen=True)
class Upload:
    """One file on the hub. A mirror may leave out either fact."""

    size: int | None
    checksum: str | None  # also the name of its blob in the cache


@dataclass(frozen=True)
class Listing:
    commit: str
    files: dict[str, Upload]


def list_files(repo: str, revision: str | None, timeout: float) -> Listing:
    """Returns or raises within `timeout` seconds."""
    from huggingface_hub import HfApi

    answer = Future[Any]()

    def ask() -> None:
        try:
            api = HfApi(_endpoint())
            how: dict[str, Any] = {"revision": revision, "files_metadata": True, "timeout": timeout}
            answer.set_result(_with_retries(lambda: api.model_info(repo, **how)))
        except Exception as error:
            answer.set_exception(error)

    # The client's own timeout covers neither a DNS lookup nor a reply that trickles in.
    threading.Thread(target=ask, daemon=True).start()
    with _translated_errors(repo):
        info = answer.result(timeout)
        files = {
            file.rfilename: Upload(file.size, file.lfs.sha256 if file.lfs else file.blob_id)
            for file in info.siblings or ()
        }
        if not info.sha:
            raise ValueError("its reply names no commit")
        return Listing(info.sha, files)


def read_header(repo: str, commit: str, name: str, copy: Path) -> Header:
    """Download the start of a file to `copy`, until its header is whole."""
    from huggingface_hub import HfFileSystem

    hub: Any = HfFileSystem(endpoint=_endpoint(), skip_instance_cache=True)
    hub.isdir = lambda _: False  # or it lists the whole folder, to learn what we know
    with _translated_errors(f"{repo}/{name}"):
        copy.parent.mkdir(parents=True, exist_ok=True)
        # A stream, unlike a range, can be cut short even if the server ignores ranges.
        with _with_retries(lambda: hub.open(f"{repo}@{commit}/{name}", block_size=0)) as remote:
            data = b""
            for size in _HEADER_SIZES:
                copy.write_bytes(data := data + remote.read(size - len(data)))
                if header := try_read_header(copy):
                    return header
                if len(data) < size or not data.startswith(b"GGUF"):
                    break
    raise ModelLoadError(
        f"{repo}/{name} is damaged, or is not a GGUF file that llama.cpp can read. "
        "Choose another file."
    )


def download(repo: str, commit: str, name: str, upload: Upload, folder: Path) -> Path:
    """Into the repository's `folder` in the cache. A blob that is there is not downloaded again."""
    from huggingface_hub import constants, file_download, hf_hub_download

    with _translated_errors(f"{repo}/{name}"):
        is_resumable = re.fullmatch("[0-9a-f]{64}", upload.checksum or "") and upload.size
        is_plain = (upload.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE
        if is_resumable and is_plain and file_download.are_symlinks_supported(folder.parent):
            _with_retries(lambda: _download_blob(repo, commit, name, upload, folder))
        where: dict[str, Any] = {"cache_dir": folder.parent, "endpoint": _endpoint()}
        return Path(hf_hub_download(repo, name, revision=commit, **where))


def download_into(
    repo: str, patterns: list[str], local_dir: Any, cache_dir: Any, revision: str | None = None
) -> Path:
    """Into a plain folder, or a cache. Returns the folder that has the files."""
    from huggingface_hub import snapshot_download

    with _translated_errors(repo):
        where = {"local_dir": local_dir, "cache_dir": cache_dir, "endpoint": _endpoint()}
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, **where))


def _download_blob(repo: str, commit: str, name: str, upload: Upload, folder: Path) -> None:
    """hf_hub_download starts afresh in each process. This goes on from an earlier one's part."""
    from huggingface_hub import file_download, hf_hub_url, utils

    blob = folder / "blobs" / str(upload.checksum)
    part, lock = (
        blob.with_suffix(PART_SUFFIX),
        folder.parent / ".locks" / folder.name / f"{blob.name}.lock",
    )
    for path in part, lock:
        path.parent.mkdir(parents=True, exist_ok=True)
    with utils.WeakFileLock(lock):  # type: ignore[attr-defined]
        if blob.exists():
            return
        with part.open("a+b") as file:
            n_resumed, url = (
                file.tell(),
                hf_hub_url(repo, name, revision=commit, endpoint=_endpoint()),
            )
            if n_resumed < (upload.size or 0):
                how: dict[str, Any] = {"expected_size": upload.size, "displayed_filename": name}
                headers = utils.build_hf_headers()  # type: ignore[attr-defined]
                file_download.http_get(url, file, resume_size=n_resumed, headers=headers, **how)
            file.seek(0)
            is_whole = not n_resumed or hashlib.file_digest(file, "sha256").hexdigest() == blob.name
        if is_whole:
            part.rename(blob)
        else:  # as after a power cut. hf_hub_download starts again.
            part.unlink()


def _endpoint() -> str | None:
    """llama-server's variable comes first. None leaves it to HF_ENDPOINT."""
    return os.environ.get("MODEL_ENDPOINT", "").rstrip("/") or None


def _with_retries(request: Callable[[], Result]) -> Result:
    """For the requests that huggingface_hub does not repeat when the hub is busy."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 0)
            if status != HTTPStatus.TOO_MANY_REQUESTS and status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
        time.sleep(seconds)
    return request()


@contextmanager
def _translated_errors(subject: str) -> Iterator[None]:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        yield
    except Exception as error:
        # The client reports a failed request as a cache miss, with the failure as its cause.
        original = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        cause, remedy = _explain(original or error)
        raise HubError(
            f"{subject} could not be downloaded from Hugging Face: {cause}. {remedy}",
            cause,
            answered=getattr(original or error, "response", None) is not None,
        ) from error


def _explain(error: BaseException) -> tuple[str, str]:
    """The cause and the remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        remedy = "Accept the terms on its page, and set HF_TOKEN to a token of that account."
        return "the repository is gated", remedy
    if isinstance(error, errors.RepositoryNotFoundError):
        remedy = "Check the name or the path, and set HF_TOKEN if the repository is private."
        return "there is no such repository", remedy
    if isinstance(error, errors.RevisionNotFoundError):
        return "there is no such revision", "Give one of its branches, tags or commits."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set", "Unset it to allow downloads."
    cause = str(error).partition("\n")[0].rstrip(".") or "the hub did not answer in time"
    return cause, "Check the network and the free disk space, and try again."
