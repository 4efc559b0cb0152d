"""The models that tests and benchmarks run, made on first use and kept in the cache folder."""

import functools
import hashlib
import re
import runpy
import shutil
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from pyllmtp.system.storage import cache_folder
from tests.makers.synthetic import write_qwen

ROOT = Path(__file__).parents[2]


@functools.cache
def llama_cpp():
    return runpy.run_path(str(ROOT / "vendor/obtain.py"))["obtain"]()


def source_files(maker):
    """A maker's file, and those of the makers that it imports."""
    path = Path(__file__).with_name(f"{maker}.py")
    imported = re.findall(r"^from tests\.makers\.(\w+) import", path.read_text("utf-8"), re.M)
    return {path}.union(*map(source_files, imported))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def made(write, *arguments, **keywords):
    """The first file that `write` makes. A change to its maker or the pin makes it again."""
    recipe = repr((write.__name__, arguments, sorted(keywords.items())))
    label = "-".join([write.__name__.removeprefix("write_"), *map(str, arguments), digest(recipe)])
    inputs = [*sorted(source_files(write.__module__.rpartition(".")[2])), ROOT / "vendor/pin.txt"]
    version = digest("".join(path.read_text("utf-8") for path in inputs))
    folder = cache_folder() / "test-models" / f"{label}-{version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{label}.lock")):  # tests may run in several processes
        if not folder.exists():
            for outdated in folder.parent.glob(f"{label}-{'?' * 8}"):  # some take gigabytes
                shutil.rmtree(outdated)
            with tempfile.TemporaryDirectory(dir=folder.parent) as work:
                (work := Path(work, "made")).mkdir()
                write(work / "model.gguf", llama_cpp(), *arguments, **keywords)
                work.rename(folder)
    return min(folder.glob("*.gguf"))


def synthetic(shape="tiny", quant="q8_0", **keywords):
    return made(write_qwen, shape, quant, **keywords)


def llama_cpp_python(name):
    """The text of a file of the pinned llama-cpp-python, which brings our llama.cpp."""
    folder = cache_folder() / f"llama-cpp-python-{digest((ROOT / 'vendor/pin.txt').read_text())}"
    if not (folder / name).exists():
        with tempfile.TemporaryDirectory() as work:
            archive = runpy.run_path(str(ROOT / "vendor/obtain.py"))["download"](Path(work))
            with tarfile.open(archive) as tar:
                member = next(m for m in tar if m.name.partition("/")[2] == name)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(tar.extractfile(member).read())
    return (folder / name).read_text("utf-8")
