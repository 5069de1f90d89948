"""Every test here is marked gpu, and fails if there is none. See docs/contributing.md."""

from pathlib import Path

import pytest

from bench.gpu.machine import NoGpuError, find_gpu
from tests.gpu.device import ON_GPU


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def require_gpu():
    try:
        if ON_GPU:
            find_gpu()
    except NoGpuError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
