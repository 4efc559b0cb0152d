"""From a path or `owner/repo[:quant]` to a GGUF file on disk."""

import os
import re
from pathlib import Path

from pyllmtp.errors import ModelLoadError

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_COMPANION = re.compile(r"(^|/)(mtp[-/]|imatrix)|mmproj", re.IGNORECASE)
_USUAL_QUANTS = ("Q4_K_M", "Q4_K_XL", "Q8_0")


def locate(model: str | os.PathLike[str]) -> Path:
    """The file, or the first shard, downloaded if need be."""
    if not isinstance(model, str | os.PathLike):
        raise ModelLoadError(f"A model is a path or owner/repo[:quant], not {model!r}.")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises on an unknown user)
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if name and not path.exists() and path.suffix.lower() != ".gguf":
        return _download(name[1], name[2])
    return Path(shard_names(str(path))[0])


def shard_names(name: str) -> list[str]:
    """All the files of a split model, given any of them."""
    shard = _SHARD.search(name)
    if not shard or not int(shard[1]):
        return [name]
    stem, count = name[: shard.start()], int(shard[1])
    return [f"{stem}-{i + 1:05}-of-{count:05}.gguf" for i in range(count)]


def choose_file(repo: str, files: list[str], quant: str | None) -> str:
    models = sorted(
        {shard_names(f)[0] for f in files if f.endswith(".gguf") and not _COMPANION.search(f)},
        key=lambda name: (len(name), name),
    )
    if not models:
        raise ModelLoadError(f"{repo} holds no GGUF model. Look for a repository ending in -GGUF.")
    for tag in [quant] if quant else _USUAL_QUANTS:
        named = re.compile(rf"(^|[-_./]){re.escape(tag)}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
        for name in models:
            if named.search(name):
                return name
    if not quant and len(models) == 1:
        return models[0]
    raise ModelLoadError(
        f"{repo} has no {quant or _USUAL_QUANTS[0]} file. Name one of these as {repo}:QUANT: "
        + ", ".join(sorted(models))
    )


def _download(repo: str, quant: str | None) -> Path:
    import huggingface_hub as hub  # slow to import, and a local file does not need it

    # A model that is already here must open with no network.
    if cached := _cached(repo, quant):
        return cached
    try:
        name = choose_file(repo, hub.list_repo_files(repo), quant)
        paths = [hub.hf_hub_download(repo, shard) for shard in shard_names(name)]
    except ModelLoadError:
        raise
    except Exception as error:  # the hub's errors share no base across its versions
        raise ModelLoadError(
            f"{repo} is not a file here, and could not be downloaded from Hugging Face. Check the "
            f"name and the network, and set HF_TOKEN for a gated model. The hub said: {error}"
        ) from error
    return Path(paths[0])


def _cached(repo: str, quant: str | None) -> Path | None:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    for folder in sorted(snapshots.glob("*"), key=os.path.getmtime, reverse=True):
        files = [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")]
        try:
            name = choose_file(repo, files, quant)
        except ModelLoadError:
            continue
        if all(shard in files for shard in shard_names(name)):
            return folder / name
    return None
