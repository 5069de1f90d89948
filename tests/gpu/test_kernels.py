"""Each check has a process of its own, since a CUDA error outlasts the call that caused it."""

import pytest

from tests.gpu.device import DEVICE, ON_GPU, needs_gpu
from tests.kernels.isolated import run_module
from tests.kernels.oracle import CHECKS
from tests.kernels.stream_checks import STREAM_CHECKS
from tests.kernels.table_checks import TABLE_CHECKS


@pytest.mark.parametrize(
    "name",
    [
        *(check.__name__ for check in (*CHECKS, *TABLE_CHECKS)),
        *(pytest.param(check.__name__, marks=needs_gpu) for check in STREAM_CHECKS),
    ],
)
def test_the_copier(name):
    interpret = "0" if ON_GPU else "1"

    output = run_module("tests.kernels.device_checks", DEVICE, name, TRITON_INTERPRET=interpret)

    assert output.splitlines() == [f"passed {name}"]
