"""Triton chooses its interpreter as it is imported, so these tests get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_copier_and_the_ranks_on_a_driver_that_defers_its_work():
    inside = Path(__file__).with_name("inside_lazy_driver.py")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", inside]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}

    finished = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stdout[-8000:] + finished.stderr[-4000:]
