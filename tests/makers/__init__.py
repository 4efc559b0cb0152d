"""The models that tests and benchmarks run, made on first use and kept in the cache folder."""

import functools
import hashlib
import runpy
import tempfile
from pathlib import Path

from pyllmtp.files import cache_folder
from tests.makers.synthetic import write_qwen

ROOT = Path(__file__).parents[2]


@functools.cache
def llama_cpp():
    return runpy.run_path(str(ROOT / "vendor/obtain.py"))["obtain"]()


def made(write, *arguments, **keywords):
    """The first file that `write` makes. Delete the test-models folder after changing a maker."""
    recipe = repr((write.__name__, arguments, sorted(keywords.items())))
    label = "-".join([write.__name__.removeprefix("write_"), *map(str, arguments)])
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:8]
    folder = cache_folder() / "test-models" / f"{label}-{digest}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            (work := Path(work, "made")).mkdir()
            write(work / "model.gguf", llama_cpp(), *arguments, **keywords)
            work.rename(folder)
    return min(folder.glob("*.gguf"))


def synthetic(shape="tiny", quant="q8_0", **keywords):
    return made(write_qwen, shape, quant, **keywords)
