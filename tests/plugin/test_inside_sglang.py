"""Runs each `inside_*.py` in a process that has SGLang imported, which this one must not.

To run one by itself: pytest tests/plugin/test_inside_sglang.py -k NAME
"""

from pathlib import Path

import pytest

from tests.waiting import wait_for

HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("file", sorted(HERE.glob("inside_*.py")), ids=lambda file: file.stem)
def test_inside_sglang(zygotes, tmp_path, file):
    arguments = ["-m", "pytest", str(file), "--tb=short", "-p", "no:cacheprovider"]
    arguments += ["--basetemp", str(tmp_path / "files"), "--show-capture=no"]
    with (log := tmp_path / "pytest.log").open("wb") as output:
        process = zygotes.fork(arguments, zygotes.environment, HERE.parents[1], output)
    wait_for(lambda: process.poll() is not None, timeout=600)

    assert process.poll() == 0, log.read_text()
