"""The transfer tests again, on the CUDA build of Mooncake that the `mooncake` extra installs.

That build links the CUDA driver, so it gets one that reports no GPU, and then runs over TCP.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

WHEEL = "mooncake-transfer-engine-cuda13==0.3.14"
CUDA_ERROR_NO_DEVICE = 100


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


@pytest.mark.matrix
def test_the_transfer_tests_pass_on_mooncake_0_3_14(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, WHEEL)
    engine = tmp_path / "mooncake" / "engine.so"
    needed = re.findall(r" (cu[A-Z]\w+)", run("nm", "-D", "--undefined-only", engine))
    source = "".join(f"int {name}(void) {{ return {CUDA_ERROR_NO_DEVICE}; }}\n" for name in needed)
    run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1", input=source)
    (runtime,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcudart.so.13")
    paths = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": f"{tmp_path}:{runtime.parent}"}
    options = {"env": os.environ | paths, "cwd": Path(__file__).parents[2]}

    where = run(sys.executable, "-c", "import mooncake.engine as e; print(e.__file__)", **options)
    assert where.strip() == str(engine)
    tests = ["tests/transfer", "tests/wire", "-m", "not matrix", "-p", "no:cacheprovider"]
    run(sys.executable, "-m", "pytest", *tests, "--tb=short", "--show-capture=no", **options)
