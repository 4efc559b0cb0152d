"""Programs that some tests need, and that the README does not ask anyone to install."""

import importlib
import os
import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped, or fails if REQUIRE_PROGRAMS is set, as in CI."""
    if not (path := shutil.which(name)):
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop(f"this test needs the program {name}, which is not installed")
    return path


def package(name):
    """The same for a Python package that is too large for the `dev` extra."""
    return (
        importlib.import_module(name)
        if os.environ.get("REQUIRE_PROGRAMS")
        else pytest.importorskip(name)
    )
