"""Runs a module in a process of its own, as on a machine that has only torch, Triton and NumPy."""

import os
import subprocess
import sys
from pathlib import Path

ABSENT = ["msgspec", "numba", "pytest", "rich", "typer", "sglang", "mooncake", "fastapi"]
# A None in sys.modules makes the import fail.
LAUNCHER = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def run_module(module, *args, **environment):
    finished = subprocess.run(
        [sys.executable, "-c", LAUNCHER, module, *args],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
