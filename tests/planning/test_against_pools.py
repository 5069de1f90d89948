"""`plan`'s bytes against those of the pools that SGLang builds from the same config and flags."""

import json
from typing import NamedTuple

import pytest

from sgl_disagg_ext.tools.planning.config import ModelError
from tests.planning import configs
from tests.planning.configs import QUANT_FILE, Checkpoint, plan_for
from tests.planning.programs import report_of

pytestmark = pytest.mark.slow

# Whole pages, and longer than Llama 4's chunk. SGLang lists whole pages, where we send tokens.
PROMPT_TOKENS = 8960
# The KV's tokens and the running requests: a first size, and one with more of each.
SIZES = ((1 << 17, 4), (1 << 18, 4), (1 << 17, 8))
MTP = "--speculative-algorithm EAGLE"
CP = "--tp 4 --enable-prefill-cp --cp-strategy interleave"
FP8_DSA = "--kv-cache-dtype fp8_e4m3 --dsa-prefill-backend trtllm --dsa-decode-backend trtllm"
GLM = Checkpoint("zai-org--GLM-5.2")
KIMI_K3 = Checkpoint("moonshotai--Kimi-K3")
NEMOTRON_SUPER = Checkpoint("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8")


class Case(NamedTuple):
    checkpoint: Checkpoint
    line: str = "--tp 2"
    role: str = "decode"
    # The bytes that SGLang lists for a prompt, and that the backend knows not to send.
    surplus: int = 0


FAMILIES = {
    "heads": Case(Checkpoint("nvidia--Llama-3.1-70B-Instruct-FP8"), "--tp 16"),
    "no attention in some blocks": Case(Checkpoint("nvidia--Llama-3_3-Nemotron-Super-49B-v1")),
    "gpt-oss": Case(configs.GPT_OSS),
    "Gemma 4": Case(configs.GEMMA, "--tp 4 --page-size 16"),
    "Llama 4": Case(Checkpoint("meta-llama--Llama-4-Scout-17B-16E-Instruct")),
    "MiMo-V2": Case(Checkpoint("XiaomiMiMo--MiMo-V2-Flash"), "--tp 8"),
    "Inkling": Case(configs.INKLING),
    "MLA": Case(Checkpoint("nvidia--DeepSeek-V3.1-NVFP4")),
    "DSA": Case(Checkpoint("nvidia--GLM-5.2-NVFP4")),
    "DeepSeek-V4": Case(configs.DEEPSEEK_V4),
    "MiniMax-M3": Case(configs.MINIMAX, "--tp 8 --kv-cache-dtype fp8_e4m3"),
    "gated DeltaNet": Case(configs.QWEN, "--tp 4"),
    "Mamba2": Case(configs.NEMOTRON),
    "KDA": Case(KIMI_K3, "--tp 8"),
}
FEATURES = {
    "MTP, MLA": Case(configs.DEEPSEEK, MTP),
    "MTP, DSA": Case(GLM, f"{MTP} {FP8_DSA}"),
    # Only 8 of the 16 rows in each ring of ratio 4 are live.
    "MTP, DeepSeek-V4": Case(configs.DEEPSEEK_V4, MTP, surplus=21 * 8 * 4 * (512 + 128) * 4),
    "MTP, heads": Case(Checkpoint("XiaomiMiMo--MiMo-7B-Base"), f"--tp 2 {MTP}"),
    "MTP, gated DeltaNet": Case(configs.QWEN, f"--tp 2 {MTP}"),
    "MTP, Mamba2": Case(NEMOTRON_SUPER, f"--tp 2 {MTP}"),
    "MTP on a hybrid's prefill": Case(configs.QWEN, f"{MTP} --disable-radix-cache", "prefill"),
    "ReplaySSM": Case(configs.QWEN, f"--tp 2 {MTP} --enable-linear-replayssm-spec"),
    "ReplaySSM, KDA": Case(
        KIMI_K3, "--tp 8 --speculative-algorithm NGRAM --enable-linear-replayssm-spec"
    ),
    "EAGLE3 beside windows": Case(
        configs.GPT_OSS, "--tp 2 --speculative-algorithm EAGLE3 --speculative-draft-model-path {}"
    ),
    "attention DP": Case(configs.GEMMA, "--tp 4 --attn-dp-size 2"),
    "DCP, heads": Case(configs.QWEN_MOE, "--tp 8 --dcp-size 2"),
    "DCP, MLA with MTP": Case(configs.DEEPSEEK, f"--tp 4 --dcp-size 4 {MTP}"),
    # SGLang lists two of the draft's index pages as one, for each page.
    "DCP, DSA with MTP": Case(GLM, f"--tp 4 --dcp-size 2 {MTP}", surplus=PROMPT_TOKENS * 132),
    "DCP, KDA": Case(KIMI_K3, "--tp 8 --dcp-size 4"),
    "prefill CP": Case(configs.QWEN_MOE, f"{CP} --attn-cp-size 2", "prefill"),
    "KV sharding": Case(configs.DEEPSEEK, "--tp 4 --enable-kv-cache-sharding", "prefill"),
    "the layer split": Case(
        configs.DEEPSEEK_DSA, f"{CP} --enable-dsa-cache-layer-split", "prefill"
    ),
    "windows on prefill": Case(configs.GEMMA, "--tp 2", "prefill"),
    "windows on prefill, no cache": Case(configs.GEMMA, "--disable-radix-cache", "prefill"),
    "DeepSeek-V4 on prefill": Case(configs.DEEPSEEK_V4, CP, "prefill"),
    "FP4, heads": Case(configs.LLAMA, "--tp 2 --kv-cache-dtype fp4_e4m3_block16 --page-size 64"),
    # SGLang lists a byte for each value, and no scales.
    "FP4, MLA": Case(
        configs.DEEPSEEK,
        "--kv-cache-dtype fp4_mx_block16",
        surplus=PROMPT_TOKENS * 61 * (576 - 288 - 36),
    ),
    "MXFP8": Case(configs.GEMMA, "--tp 2 --kv-cache-dtype mxfp8 --page-size 128"),
    "scattered convolutions": Case(configs.INKLING, "--tp 2 --enable-scattered-sconv"),
}


def is_v4(case):
    return "DeepSeek-V4" in case.checkpoint.name


def plans_of(case, draft):
    # DeepSeek-V4 moves whole pages anyway, and sends one of its states only after a part of one.
    tokens = PROMPT_TOKENS + 200 * is_v4(case)
    groups = 2 if "--attn-dp-size" in case.line else 1
    line = f"{case.line.format(draft)} --context-length 16384 --disaggregation-decode-extra-slots 2"
    line += " --swa-full-tokens-ratio 0.5 --chunked-prefill-size 4096"
    limits = (f"--max-total-tokens {kv} --max-running-requests {n * groups}" for kv, n in SIZES)
    return [
        plan_for(case.checkpoint, gib=16384, input_len=tokens, line=f"{line} {each}")
        for each in limits
    ]


def save_for_sglang(checkpoint, folder):
    """Mends the few public configs that SGLang cannot load as they stand."""
    folder.mkdir()
    files = checkpoint.files()
    if files["config.json"].get("model_type") == "deepseek_ref":
        files["config.json"]["model_type"] = "deepseek_v4"
    if QUANT_FILE in files:
        stated = files[QUANT_FILE]["quantization"]
        stated |= {"group_size": 16, "exclude_modules": []} | stated
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return str(folder)


def words_of(case, plan, folder):
    flags = list(getattr(plan, case.role).launch.sizing_flags)
    if "--kv-cache-dtype" in flags and "--kv-cache-dtype" not in case.line and not is_v4(case):
        # SGLang is left to read the cache's dtype from the checkpoint.
        at = flags.index("--kv-cache-dtype")
        del flags[at : at + 2]
    return ["--model-path", folder, "--disaggregation-mode", case.role, *flags]


def measure(cases, zygotes, directory):
    """For each case, its plans and SGLang's figures. Either is None if that one refuses."""
    draft = configs.EAGLE3.save(directory / "draft")
    plans, commands = {}, {}
    for number, (name, case) in enumerate(cases.items()):
        folder = save_for_sglang(case.checkpoint, directory / str(number))
        try:
            plans[name] = plans_of(case, draft)
        except ModelError:
            plans[name], commands[name] = None, [[["--model-path", folder], 0]]
            continue
        commands[name] = [[words_of(case, plan, folder), 0] for plan in plans[name]]
        commands[name][0][1] = plans[name][0].input_len if case.role == "decode" else 0
    (asked := directory / "cases.json").write_text(json.dumps(commands))
    report = report_of("sglang_pools", zygotes, directory, asked)
    return {name: (plans[name], report[name]) for name in cases}


def planned_bytes(pools):
    return pools.kv_bytes + pools.window_bytes + pools.mamba_bytes + pools.other_bytes


def assert_equal(case, plans, measured):
    pools = [getattr(plan, case.role).pools for plan in plans]
    planned, allocated = list(map(planned_bytes, pools)), [each["allocated"] for each in measured]

    assert [each.window_tokens for each in pools] == [each["window_tokens"] for each in measured]
    assert planned[1] - planned[0] == allocated[1] - allocated[0] > 0, "for more tokens"
    assert planned[2] - planned[0] == allocated[2] - allocated[0], "for more requests"
    # SGLang pads each pool with a page.
    assert planned[0] == pytest.approx(allocated[0], rel=0.02)
    if case.role == "decode":
        sent = sum(route.bytes for route in plans[0].transfer.routes if route.decode_rank == 0)
        assert sent + case.surplus == measured[0]["listed"], "for a prompt"


@pytest.fixture(scope="module")
def families(zygotes, tmp_path_factory):
    return measure(FAMILIES, zygotes, tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def features(zygotes, tmp_path_factory):
    return measure(FEATURES, zygotes, tmp_path_factory.mktemp("features"))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_token_a_request_and_a_prompt_take_what_they_take_in_sglang(families, name):
    assert_equal(FAMILIES[name], *families[name])


@pytest.mark.matrix
@pytest.mark.parametrize("name", FEATURES)
def test_so_they_do_with_drafts_parallelism_and_scaled_kv(features, name):
    assert_equal(FEATURES[name], *features[name])


@pytest.mark.matrix
def test_every_public_config_is_planned_exactly_unless_sglang_lacks_its_model(zygotes, tmp_path):
    cases = {checkpoint.name: Case(checkpoint) for checkpoint in configs.all_checkpoints()}

    for name, (plans, measured) in measure(cases, zygotes, tmp_path).items():
        assert (plans is None) == (measured is None), name
        if plans:
            assert_equal(cases[name], plans, measured)
