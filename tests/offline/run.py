"""Build pyllmtp and llama-server from the offline kit, run the device tests, and benchmark both.

Run it again to go on from where it was stopped. It needs only Python's standard library to start.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from tests.offline.pack import KIT, ROOT

WORK = ROOT / "build/offline"
SITE, LLAMA_CPP, BUILD = WORK / "site", WORK / "llama.cpp", WORK / "build"
# Both programs are linked from the same objects, since compiling CUDA twice would take too long.
WITH_SERVER = "-DLLAMA_BUILD_TOOLS=ON -DLLAMA_BUILD_SERVER=ON"
WITHOUT_UI = "-DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF"
# The tests use only these cache types, and each further pair takes long to compile.
CUDA = "-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native -DGGML_CUDA_FA_QUANTS=f16-f16,q8_0-q8_0"
BENCHMARKS = "dense", "long_context", "experts", "cpu_moe", "file_edit"


def steps(small):
    """Each step's name and command, in order. Only a failure of the first three ends the run."""
    wheels = KIT / "wheels"
    pip = [sys.executable, f"{next(wheels.glob('pip-*.whl'))}/pip", "install", "--no-index"]
    pip += ["--no-deps", "--upgrade", "--disable-pip-version-check", "--target", SITE]
    packages = sorted({wheel.name.split("-")[0] for wheel in wheels.iterdir()})
    yield "wheels", [*pip, "--find-links", wheels, *packages]
    yield "pyllmtp", [*pip, "-v", "--no-build-isolation", f"-Cbuild-dir={BUILD}", ROOT]
    yield "llama-server", ["cmake", "--build", BUILD, "--target", "llama-server"]

    model = "tiny" if small else "0.8b"
    check = "from pyllmtp.cli import main; from tests.makers import synthetic; "
    check += f"raise SystemExit(main(['check', str(synthetic({model!r}))]))"
    yield "check", [sys.executable, "-c", check]
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    yield "device-tests", [*pytest, "-v", "tests/devices"]
    for name in BENCHMARKS:
        yield name, [*pytest, "tests/benchmarks/device_bench.py", "-k", name]


def environment(cmake_args, small):
    return os.environ | {
        "PYTHONPATH": str(SITE),
        "PYTHONUNBUFFERED": "1",
        "PYLLMTP_LLAMA_DIR": str(LLAMA_CPP),
        "CMAKE_ARGS": f"{WITH_SERVER} {WITHOUT_UI} {cmake_args}",
        "LLAMA_SERVER": str(BUILD / "bin/llama-server"),
        "XDG_CACHE_HOME": str(WORK / "cache"),
        "HF_HUB_OFFLINE": "1",
        "REQUIRE_GPU": "1" if "=ON" in cmake_args else "",
        "BENCH_SMALL": "1" if small else "",
    }


def source_version(*settings):
    """A change to the checkout or to the settings makes every step run again."""
    digest = hashlib.sha256(repr(settings).encode())
    for folder in "pyllmtp", "tests", "vendor":
        for path in sorted((ROOT / folder).rglob("*.*")):
            if path.is_file() and path.suffix != ".pyc":
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def unpack_llama_cpp():
    if not LLAMA_CPP.exists():
        with tarfile.open(KIT / "llama.cpp.tar.xz") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(part := LLAMA_CPP.with_suffix(".part"))
        part.rename(LLAMA_CPP)


def run_step(name, command, env, log):
    print(f"--- {name}: {shlex.join(map(str, command))}", file=log, flush=True)
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            for stream in sys.stdout, log:
                print(line, end="", file=stream, flush=True)
    return process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = CUDA if shutil.which("nvcc") else ""
    parser.add_argument("--cmake-args", default=default, help="Default: CUDA if nvcc is found.")
    parser.add_argument("--results", type=Path, default=WORK / "results", help="A folder.")
    parser.add_argument("--only", help="The steps to run after the build, with commas.")
    parser.add_argument("--small", action="store_true", help="Use tiny models, to try this out.")
    args = parser.parse_args()
    if not KIT.exists():
        sys.exit(f"{KIT} is missing. Run `make offline-kit` where there is a network, and copy it.")

    unpack_llama_cpp()
    env = environment(args.cmake_args, args.small)
    done = WORK / f"done-{source_version(args.cmake_args, args.small)}"
    for folder in done, args.results:
        folder.mkdir(parents=True, exist_ok=True)
    with (args.results / "log.txt").open("a", encoding="utf-8") as log:
        for index, (name, command) in enumerate(steps(args.small)):
            is_build, outcome = index < 3, done / name
            if outcome.exists() or not (is_build or not args.only or name in args.only.split(",")):
                continue
            started, status = time.monotonic(), run_step(name, command, env, log)
            if status and is_build:
                sys.exit(f"The step {name} failed. See {log.name}.")
            verdict = "FAILED" if status else "passed"
            outcome.write_text(
                f"{name}: {verdict} in {time.monotonic() - started:.0f} s\n", "utf-8"
            )
    summary = "".join(
        path.read_text("utf-8") for path in sorted(done.iterdir(), key=os.path.getmtime)
    )
    (args.results / "summary.txt").write_text(summary, "utf-8")
    print(summary, end="")
    sys.exit("FAILED" in summary)


if __name__ == "__main__":
    main()
