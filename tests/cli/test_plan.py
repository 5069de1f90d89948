import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.errors import DisaggError
from tests.planning.configs import DEEPSEEK_V4, EAGLE3, LLAMA, QWEN, Checkpoint


def run(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def planned(*arguments):
    return json.loads(run("--json", *arguments).stdout)


def test_the_tables_show_routes_pools_limit_and_warnings(tmp_path):
    result = run(QWEN.save(tmp_path), "--prefill-tp", 4, "--decode-tp", 4)

    text = " ".join(result.stdout.split())
    assert result.exit_code == 0
    assert "3 3 KV head 1" in text
    assert "state heads 24–31" in text
    assert "A request sends 221.4 MiB: KV 160.0 MiB, Mamba state 61.4 MiB." in text
    for words in ("Mamba pool ~", "Limited by Mamba state KV cache", "estimate", "2 decode ranks"):
        assert words in text


@pytest.mark.parametrize("in_the_line", [False, True])
def test_the_mapped_wire_gives_the_stagings_memory_to_the_pools(tmp_path, monkeypatch, in_the_line):
    words = ["--model-path", LLAMA.save(tmp_path)] if in_the_line else [LLAMA.save(tmp_path)]
    usual = planned("--", *words)
    if in_the_line:
        words = ["SGL_DISAGG_TRANSPORT=mapped", "sglang", "serve", *words]
    else:
        monkeypatch.setenv("SGL_DISAGG_TRANSPORT", "mapped")

    mapped = planned("--", *words)

    for role in ("prefill", "decode"):
        assert mapped[role]["staging_bytes"] == 0 < usual[role]["staging_bytes"]
        assert mapped[role]["launch"]["environment"] == {"SGL_DISAGG_TRANSPORT": "mapped"}
        assert mapped[role]["pools"]["kv_tokens"] > usual[role]["pools"]["kv_tokens"]


@pytest.mark.parametrize("in_the_line", [False, True])
def test_a_new_command_stays_on_nixl(tmp_path, monkeypatch, in_the_line):
    words = ["--model-path", LLAMA.save(tmp_path)]
    if in_the_line:
        words += ["--disaggregation-transfer-backend", "nixl"]
    else:
        monkeypatch.setenv("SGL_DISAGG_TRANSPORT", "nixl")

    plan = planned("--", *words)

    for role in ("prefill", "decode"):
        assert "--disaggregation-transfer-backend nixl_ext" in plan[role]["launch"]["command"]


def test_a_pasted_command_keeps_an_awkward_path_whole(tmp_path):
    folder = LLAMA.save(tmp_path / "it's $(my) [bold]model; ok")

    lines = run(folder, "--decode-host", "::1", "--kv-cache-dtype", "fp8_e4m3").stdout.splitlines()

    words = shlex.split(lines[lines.index("# Decode") + 1])
    assert words[:5] == [
        "SGL_DISAGG_STAGING_MB=1024",
        "sglang",
        "serve",
        "--model-path",
        str(folder),
    ]
    assert words[words.index("--kv-cache-dtype") + 1] == "fp8_e4m3"
    assert "http://[::1]:30001" in shlex.split(lines[-1])


def test_json_needs_neither_torch_nor_sglang(tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'sglang', 'transformers', "
        "'mooncake', 'huggingface_hub'])); from sgl_disagg_ext.cli.main import main; main()"
    )
    arguments = ["plan", LLAMA.save(tmp_path), "--input-len", "8", "--json"]

    output = subprocess.check_output([sys.executable, "-c", program, *arguments], timeout=60)

    assert json.loads(output)["transfer"]["bytes_per_request"] == 1 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu-memory", "nan"], "--gpu-memory is in GiB"),
        (["--gpu-memory", "81920"], "--gpu-memory is in GiB"),
        (["--weights", "-1"], "--weights is in GiB"),
        (["--mem-fraction-static", "85"], "between 0 and 1"),
        (["--prefill-host", "node:30000"], "without a port"),
        (["--revision", "v2"], "is a local path"),
        (["--prefill-tp", "5"], "cannot run with --prefill-tp 5"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    with pytest.raises(DisaggError, match=message):
        run(LLAMA.save(tmp_path), *arguments)


def test_a_4_bit_checkpoint_with_an_fp8_cache_fits_and_sends_half(tmp_path):
    folder = Checkpoint("nvidia--Qwen3-235B-A22B-NVFP4").save(tmp_path)

    plan = planned(folder, "--prefill-tp", 4, "--decode-tp", 4, "--input-len", 1)

    assert plan["weights"]["formats"] == ["NVFP4", "bfloat16"]
    assert plan["transfer"]["bytes_per_request"] == 94 * 2 * 4 * 128


def test_two_launch_lines_give_the_flags_to_add_to_each(tmp_path):
    common = f"python -m dynamo.sglang --model-path {DEEPSEEK_V4.save(tmp_path)} --port 1"
    prefill = f"{common} --disaggregation-mode prefill --tp 4 --mem-fraction-static 0.9"
    decode = f"{common} --disaggregation-mode decode --tp 8 --dp 8 --enable-dp-attention --ep 8"

    text = run("--", *prefill.split(), "--", *decode.split()).stdout

    assert "GPUs 4 8, in 8 DP groups, EP 8" in " ".join(text.split())
    *_, first, to_prefill, second, to_decode = text.splitlines()
    assert first.startswith("# Prefill: end your line") and second.startswith("# Decode: end")
    assert "--mem-fraction-static 0.9 " in to_prefill and "--mem-fraction-static 0.85" in to_decode
    assert "--tp-size" not in to_prefill + to_decode


def test_an_option_prevails_over_a_line_even_at_its_default(tmp_path):
    line = ["--model-path", LLAMA.save(tmp_path), "--tp", 4, "--page-size", 16]

    plan = planned("--decode-tp", 1, "--page-size", 32, "--", *line)

    assert (plan["prefill"]["tp"], plan["decode"]["tp"], plan["storage"]["page_size"]) == (4, 1, 32)


def test_a_local_config_can_stand_for_a_lines_model(tmp_path):
    plan = planned(LLAMA.save(tmp_path), "--", "sglang", "serve", "--model-path", "/models/llama")

    assert "--model-path /models/llama " in plan["decode"]["launch"]["command"]


def test_an_eagle_draft_adds_its_layer_and_its_weights(tmp_path):
    model, draft = LLAMA.save(tmp_path / "model"), EAGLE3.save(tmp_path / "draft")
    line = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", draft]

    plain, drafted = (planned(model, "--input-len", 1, "--", *flags) for flags in ([], line))

    assert drafted["transfer"]["bytes_per_request"] == 33 * 2 * 8 * 128 * 2
    layer, inputs, head = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336, 3 * 4096**2, 32000 * 4096
    more = drafted["decode"]["weight_bytes"] - plain["decode"]["weight_bytes"]
    assert more == 2 * (layer + inputs + head)


# Llama 3.1 8B has 128 KiB a token, so 8,192 tokens take a second at this many Gbit/s.
A_GIB_A_SECOND = ("--link-gbps", 2**33 / 1e9)


@pytest.mark.parametrize(
    ("flags", "wire", "usual", "layerwise"),
    [
        (("--input-len", 8192), 1, 1, 1 / 16),
        # The first of two chunks travels during the second.
        (("--input-len", 16384), 2, 1, 1 / 16),
        # A prefill of a quarter of a second can hide no more than itself, less its first step.
        (("--input-len", 8192, "--prefill-speed", 32768), 1, 1, 1 - 15 / 64),
        (("--input-len", 8192, "--prefill-tp", 2, "--decode-tp", 4), 1 / 2, 1 / 2, 1 / 32),
        (("--input-len", 16), 1 / 512, 1 / 512, 1 / 512),
    ],
)
def test_the_wait_after_the_prefill_with_and_without_layerwise(
    tmp_path, flags, wire, usual, layerwise
):
    found = planned(LLAMA.save(tmp_path), *A_GIB_A_SECOND, *flags)["overlap"]

    times = [found[f"{name}_seconds"] for name in ("wire", "wait", "layerwise_wait")]
    assert times == pytest.approx([wire, usual, layerwise])


def test_the_plan_says_what_layerwise_would_save_or_why_nothing(tmp_path):
    dense = run(LLAMA.save(tmp_path / "a"), *A_GIB_A_SECOND).stdout
    compressed = run(DEEPSEEK_V4.save(tmp_path / "b"), "--gpu-memory", 1500, *A_GIB_A_SECOND).stdout

    assert "would save ~468.8 ms of that" in " ".join(dense.split())
    assert "does not cover this kind of KV pool" in " ".join(compressed.split())
    with pytest.raises(DisaggError, match="--link-gbps must be"):
        run(tmp_path / "a", "--link-gbps", "nan")
