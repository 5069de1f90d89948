"""`sgl-disagg check`, on launch lines of our own and on published recipes."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.check.verdict import judge
from tests.workload.commands import public_data

CHECKPOINTS = {
    "dsr1": "deepseek-ai--DeepSeek-R1",
    "dsv4": "deepseek-ai--DeepSeek-V4-Pro",
    "glm5": "zai-org--GLM-5",
    "qwen3": "Qwen--Qwen3-32B",
    "qwen3.5": "Qwen--Qwen3.5-397B-A17B",
}


@pytest.fixture
def check(tmp_path):
    def run(line, config=None, *options):
        (tmp_path / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
        words = [*line.split(), "--model-path", str(tmp_path)]
        return CliRunner().invoke(app, ["check", *options, "--", *words])

    return run


@pytest.mark.parametrize(
    ("variable", "role", "refusal"),
    [
        ("PYTORCH_ALLOC_CONF=expandable_segments:True", "decode", "expandable segments"),
        ("PYTORCH_ALLOC_CONF=expandable_segments:True", "prefill", None),
        ("SGL_DISAGG_PATH=packed", "prefill", "needs staging"),
        ("MC_FORCE_TCP=0", "decode", None),
    ],
)
def test_the_mapped_wire_has_rules_of_its_own(check, variable, role, refusal):
    result = check(f"SGL_DISAGG_TRANSPORT=mapped {variable} serve --disaggregation-mode {role}")

    assert result.exit_code == (1 if refusal else 0)
    assert refusal is None or refusal in " ".join(result.output.split())


def test_a_whole_command_with_flags_of_any_release_is_accepted(check):
    result = check(
        "SGLANG_DISAGG_STAGING_BUFFER=1 python3 -m dynamo.sglang --tp 8 --no-such-flag 1 -2 "
        "--speculative-algo=EAGLE --disaggregation-mode decode --attn-cp-size 1 --help"
    )

    assert result.exit_code == 0
    assert "SGLANG_DISAGG_STAGING_BUFFER only tunes the built-in backend" in result.output
    assert "Set SGL_DISAGG_REPLACE_MOONCAKE=1" in result.output


def test_every_refusal_is_listed_with_its_remedy(check):
    line = "SGL_DISAGG_PATH=fast SGLANG_RUST_SERVER=True --use-ray --speculative-algo STANDALONE"

    result = check(line, {"text_config": {"indexer_n_heads": 4}}, "--json")

    refusals = json.loads(result.stdout)["refusals"]
    causes = ["--use-ray", "STANDALONE", "SGLANG_RUST_SERVER", "QSA", "SGL_DISAGG_PATH"]
    assert result.exit_code == 1
    assert all(cause in each["problem"] for cause, each in zip(causes, refusals, strict=True))
    assert all(each["remedy"] for each in refusals)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--disaggregation-mode prefill --decode-context-parallel-size 2", "--dcp-size 2"),
        ("--disaggregation-mode decode --enable-nsa-prefill-context-parallel", "prefill-cp"),
        ("--disaggregation-mode decode --mamba-scheduler-strategy extra_buffer", "radix cache"),
    ],
)
def test_another_spelling_is_refused_like_the_flag(check, line, cause):
    result = check(line)

    assert (result.exit_code, cause in result.output) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_in_a_config_file_count_and_the_command_overrides_them(check, tmp_path, encoding):
    text = "dcp-size: 4\r\nenable_hisparse: true\r\nuse-ray: false\r\ncuda-graph-bs: [1, 2]\r\n"
    (file := tmp_path / "server.yaml").write_text(text, encoding)

    result = check(f"--config {file} --dcp-size 1 --disaggregation-mode prefill", None, "--json")

    (refusal,) = json.loads(result.stdout)["refusals"]
    assert "HiSparse" in refusal["problem"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--tp 2", "no --model-path"),
        ("--model-path /no/such/folder", "not a file, a folder"),
        ("--dcp-size many", "--dcp-size.*many"),
        ("--config /no/such/file.yaml", "file.yaml"),
    ],
)
def test_a_line_that_cannot_be_read_names_the_cause(line, cause):
    with pytest.raises(DisaggError, match=cause):
        judge(line.split(), {})


def test_it_imports_neither_sglang_nor_torch():
    code = "import sys, sgl_disagg_ext.cli.check; assert not {'sglang', 'torch'} & {*sys.modules}"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def refusals_of(recipe):
    model = public_data("model-configs") / CHECKPOINTS[recipe["family"]]
    for role in ("prefill", "decode"):
        side = recipe[role]
        words = ["--model-path", str(model), "--disaggregation-mode", role]
        for flag, value in side["flags"].items():
            if value is not False:
                words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        yield from (each.problem for each in judge(words, side["env"]).refusals)


def test_98_percent_of_published_recipes_are_accepted():
    recipes = map(json.loads, public_data("pd-recipes.jsonl").read_text().splitlines())

    outcomes = Counter(tuple(refusals_of(recipe)) for recipe in recipes)

    assert outcomes[()] >= 0.98 * outcomes.total(), outcomes
