"""Runs one of this folder's `sglang_*.py` in a process that has SGLang imported."""

import json
from pathlib import Path

from tests.waiting import wait_for


def report_of(program, zygotes, directory, *arguments):
    """The program's last argument is the JSON file that it writes."""
    report, log = directory / "report.json", directory / "log"
    words = ["-m", f"tests.planning.{program}", *map(str, arguments), str(report)]
    with log.open("wb") as output:
        process = zygotes.fork(words, zygotes.environment, Path(__file__).parents[2], output)
    wait_for(lambda: process.poll() is not None, timeout=800)
    assert process.poll() == 0, log.read_text()[-4000:]
    return json.loads(report.read_text())
