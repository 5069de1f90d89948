"""Servers of other SGLang releases. Each release is a folder that goes before the installed one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.conftest import cluster, models

__all__ = ["cluster", "models"]

FOLDER = Path(sys.prefix, "releases")


def _install(name, *requirements):
    """Returns the environment for a server. The packages are kept for the next run."""
    if not (target := FOLDER / name).exists():
        partial = FOLDER / f"{name}.partial"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", partial, *requirements], check=True)
        partial.rename(target)
    return str(target)


@pytest.fixture(scope="session")
def install():
    return _install


@pytest.fixture(scope="session")
def environment_of():
    return lambda release: {"PYTHONPATH": _first_on_path(_install(release, f"sglang=={release}"))}


def _first_on_path(folder):
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
