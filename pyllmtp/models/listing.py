"""The models that are on this machine, by the names that llama-server's router gives them."""

from collections import Counter
from pathlib import Path

from pyllmtp.errors import ModelLoadError
from pyllmtp.models import names
from pyllmtp.models.choice import selector
from pyllmtp.models.file import FileKind, ModelFile
from pyllmtp.models.hub_cache import HubCache, cached_repos

_PATTERNS = "*.gguf", "*/*.gguf", "*/*/*.gguf"


def models_in(folder: Path) -> dict[str, Path]:
    """A model that is alone in a subfolder has that folder's name. Any other has its file's."""
    paths = (path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file())
    files = names.first_shards([path.relative_to(folder).as_posix() for path in paths])
    models = [name for name in files if "/." not in f"/{name}" and _is_model(name, folder / name)]
    parents = {name: name.rpartition("/")[0] for name in models}
    stems = {name: names.without_extension(name) for name in models}
    claims = Counter([*parents.values(), *stems.values()])
    return {
        parent if parent and claims[parent] == 1 else stems[name]: folder / name
        for name, parent in parents.items()
    }


def cached_models() -> dict[str, Path]:
    """Those in the Hugging Face cache, each by a name such as `owner/repo:Q4_K_M`."""
    found: dict[str, Path] = {}
    for repo in cached_repos():
        copies = {copy.name: copy.path for copy in reversed(HubCache(repo).copies())}
        models = sorted(name for name, path in copies.items() if _is_model(name, path))
        found |= {selector(repo, name, models): copies[name] for name in models}
    return found


def _is_model(name: str, path: Path) -> bool:
    """A file that cannot be read counts as one, so that a request for it gets the reason."""
    try:
        return names.may_be_model(name) and ModelFile.read(path).kind == FileKind.MODEL
    except ModelLoadError:
        return True
