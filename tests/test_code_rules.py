"""The rules of docs/contributing.md that `make lint` or a look at the source can enforce."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
PACKAGE = REPOSITORY / "sgl_disagg_ext"


@pytest.mark.parametrize(
    ("file", "planted", "contract"),
    [
        ("transfer/node.py", "from sgl_disagg_ext.tools.launch import ports", "down the layers"),
        ("layout/plan.py", "from sgl_disagg_ext.protocol import limits", "down the layers"),
        ("transfer/node.py", "import sglang.srt", "Only plugin imports SGLang"),
        ("protocol/sender.py", "import time", "no clock, thread or I/O"),
    ],
)
def test_a_planted_import_fails_the_lint(tmp_path, file, planted, contract):
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPOSITORY / "pyproject.toml", tmp_path)
    with (tmp_path / PACKAGE.name / file).open("a") as source:
        source.write(f"{planted}\n")

    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert finished.returncode == 1
    assert f"{contract} BROKEN" in finished.stdout


def test_only_wire_names_a_mooncake_variable_or_loads_it():
    naming = re.compile(r"\bMC_[A-Z]|MOONCAKE_PROTOCOL|mooncake\.engine")
    files = [file for file in PACKAGE.rglob("*.py") if naming.search(file.read_text())]

    # The settings read those that decide which wire is the default.
    assert [file for file in files if file.parent.name != "mooncake"] == [PACKAGE / "settings.py"]


def test_a_state_changes_only_through_its_table():
    assigning = {
        file.name
        for package in ("protocol", "transfer")
        for file in (PACKAGE / package).glob("*.py")
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, ast.FunctionDef) and function.name != "__init__"
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and node.attr == "state" and type(node.ctx) is ast.Store
    }

    assert assigning == {"states.py"}
