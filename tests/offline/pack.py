"""Pack what a machine with no network lacks: llama.cpp's source, and wheels."""

import runpy
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
KIT = ROOT / "offline-kit"
MAX_BYTES = 60 << 20  # of the kit and the checkout together
PYTHONS = "3.11", "3.12"
PLATFORMS = "manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"
FOR_THE_TESTS = """allpairspy fastapi httpx markdown-it-py prometheus_client pytest pytest-benchmark
uvicorn""".split()
LEFT_OUT = "numpy", "hf_xet"  # the machine has the first, and the second only downloads

_UNUSED_FOLDERS = "docs", "tests", "media", "models", ".github"
_USED_MODELS = "ggml-vocab-qwen35.gguf", "templates/Qwen3.5-4B.jinja"


def pack_llama_cpp():
    vendor = runpy.run_path(str(ROOT / "vendor/obtain.py"))
    tree = vendor["obtain"]()
    names = (path.relative_to(tree) for path in sorted(tree.rglob("*")) if path.is_file())
    needed = (name for name in names if vendor["is_needed"](name.as_posix()))
    source = [name for name in needed if name.parts[0] not in _UNUSED_FOLDERS]
    with tarfile.open(KIT / "llama.cpp.tar.xz", "w:xz", preset=3) as tar:
        for name in [*source, *(Path("models", model) for model in _USED_MODELS)]:
            tar.add(tree / name, name)


def download_wheels():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    platforms = [f"--platform={platform}" for platform in PLATFORMS]
    for python in PYTHONS:
        target = [f"--python-version={python}", *platforms, "-d", KIT / "wheels"]
        subprocess.check_call([*download, *target, *wanted, *FOR_THE_TESTS])
    for name in LEFT_OUT:
        for wheel in KIT.glob(f"wheels/{name}-*"):
            wheel.unlink()


def main():
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    pack_llama_cpp()
    download_wheels()
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = [*KIT.rglob("*"), *(ROOT / name for name in tracked)]
    size = sum(path.stat().st_size for path in files if path.is_file())
    print(f"{KIT.name} and the checkout take {size / 2**20:.1f} MiB.")
    if size > MAX_BYTES:
        sys.exit(f"That is over the limit of {MAX_BYTES >> 20} MiB. Leave more out in {__file__}.")


if __name__ == "__main__":
    main()
