"""From a checkpoint in safetensors to a GGUF file, with its MTP head and its projector."""

import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import gguf

from pyllmtp.errors import InvalidOptionError, ModelLoadError
from pyllmtp.llama.converter import convert_command, quantize_command
from pyllmtp.models import hub
from pyllmtp.models.file import ModelFile
from pyllmtp.models.locate import HubName, parse_name
from pyllmtp.system.progress import byte_counter

logger = logging.getLogger("pyllmtp")

# The smaller types need an importance matrix.
QUANTS = """Q2_K Q3_K_S Q3_K_M Q3_K_L IQ3_S IQ3_M IQ4_XS IQ4_NL Q4_0 Q4_1 Q4_K_S Q4_K_M MXFP4_MOE
Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0 F16 BF16""".split()
# The converter would run a checkpoint's Python files, so it never sees any.
_WANTED = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.txt", "README.md"]
_HEAD_KEYS = "mtp_num_hidden_layers", "num_nextn_predict_layers"


def convert(source: str, quant: str, out: Path, revision: str | None = None) -> Path:
    """`source` is a folder or owner/repo. `out` is a folder, or a name that ends in .gguf."""
    name = parse_name(source)
    if isinstance(name, HubName) and (name.quant or name.file):
        raise InvalidOptionError(f"Give {name.repo} alone, and the type as --quant.")
    title = name.repo.partition("/")[2] if isinstance(name, HubName) else name.resolve().name
    out = out.expanduser().absolute()
    target = out if out.suffix == ".gguf" else out / f"{title}-{quant}.gguf"
    if target.exists():
        raise InvalidOptionError(f"{target} exists. Delete it, or give another --out.")
    with _work_folder(target.parent) as work:
        is_local = isinstance(name, Path)
        folder = name if is_local else hub.download_into(source, _WANTED, None, None, revision)
        assert isinstance(folder, Path)
        config = _link_checkpoint(folder, checkpoint := work / title, source)
        _write_model(checkpoint, quant, work / "model.gguf")
        (work / "model.gguf").rename(target)
        _report_head(ModelFile.read(target), config)
        if "vision_config" in config or "audio_config" in config:
            _write_projector(checkpoint, target.with_name(f"mmproj-{title}-F16.gguf"))
    return target


@contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    """Beside the result, since the system's temporary folder may be in memory."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pyllmtp-", dir=parent) as work:
            yield Path(work)
    except OSError as error:
        raise ModelLoadError(f"Cannot write in {parent}: {error}. Give another --out.") from None


def _link_checkpoint(folder: Path, links: Path, source: str) -> dict[str, Any]:
    """Returns its config."""
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
        next(folder.glob("*.safetensors"))
    except (OSError, ValueError, TypeError, StopIteration):
        raise ModelLoadError(
            f"{source} is no checkpoint: that needs .safetensors files and a valid config.json. "
            "Give a folder or a repository that has them."
        ) from None
    for path in [*folder.glob("*"), *folder.glob("*/*.json")]:
        if any(fnmatch(path.name, pattern) for pattern in _WANTED):
            (link := links / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return config


def _write_model(checkpoint: Path, quant: str, target: Path) -> None:
    is_final = quant in ("F16", "BF16")
    whole = target if is_final else target.with_name("whole.gguf")
    outtype = f"--outtype={quant.lower() if is_final else 'auto'}"
    _run("Converting", convert_command(checkpoint, whole, outtype), whole)
    if not is_final:
        file_type = gguf.LlamaFileType[f"MOSTLY_{quant}"]
        _run("Quantizing", quantize_command(whole, target, file_type.value), target)
        whole.unlink()


def _write_projector(checkpoint: Path, target: Path) -> None:
    if not target.exists():  # another quant's conversion may have written it
        made = checkpoint.with_name("mmproj.gguf")
        try:
            _run("Converting", convert_command(checkpoint, made, "--mmproj", "--outtype=f16"), made)
        except ModelLoadError as error:
            return logger.warning("There is no projector, so the model takes only text. %s", error)
        made.rename(target)
    return logger.info("Its projector is %s.", target)


def _report_head(file: ModelFile, config: dict[str, Any]) -> None:
    settings = config | (config.get("text_config") or {})
    if not file.why_no_head:
        logger.info("Its MTP head is in the file.")
    elif any(map(settings.get, _HEAD_KEYS)):
        logger.warning("Its config names an MTP head, which cannot draft: %s.", file.why_no_head)
    else:
        logger.info("The checkpoint has no MTP head.")


def _run(step: str, command: list[str], written: Path) -> None:
    # Offline and with an empty cache, a checkpoint cannot name code from elsewhere either.
    sealed = {"HF_HUB_OFFLINE": "1"} | dict.fromkeys(
        ["HF_HUB_CACHE", "HF_MODULES_CACHE"], str(written.with_name("empty"))
    )
    with (
        tempfile.TemporaryFile() as log,
        byte_counter(step) as bar,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | sealed
        ) as process,
    ):
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                bar.update((written.stat().st_size if written.exists() else 0) - bar.n)
        finally:
            process.kill()
        log.seek(0)
        said = log.read().decode(errors="replace").strip()
    logging.getLogger("pyllmtp.llama").info("%s", said)
    if process.returncode:
        reason = said.rpartition("\n")[2] if process.returncode > 0 else "It was killed"
        raise ModelLoadError(
            f"{step} failed: {reason.rstrip('.'):.400}. It needs a model that llama.cpp supports, "
            "and disk space for a 16-bit copy. -v shows the whole log."
        )
