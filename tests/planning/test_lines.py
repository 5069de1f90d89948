import shlex

import pytest

from sgl_disagg_ext.errors import ConfigError, DisaggError
from sgl_disagg_ext.tools.deployments.command import Allowance, Command
from sgl_disagg_ext.tools.deployments.flags import FLAGS, NEIGHBOURS
from sgl_disagg_ext.tools.deployments.line import read_line
from sgl_disagg_ext.tools.planning.lines import read_lines, with_lines
from sgl_disagg_ext.tools.planning.wishes import Server, Wishes
from tests.check.recipes import CHECKPOINTS, published_recipes
from tests.planning.configs import DEEPSEEK, DEEPSEEK_DSA, LLAMA, QWEN, Checkpoint, plan_for
from tests.planning.programs import report_of


def wishes_of(text, environ=None):
    lines = read_lines(shlex.split(text), environ or {})
    return with_lines(Wishes(prefill=Server("prefill"), decode=Server("decode")), lines, ())


@pytest.mark.parametrize(
    "text",
    [
        "org/model",
        "org/model --tp 2",
        "--model org/model",
        "A=1 /opt/venv/bin/python3.12 -m sglang.launch_server --model-path org/model",
        "srun -N 2 sglang serve --model-path=org/model",
        "org/model sglang serve --model-path /models/elsewhere",
    ],
)
def test_the_model_is_found_before_the_line_or_in_it(text):
    assert read_lines(text.split(), {}).model == "org/model"


@pytest.mark.parametrize(
    "flags",
    [
        "--tp-size 8 --attn-dp-size 4 --ep-size 2 --max-total-tokens 8192",
        "--tp 8 --dp 4 --enable-dp-attention --ep 2 --max-total-tokens 8Ki --novel 1 --switch",
        "--tensor-parallel-size=8 --data-parallel-size 4 --enable-dp-attention --expert-par 2 "
        "--max-total-tokens 8.192k",
    ],
)
def test_sglangs_spellings_mean_the_same(flags):
    decode = wishes_of(f"m {flags}").decode

    assert (decode.tp, decode.attn_dp, decode.dp, decode.ep) == (8, 4, 1, 2)
    assert decode.tuning.max_total_tokens == 8192


def test_a_config_file_is_read_and_the_line_prevails(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("tp-size: 4\nep_size: 4\nkv-cache-dtype: auto\n")

    decode = wishes_of(f"m --config {file} --ep-size 2").decode

    assert (decode.tp, decode.ep, decode.tuning.kv_cache_dtype) == (4, 2, None)


def test_one_line_gives_each_side_the_parallelism_that_it_can_have():
    wishes = wishes_of("m --tp 4 --dcp-size 2 --enable-prefill-cp --attn-cp-size 4")

    assert (wishes.prefill.attn_cp, wishes.prefill.dcp) == (4, 1)
    assert (wishes.decode.attn_cp, wishes.decode.dcp) == (1, 2)


def test_one_servers_limits_are_not_lent_to_the_other():
    wishes = wishes_of("m --disaggregation-mode prefill --tp 4 --max-total-tokens 8192")

    assert wishes.prefill.tuning.max_total_tokens == 8192
    assert (wishes.decode.tp, wishes.decode.tuning.max_total_tokens) == (4, None)


def test_each_line_has_its_own_staging():
    lines = "SGL_DISAGG_STAGING_MB=64 --disaggregation-mode decode -- --disaggregation-mode prefill"

    plan = plan_for(LLAMA, line=lines)

    assert (plan.prefill.staging_bytes, plan.decode.staging_bytes) == (256 << 20, 64 << 20)


@pytest.mark.parametrize(
    ("variables", "staging_mb"),
    [
        ("", 256 + 64),
        ("SGL_DISAGG_STAGING_MB=16", 16 + 8),
        ("SGL_DISAGG_TRANSPORT=mapped", 64),
        ("SGL_DISAGG_TRANSPORT=mapped SGL_DISAGG_STAGING_MB=512", 128),
    ],
)
def test_reuse_adds_the_staging_for_pulls_and_reaches_the_other_sides_command(
    variables, staging_mb
):
    line = f"SGL_DISAGG_REUSE=1 SGL_DISAGG_TOKEN=secret {variables} --disaggregation-mode prefill"

    plan = plan_for(LLAMA, line=line)

    assert {plan.prefill.staging_bytes, plan.decode.staging_bytes} == {staging_mb << 20}
    needed = {
        "SGL_DISAGG_REUSE=1",
        "--disaggregation-decode-enable-radix-cache",
        *variables.split(),
    }
    assert needed <= set(plan.decode.launch.command.split())
    assert "secret" not in plan.decode.launch.command
    assert "--decode-policy=cache_aware" in plan.router_command


def test_a_line_can_override_the_config():
    line = shlex.join(["--json-model-override-args", '{"text_config": {"num_key_value_heads": 4}}'])

    assert plan_for(QWEN, line=line, gib=200).decode.costs.token == 10 * 2 * 4 * 256 * 2


@pytest.mark.parametrize(("asked", "size"), [("", 64), ("--page-size 32", 32)])
def test_an_attention_backend_forces_its_page_size(asked, size):
    plan = plan_for(DEEPSEEK, 16, 16, line=f"--attention-backend trtllm_mla {asked}")

    assert plan.storage.page_size == size


def test_one_sides_choice_of_dsa_rows_is_pinned_on_both():
    prefill = "--disaggregation-mode prefill --kv-cache-dtype fp8_e4m3 --nsa-prefill-backend trtllm"

    decode = plan_for(
        DEEPSEEK_DSA, 16, 16, line=f"{prefill} -- --disaggregation-mode decode"
    ).decode

    assert decode.costs.token == 61 * (576 + 132)
    assert "fp8_e4m3 --dsa-decode-backend trtllm" in " ".join(decode.launch.pool_flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model to plan"),
        ("sglang serve --tp 2", "no model to plan"),
        ("a/b c/d", "takes one model, and 'c/d'"),
        ("m --tp 0", "--tp.*'0' is not a whole number from 1 to 512"),
        ("m --tp $TP", "--tp.*'[$]TP' is not filled in"),
        ("m --mem-fraction-static 85", "'85' is not above 0 and up to 1"),
        ("m --dtype int4", "'int4' is not one of"),
        ("m --tp 2 -- --tp 4", "Give one --disaggregation-mode prefill"),
        ("m --enable-hisparse", "does not support HiSparse"),
        ("m --disaggregation-mode prefill --dcp-size 2", "decode context parallelism on prefill"),
        ("m SGL_DISAGG_STAGING_MB=lots --tp 2", "SGL_DISAGG_STAGING_MB"),
        (
            "--model a --disaggregation-mode prefill -- --model b --disaggregation-mode decode",
            "differ in --model-path: a and b",
        ),
    ],
)
def test_a_line_that_cannot_be_planned_names_the_cause(text, message):
    with pytest.raises(DisaggError, match=message):
        wishes_of(text)


@pytest.mark.slow
def test_each_of_sglangs_flags_is_read_as_itself_or_passed_over(zygotes, tmp_path):
    theirs = report_of("sglang_flags", zygotes, tmp_path)

    dynamos = {"disagg_config", "disagg_config_key"}
    assert FLAGS.keys() - {setting for setting, _ in theirs.values()} == dynamos
    assert {f"--{name}" for name in NEIGHBOURS} <= theirs.keys()
    for spelling, (setting, is_switch) in theirs.items():
        words = [spelling] if is_switch else [spelling, "2"]
        line = read_line(Command("", words, {}), Allowance())
        read = {name for name, value in vars(line.flags).items() if value} | line.untold.keys()
        assert read == {setting} & FLAGS.keys()
        # SGLang 1.0 keeps this switch of 0.5 only in order to refuse it, with or without a value.
        if setting in FLAGS.keys() - {"enable_dp_attention"}:
            assert is_switch == (FLAGS[setting].type is None)


@pytest.mark.matrix
def test_every_published_recipe_fits_gpus_as_large_as_a_gb300():
    refused = 0
    for recipe in published_recipes():
        words = []
        for role in ("prefill", "decode"):
            words += ["--", *map("=".join, recipe[role]["env"].items())]
            for flag, value in ({"disaggregation-mode": role} | recipe[role]["flags"]).items():
                if value is not False:
                    words.append(f"--{flag}" if value is True else f"--{flag}={value}")
        checkpoint = Checkpoint(CHECKPOINTS[recipe["family"]])

        try:
            plan = plan_for(checkpoint, gib=270, line=shlex.join(words), input_len=1024)
        except ConfigError:
            refused += 1
            continue

        flags = recipe["decode"]["flags"]
        assert plan.decode.tp == int(flags.get("tp-size") or flags.get("tensor-parallel-size", 1))
        assert plan.decode.concurrency > 0
    # Those that start-up refuses: see tests/plugin/inside_recipes.py.
    assert refused == 2
