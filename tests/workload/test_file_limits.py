"""Files past a limit are refused by a process that has 2 GB of memory."""

import subprocess
import sys

import pytest

from tests.workload.commands import REPOSITORY

READER = """
import pathlib, resource, sys
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.results import read_run as results
from sgl_disagg_ext.tools.workload.prompts import read_prompts as prompts
from sgl_disagg_ext.tools.workload.trace import read_trace as trace
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # Ends a reader that would run for hours.
try:
    globals()[sys.argv[1]](pathlib.Path(sys.argv[2]))
except DisaggError as error:
    print(error)
"""
RESULTS = (REPOSITORY / "tests/loadtest/results-v1.jsonl").read_text().splitlines(keepends=True)
BATCH = '{"url": "/v1/completions", "body": {"prompt": ['
SETTINGS = '"a"], "regex": "%s"}}' % ("a" * 10**6)
ROW = '{"timestamp": 1, "input_length": 1, "output_length": 1}\n'
COLUMNS = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
RECORD, RECORDS, LINES = "32 MiB", "1,000,000 records", "5,000,000 lines"


def case(name, *values, quick=False):
    return pytest.param(*values, id=name, marks=[] if quick else [pytest.mark.matrix])


@pytest.mark.parametrize(
    ("reader", "start", "part", "times", "end", "limit"),
    [
        case("record", "prompts", '{"input_ids": [', "300,", 38e6, "1]}", RECORD, quick=True),
        case("batch", "prompts", BATCH, '"a",', 5e6, '"a"]}}', "1,000,000 prompts", quick=True),
        case("blank results", "results", RESULTS[0], "\n", 400e6, "", LINES, quick=True),
        case("batches", "prompts", "", BATCH + '"a", "b"]}}\n', 1e6, "", "1,000,000 prompts"),
        case("settings", "prompts", BATCH, '"a",', 9e5, SETTINGS, "256 MiB", quick=True),
        case("line", "prompts", "", "word ", 50e6, "", RECORD),
        case("lines", "prompts", "", "a\n", 130e6, "", RECORDS),
        case("records", "prompts", "", '{"prompt": "%s"}\n' % ("a" * 240), 1e6 + 1, "", RECORDS),
        case("item", "prompts", '["', "word ", 50e6, '"]', RECORD),
        case("items", "prompts", '["a",', "{},", 15e6, "{}]", RECORDS),
        case("array", "prompts", '["a",', "{},", 85e6, "{}]", "16,000,000 commas"),
        case("indented", "prompts", "", '{\n "prompt": "a"\n}\n', 13e6, "", RECORDS),
        case("trace", "trace", "", ROW, 4e6, "", RECORDS),
        case("table", "trace", COLUMNS, "2024-05-10 00:00:00,1,1\n", 10e6, "", RECORDS),
        case("result", "results", RESULTS[0], " ", 400e6, "", "4 MiB"),
        case("results", "results", RESULTS[0], RESULTS[1], 5e6, "", f"{LINES}|1024 MiB"),
    ],
)
def test_an_oversize_file_is_refused(tmp_path, reader, start, part, times, end, limit):
    path = tmp_path / "big"
    with path.open("w") as file:
        file.write(start)
        for written in range(0, int(times), 100_000):
            file.write(part * min(100_000, int(times) - written))
        file.write(end)
    command = [sys.executable, "-c", READER, reader, path]
    finished = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    path.unlink()

    assert finished.returncode == 0, finished.stderr
    assert any(f"limit of {one}" in finished.stdout for one in limit.split("|")), finished.stdout
