"""The commands that `plan` prints, as a shell runs them and as `check` reads them."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.tools.check.verdict import judge
from sgl_disagg_ext.tools.planning.lines import read_lines

pytestmark = pytest.mark.usefixtures("model")


def plan(*words):
    result = CliRunner().invoke(app, ["plan", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def started(tmp_path):
    """Runs the printed commands in sh. Gives the arguments of prefill, decode and the router."""
    for name in ("sglang", "smg"):
        program = f"#!{sys.executable} -IS\nimport json, sys\nprint(json.dumps(sys.argv[2:]))\n"
        (tmp_path / name).write_text(program)
        (tmp_path / name).chmod(0o755)

    def run(shown, **variables):
        script = shown[shown.index("# Prefill") :]
        environ = {"PATH": str(tmp_path), **variables}
        output = subprocess.check_output(["/bin/sh", "-ec", script], env=environ, timeout=60)
        return [json.loads(each) for each in output.splitlines()]

    return run


def value(words, flag):
    return words[words.index(flag) + 1] if flag in words else None


@pytest.mark.parametrize("name", ["a\tb", "a\xa0b", "it's $(a) \x1b[0m%s\\", "a\nb\r", "模型"])
def test_an_odd_path_reaches_the_server_whole(tmp_path, started, name):
    folder = (tmp_path / "m").rename(tmp_path / name)

    prefill, decode, _ = started(plan(folder))

    assert value(prefill, "--model-path") == value(decode, "--model-path") == str(folder)


def test_servers_that_fit_one_node_share_it(started):
    shown = plan("./m", "--prefill-tp", 4, "--decode-tp", 4)

    prefill, decode, _ = started(shown)

    assert (value(prefill, "--base-gpu-id"), value(decode, "--base-gpu-id")) == (None, "4")


@pytest.mark.parametrize(
    "words",
    [
        "./m --prefill-tp 4 --decode-tp 16 --gpus-per-node 4",
        "./m --prefill-tp 4 --decode-tp 16 --gpu-memory 186",
        "./m --prefill-tp 4 -- --tp 16 --nnodes 4",
    ],
)
def test_on_nodes_of_four_gpus_each_node_gets_a_command_that_fits(started, words):
    shown = plan(*words.split())

    prefill, decode, router = started(shown, PREFILL_HOST="p", DECODE_HOST="d", NODE_RANK="3")

    assert (value(prefill, "--host"), value(prefill, "--nnodes")) == ("p", None)
    flags = ("--nnodes", "--node-rank", "--dist-init-addr", "--base-gpu-id")
    assert [value(decode, flag) for flag in flags] == ["4", "3", "d:20000", None]
    assert {"http://p:30000", "http://d:30001"} < {*router}
    with pytest.raises(subprocess.CalledProcessError):
        started(shown)


@pytest.mark.parametrize("program", ["sglang serve", "python -m dynamo.sglang"])
@pytest.mark.parametrize("backend", ["", "--disaggregation-transfer-backend nixl"])
def test_a_whole_line_with_the_printed_ending_loads_this_backend_as_planned(program, backend):
    lines = [
        f"{program} --model-path ./m --tp 2 --disaggregation-mode {role} {backend}".split()
        for role in ("prefill", "decode")
    ]
    shown = plan("--decode-tp", 4, "--dtype", "float16", "--", *lines[0], "--", *lines[1])

    words = []
    endings = re.findall(r"# \w+: end your line with these(?:, and set (.*))?\n(.*)", shown)
    for line, (variables, ending) in zip(lines, endings, strict=True):
        words += ["--", *variables.split(), *line, *shlex.split(ending)]

    verdict = judge(words, {})
    assert (verdict.verdict, verdict.changes) == ("accepted", [])
    sides = read_lines(words, {}).of.values()
    assert [(s.flags.tp_size, s.flags.dtype) for s in sides] == [(2, "float16"), (4, "float16")]


def test_a_flag_that_decode_refuses_is_not_lent_to_it(started):
    shown = plan("./m", "--", "--mamba-radix-cache-strategy", "extra_buffer")

    prefill, decode, _ = started(shown)

    assert "extra_buffer" in prefill
    assert judge([*prefill, "--", *decode], {}).verdict == "accepted"
