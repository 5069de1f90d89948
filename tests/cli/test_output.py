"""What commands print where the locale is ASCII."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from sgl_disagg_ext.cli.output import print_json
from tests.workload.mock_sglang import MockServer, honest_choices

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
# Python's own escapes for the first and the last of these are not JSON's.
TEXT = "é数😀"


def json_of(*arguments):
    command = [sys.executable, "-m", "sgl_disagg_ext.cli", *map(str, arguments), "--json"]
    finished = subprocess.run(command, env=os.environ | ASCII, capture_output=True, timeout=60)
    assert finished.stdout, finished.stderr
    return msgspec.json.decode(finished.stdout)


@pytest.mark.parametrize(
    ("value", "read"),
    [
        ({TEXT: [TEXT, 2**63]}, {TEXT: [TEXT, 2**63]}),
        ([float("nan"), float("-inf"), "NaN"], [None, None, "NaN"]),
        (TEXT.encode().decode("ascii", "surrogateescape"), TEXT),
        ("\ud83d \udcff", "? \ufffd"),
    ],
    ids=["text", "not_finite", "argument", "broken"],
)
def test_json_is_ascii_that_a_strict_parser_reads(capsys, value, read):
    print_json(value)

    assert msgspec.json.decode(capsys.readouterr().out.encode("ascii")) == read


def test_verify_in_an_ascii_locale(tmp_path):
    prompts, saved = tmp_path / f"{TEXT}.jsonl", tmp_path / f"{TEXT}-saved.jsonl"
    prompts.write_text(json.dumps(TEXT))
    flags = ("--prompts", prompts, "--template", TEXT + "{prompt}", "--stop", TEXT)
    with MockServer() as plain, MockServer(model=lambda _, n: honest_choices("", n)) as wrong:
        saving = json_of("verify", "--reference", plain.url, "--save", saved, *flags)
        result = json_of("verify", wrong.url, "--reference", saved)

    assert saving["saved"] == str(saved)
    assert result["first_divergence"]["prompt_excerpt"] == TEXT * 2
    assert result["first_divergence"]["origin"] == f"{TEXT}.jsonl:1"
    assert wrong.bodies[0]["sampling_params"]["stop"] == [TEXT]


def test_loadtest_and_report_in_an_ascii_locale(tmp_path):
    results = tmp_path / f"{TEXT}.jsonl"
    with MockServer() as server:
        load = ("--requests", 2, "--output-len", 2, "--label", TEXT, "--output", results)
        assert json_of("loadtest", server.url, *load)["results"] == str(results)

    assert json_of("report", results)["runs"][0]["label"] == TEXT
