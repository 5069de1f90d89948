import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.workload.commands import REPOSITORY


@pytest.mark.matrix
def test_the_benchmark_runs_between_two_hosts(tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    command = [sys.executable, "-m", "bench.transfer", "--only", "hybrid P2-D4", "--tokens", "16"]
    command += ["--rounds", "2", "--json", results, "--chart", chart, "--decode-host", "127.0.0.2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": REPOSITORY}

    with subprocess.Popen(command, **pipes) as driver:
        invitation = next(line for line in driver.stderr if line.startswith("BENCH_KEY="))
        key, _, *arguments = invitation.split()
        subprocess.run(["env", key, sys.executable, *arguments], check=True, **pipes)
        table, _ = driver.communicate()

    (cell,) = json.loads(results.read_text())["cells"]
    assert driver.returncode == 0
    assert cell["series"] in table
    assert cell["wire_over_needed"] == 1
    assert all(len(cell[name]["seconds"]) == 2 for name in ("ours", "built_in", "limit"))
    assert len(ElementTree.parse(chart).findall("{*}rect")) == 7
