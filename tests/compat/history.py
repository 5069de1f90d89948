"""Marks the tests that run a release's own code, which a shallow clone does not have."""

import subprocess
from pathlib import Path

import pytest

from bench.release import FIRST_RELEASE

_LOOK_UP = subprocess.run(
    ["git", "cat-file", "-e", FIRST_RELEASE], cwd=Path(__file__).parent, capture_output=True
)
needs_history = pytest.mark.skipif(
    bool(_LOOK_UP.returncode), reason=f"{FIRST_RELEASE} is not in this checkout's history"
)
