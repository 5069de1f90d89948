"""Runs `loadtest`, `verify` and `report`, in this process or as a program."""

import json
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from sgl_disagg_ext.cli.loadtest import loadtest
from sgl_disagg_ext.cli.report import report
from sgl_disagg_ext.cli.verify import verify

REPOSITORY = Path(__file__).parents[2]
PROGRAM = [sys.executable, "-m", "tests.workload.commands"]

app = typer.Typer()
for command in (loadtest, report, verify):
    app.command()(command)


def run(*arguments):
    """A `DisaggError` is raised to the test, as it is to the real command line's handler."""
    return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)


def run_json(*arguments, exit_code=0):
    result = run(*arguments, "--json")
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def public_data(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is absent")
    return path


if __name__ == "__main__":
    app()
