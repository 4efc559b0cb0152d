"""Installs a wheel beside the lowest versions that pyproject.toml allows, and tests it there.

python -m tests.lowest_versions WHEEL [ARGUMENTS OF PYTEST]
"""

import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/lowest"
# Between them, these use each dependency. The SDKs that other tests use need newer versions.
TESTS = """bench/test_bench.py bench/test_plugin.py chat/test_images.py chat/test_media.py
cli/test_commands.py grammar/test_dialects.py models/test_demo.py models/test_downloads.py
models/test_repositories.py router server/test_leaks.py server/test_markdown.py
server/test_llama_clients.py test_batches.py test_compat.py""".split()


def lowest_requirements():
    """CI installs those of `convert` at their lowest anyway."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["server"], *extras["bench"]]
    assert all(">=" in requirement for requirement in wanted)
    return [requirement.replace(">=", "==") for requirement in wanted]


def main(wheel, *arguments):
    venv.create(FOLDER / "venv", with_pip=True)
    python = FOLDER / "venv/bin/python"
    install = [python, "-m", "pip", "install", "--quiet"]
    subprocess.check_call([*install, "httpx", "pytest", "pytest-xdist", *lowest_requirements()])
    subprocess.check_call([*install, "--force-reinstall", "--no-deps", wheel])
    subprocess.check_call([python, "-m", "pip", "check"])
    # In the checkout, its own pyllmtp folder would be imported in place of the wheel's.
    shutil.rmtree(copy := FOLDER / "checkout", ignore_errors=True)
    for name in "tests", "vendor":
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "pyproject.toml", copy)
    tests = [f"tests/{name}" for name in TESTS]
    chosen = "--deselect", "tests/test_compat.py::test_openais_objects"
    return subprocess.call([python, "-m", "pytest", *tests, *chosen, *arguments], cwd=copy)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
