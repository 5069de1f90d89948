"""What `sgl-disagg check` says of a deployment. `tests/check/` tests how it reads one."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from tests.check.conftest import model  # noqa: F401

pytestmark = pytest.mark.usefixtures("model")

MOONCAKE_IPC = "MC_INTRANODE_NVLINK=1 SGL_DISAGG_TRANSPORT=mooncake"


def run(*words):
    return CliRunner().invoke(app, ["check", *words], catch_exceptions=False)


def line(role, more="", program="sglang serve"):
    """The words of `more` that are assignments go before the program."""
    words = shlex.split(more)
    variables = [word for word in words if re.match(r"\w+=", word)]
    flags = [word for word in words if word not in variables]
    return [*variables, *program.split(), "--model", "./m", "--disaggregation-mode", role, *flags]


def verdict_on(*lines):
    result = run("--json", *(word for each in lines for word in ("--", *each)))
    verdict = json.loads(result.stdout)
    assert result.exit_code == ["accepted", "refused", "could not tell"].index(verdict["verdict"])
    return verdict


def text_of(findings):
    return " | ".join(f"{each['problem']}. {each['remedy']}" for each in findings)


@pytest.mark.parametrize(
    ("role", "more", "refusal"),
    [
        ("prefill", "--decode-context-parallel-size 2", "--dcp-size 2"),
        ("decode", "--enable-nsa-prefill-context-parallel", "prefill-cp"),
        ("decode", "--mamba-scheduler-strategy extra_buffer", "radix cache"),
        ("decode", "MC_FORCE_MNNVL=1", "custom pool"),
        ("prefill", "SGL_DISAGG_REUSE=1", "needs SGL_DISAGG_TOKEN"),
        ("prefill", "SGL_DISAGG_REUSE=1 SGL_DISAGG_TOKEN=$SECRET", None),
        ("prefill", "SGL_DISAGG_REUSE=1 SGL_DISAGG_TOKEN=t --pp 2", "a pipeline (--pp-size 2)"),
        ("prefill", "SGL_DISAGG_REUSE=1 SGL_DISAGG_TOKEN=t MC_FORCE_MNNVL=1", "custom pool"),
        ("decode", "SGL_DISAGG_REUSE=1 SGL_DISAGG_TOKEN=t", "needs decode's radix cache"),
        ("prefill", "MC_FORCE_MNNVL=1", None),
        ("decode", "MC_FORCE_MNNVL=1 SGLANG_MOONCAKE_CUSTOM_MEM_POOL=True", None),
        ("decode", "MC_FORCE_MNNVL=1 SGL_DISAGG_TRANSPORT=tcp", None),
        ("prefill", f"{MOONCAKE_IPC} PYTORCH_ALLOC_CONF=expandable_segments:True", "IPC"),
        ("decode", "MC_TCP_PROTO=1", "before they have landed"),
        ("decode", "SGL_DISAGG_TRANSPORT=rdma --disaggregation-transfer-b mooncake_tcp", "contra"),
        ("decode", "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE=1e5", "not a whole number"),
        ("decode", "SGL_DISAGG_TRANSPORT=mapped PYTORCH_ALLOC_CONF=expandable_segments:True", "ex"),
        (
            "prefill",
            "SGL_DISAGG_TRANSPORT=mapped PYTORCH_ALLOC_CONF=expandable_segments:True",
            None,
        ),
        ("prefill", "SGL_DISAGG_TRANSPORT=mapped SGL_DISAGG_PATH=packed", "needs staging"),
        ("decode", "SGL_DISAGG_TRANSPORT=mapped MC_FORCE_TCP=0", None),
        ("decode", "--no-such-flag 1 -2 --speculative-algo=EAGLE --attn-cp-size 1 --help", None),
    ],
)
def test_one_server(role, more, refusal):
    verdict = verdict_on(line(role, more))

    assert verdict["verdict"] == ("refused" if refusal else "accepted")
    assert (refusal or "") in text_of(verdict["refusals"])
    assert f"Only {role} was given, so the two sides were not compared." in verdict["notes"]


def test_every_refusal_is_listed_with_its_remedy(model):  # noqa: F811
    model(text_config={"indexer_n_heads": 4})
    more = "SGL_DISAGG_PATH=fast SGLANG_RUST_SERVER=True --use-ray --speculative-algo STANDALONE"

    refusals = verdict_on(line("decode", more))["refusals"]

    causes = ["--use-ray.*STANDALONE", "SGLANG_RUST_SERVER", "SGL_DISAGG_PATH", "QSA"]
    assert all(re.search(c, each["problem"]) for c, each in zip(causes, refusals, strict=True))
    assert all(each["remedy"] for each in refusals)


@pytest.mark.parametrize(
    ("prefill", "decode", "refusal"),
    [
        ("--tp 4 --pp 2 --page-size 16", "--tp 2 --kv-cache-dtype bf16", None),
        ("SGL_DISAGG_TRANSPORT=tcp", "MC_FORCE_TCP=1", None),
        ("SGL_DISAGG_TRANSPORT=tcp", "", "prefill has tcp, decode has rdma"),
        ("MC_INTRANODE_NVLINK=1", "SGL_DISAGG_TRANSPORT=mapped", None),
        (MOONCAKE_IPC, "MC_INTRANODE_NVLINK=1", "prefill has nvlink_intra, decode has mapped"),
        ("SGL_DISAGG_TOKEN=secret", "", "SGL_DISAGG_TOKEN differs"),
        ("--pp 4", "--pp 2", "prefill has PP 4, decode has PP 2"),
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype differs"),
        ("--kv-cache-dtype fp8_e4m3", "", "the dtype of kv"),
        ("--dtype float16", "", "the dtype of kv"),
        ("--enable-kv-cache-sharding", "--tp 2 --dcp-size 2", "cannot feed --dcp-size"),
    ],
)
def test_two_servers_get_one_verdict(prefill, decode, refusal):
    verdict = verdict_on(line("prefill", prefill), line("decode", decode))

    assert verdict["verdict"] == ("refused" if refusal else "accepted")
    assert (refusal or "") in text_of(verdict["refusals"])
    assert all(each["servers"] == ["prefill", "decode"] for each in verdict["refusals"])
    assert "secret" not in json.dumps(verdict)


def test_sides_that_differ_on_a_model_that_plan_does_not_know_are_a_doubt(model):  # noqa: F811
    model(architectures=["NovelForCausalLM"])

    assert verdict_on(line("prefill", "--tp 2"), line("decode"))["verdict"] == "accepted"
    doubts = verdict_on(line("prefill", "--page-size 16"), line("decode"))["doubts"]
    assert "may differ in --page-size" in text_of(doubts)


def test_sides_are_not_refused_for_a_difference_that_an_unread_file_may_settle():
    decode = line("decode", "--config /etc/pod/decode.yaml")

    assert verdict_on(line("prefill", "--dtype float16"), decode)["verdict"] == "could not tell"


def test_a_pods_line_is_judged_without_its_model():
    pod = "python3 -m sglang.launch_server --model-path /models/absent --disaggregation-mode decode"

    clean, refused = (run("--", "sh", "-c", pod + more) for more in ("", " --enable-hisparse"))

    assert (clean.exit_code, refused.exit_code) == (2, 1)
    assert "The model is out of reach: '/models/absent'" in clean.stdout
    assert clean.stdout.endswith("Nothing that check could judge is refused.\n")
    assert "Refused: mooncake_ext does not support HiSparse" in refused.stdout
    assert run("--model", "./m", "--", "sh", "-c", pod).exit_code == 0


def test_a_line_that_cannot_be_read_is_not_a_refusal():
    verdict = verdict_on(line("decode", "--hisparse"))

    assert verdict["verdict"] == "could not tell"
    assert text_of(verdict["doubts"]).endswith("Write --enable-hisparse.")


@pytest.mark.parametrize("program", ["sglang serve", "python -m dynamo.sglang"])
@pytest.mark.parametrize("backend", [None, "mooncake_tcp", "nixl", "mooncake_ext", "nixl_ext"])
def test_the_printed_change_is_all_that_a_switch_needs(program, backend):
    flag = "--disaggregation-transfer-backend"
    named = f"{flag} {backend}" if backend else ""
    before = verdict_on(line("decode", named, program))

    steps = re.findall(rf"{flag} \w+|\w+=1", text_of(before["changes"] + before["refusals"]))
    words = line("decode", " ".join([named, *steps]), program)

    after = verdict_on(words)
    assert (after["verdict"], after["changes"]) == ("accepted", [])
    if words[-1].endswith("_ext"):
        assert "dynamo" not in program
    elif "nixl" in named:
        assert (words[0], words[-1]) == ("SGL_DISAGG_REPLACE_NIXL=1", "nixl")
    else:
        assert words[0] == "SGL_DISAGG_REPLACE_MOONCAKE=1"


@pytest.mark.parametrize(
    ("config", "more", "hazard"),
    [
        ({}, "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE=100000", "5.8 days for a frozen peer"),
        ({}, "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL=600", "20.0 minutes"),
        ({}, "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE=6", None),
        ({}, "SGLANG_DISAGGREGATION_WAITING_TIMEOUT=100000", "27.8 hours"),
        ({}, "--max-mamba-cache-size 64", None),
        (
            {"architectures": ["NovelHybrid"]},
            "--max-mamba-cache-size 64 --max-running-requests 256",
            "at most 64 requests at once, not the 256",
        ),
        ({"architectures": ["DeepseekV4ForCausalLM"], "index_topk": 8}, "", "with DeepSeek-V4"),
        ({"text_config": {"index_topk": 8}}, "", "sparse attention"),
        ({"kv_lora_rank": 8}, "--tp 2 --dcp-size 2", "--dcp-size beside MLA"),
        ({}, "--tp 2 --dcp-size 2", None),
        ({}, "--kv-cache-dtype nvfp4", "with --kv-cache-dtype nvfp4"),
        ({}, "--device cuda", "on GPUs (transport: rdma)"),
    ],
)
def test_a_hazard_is_named_and_does_not_refuse(model, config, more, hazard):  # noqa: F811
    model(**config)

    verdict = verdict_on(line("decode", f"--device cpu {more}"))

    assert (verdict["verdict"], len(verdict["hazards"])) == ("accepted", bool(hazard))
    assert (hazard or "") in text_of(verdict["hazards"])


def test_it_reads_standard_input_and_needs_neither_sglang_nor_torch():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'sglang', 'mooncake'])); "
        "from sgl_disagg_ext.cli.main import main; main()"
    )
    script = shlex.join(line("decode", "SGLANG_DISAGG_STAGING_BUFFER=1"))

    shown = subprocess.check_output(
        [sys.executable, "-c", program, "check", "-"], input=script, text=True, timeout=60
    )

    assert "SGLANG_DISAGG_STAGING_BUFFER only tunes the built-in backend" in shown
    assert shown.endswith("Accepted, once it is changed to load this backend.\n")
