"""The demo model: SmolLM2-135M-Instruct with the head that this project trained."""

import hashlib
import tempfile
from pathlib import Path

import huggingface_hub

from pyllmtp.errors import ModelLoadError
from pyllmtp.models.smollm import convert
from pyllmtp.system.storage import cache_folder

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = Path(__file__).with_name("demo_head.gguf")
_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def demo_model() -> Path:
    """The demo model's GGUF, downloaded and converted on first use."""
    digest = hashlib.sha256(HEAD.read_bytes()).hexdigest()[:8]
    return converted(REPO, cache_folder() / f"smollm2-135m-mtp-{digest}.gguf", HEAD)


def converted(repo: str, path: Path, head: Path | None = None) -> Path:
    if path.exists():
        return path
    try:
        checkpoint = Path(huggingface_hub.snapshot_download(repo, allow_patterns=_FILES))
    except Exception as error:  # the hub's errors share no base across its versions
        raise ModelLoadError(f"Could not download {repo}. Check the network. {error}") from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as work:
            convert(checkpoint, Path(work, path.name), head)
            Path(work, path.name).replace(path)
    except OSError as error:
        raise ModelLoadError(
            f"Could not write {path}: {error}. Free some space, or set XDG_CACHE_HOME."
        ) from error
    return path
