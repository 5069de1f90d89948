import re

import pytest

from sgl_disagg_ext.tools.planning.config import ModelError
from tests.planning.configs import (
    DEEPSEEK,
    DEEPSEEK_DSA,
    DEEPSEEK_V4,
    GEMMA,
    LLAMA,
    NEMOTRON,
    QWEN,
    Checkpoint,
    plan_for,
)

SMALL = {"weights_gib": 1}
NAS = Checkpoint("nvidia--Llama-3_3-Nemotron-Super-49B-v1")
MTP = "--speculative-algorithm EAGLE"


@pytest.mark.parametrize(
    ("config", "decode_tp", "message"),
    [
        (LLAMA, 3, "32 attention heads .* can have: 1, 2, 4, 8, 16, 32[.]$"),
        (LLAMA | {"num_attention_heads": 48}, 6, "8 KV heads do not divide among 6"),
        (LLAMA | {"intermediate_size": 14338}, 4, "14,338 MLP channels"),
        (NEMOTRON, 16, "8 Mamba2 groups .* can have: 1, 2, 4, 8[.]$"),
        (QWEN | {"linear_num_key_heads": 4}, 8, "4 gated DeltaNet key heads"),
    ],
)
def test_a_tp_size_that_the_model_cannot_have(config, decode_tp, message):
    with pytest.raises(ModelError, match=f"--decode-tp {decode_tp}: its {message}"):
        plan_for(config, 1, decode_tp, **SMALL)


def test_attention_dp_allows_more_ranks_than_heads():
    assert plan_for(NEMOTRON, 1, 16, decode_dp=2).decode.attn_dp == 2
    with pytest.raises(ModelError, match="--decode-attn-dp 3 must divide --decode-tp 16"):
        plan_for(NEMOTRON, 1, 16, decode_dp=3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"architectures": ["NovelForCausalLM"]}, "'NovelForCausalLM', and does not guess"),
        (LLAMA | {"architectures": None}, "architectures is missing"),
        (LLAMA | {"architectures": "LlamaForCausalLM"}, "architectures must be a list"),
        (LLAMA | {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads must be a whole number"),
        (LLAMA | {"num_key_value_heads": "8"}, "num_key_value_heads must be .*, not '8'"),
        (LLAMA | {"num_key_value_heads": True}, "num_key_value_heads must be"),
        (LLAMA | {"head_dim": float("nan")}, "head_dim must be"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers must be .* to 1,024"),
        (LLAMA | {"torch_dtype": "int3"}, "the dtype 'int3'"),
        (LLAMA | {"use_sliding_window": True}, "does not know how SGLang stores the windows"),
        (LLAMA | {"quantization_config": {"quant_method": "novel"}}, "give it with --weights"),
        (GEMMA | {"text_config": [1]}, "text_config must be an object"),
        (GEMMA | {"text_config": {"hidden_size": 8}}, "in text_config: num_hidden_layers is"),
        (NEMOTRON | {"hybrid_override_pattern": "M*X"}, "the layer type 'X'"),
        (NEMOTRON | {"hybrid_override_pattern": "M-"}, "no full attention"),
        (DEEPSEEK_DSA | {"index_kpool": 4}, "DSA index with index_kpool"),
        (DEEPSEEK_V4 | {"compress_ratios": [2] * 43}, "knows the compress_ratios 4 and 128"),
        (DEEPSEEK_V4 | {"compress_ratios": [4]}, "1 entries for 43 layers"),
        (GEMMA | {"num_kv_shared_layers": 2}, "Gemma 4 with num_kv_shared_layers"),
        (QWEN | {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim must be at least 2"),
        (NAS | {"block_configs": [1]}, "block_configs must be a list of objects"),
        (NAS | {"block_configs": []}, "one n_heads_in_group"),
        (Checkpoint("stepfun-ai--Step-3.7-Flash"), "SGLang cannot serve this config"),
    ],
)
def test_a_config_that_cannot_be_planned_names_the_cause(config, message):
    with pytest.raises(ModelError, match=f"^config.json.*{message}"):
        plan_for(config)


@pytest.mark.parametrize(
    ("config", "arguments", "wishes", "sign"),
    [
        (
            Checkpoint("Qwen--Qwen3.5-397B-A17B"),
            (1, 1),
            {},
            "10 experts a token. DeepEP.* Update DeepEP",
        ),
        (QWEN | {"num_experts_per_tok": 12}, (1, 1), {}, "Raise its kNumMaxTopK"),
        (DEEPSEEK, (1, 2), {"decode_dp": 2, "input_len": 10}, "MAX_DISPATCH_TOKENS_PER_RANK"),
        (DEEPSEEK, (32, 1), {}, "prefill cuts each expert to 64 channels"),
        (DEEPSEEK, (1, 4), {}, "MLA latent is sent to 4 decode ranks.* --decode-attn-dp 4"),
        (LLAMA, (1, 16), {}, "KV head is sent to 2 decode ranks"),
        (LLAMA, (1, 16), {}, "--nnodes"),
        (LLAMA, (8, 2), {}, "take 10 GPUs"),
        (LLAMA, (1, 1), {"input_len": 131000}, "131,512 tokens"),
        (GEMMA | {"architectures": ["Gemma3ForConditionalGeneration"]}, (1, 1), {}, "fa3"),
        (LLAMA, (1, 1), {"line": "--context-length 2200"}, "--context-length is 2,200"),
        (QWEN, (1, 1), {"max_running_requests": 9000}, "is 9,000, but only"),
        (
            QWEN,
            (1, 1),
            {"line": f"--disaggregation-mode decode {MTP} -- --disaggregation-mode prefill"},
            "Only decode has a draft",
        ),
        (Checkpoint("sgl-project--DeepSeek-V4-Flash-FP8"), (1, 1), {}, "deepseek_ref"),
        (Checkpoint("Qwen--Qwen3-32B-FP8-Static-PerTensor"), (1, 1), {}, "asks for an FP8 cache"),
        (NEMOTRON | {"n_groups": 2}, (1, 1), {}, '"mamba_n_groups": 2'),
    ],
)
def test_traps_are_warned_of(config, arguments, wishes, sign):
    assert re.search(sign, "\n".join(plan_for(config, *arguments, **wishes, **SMALL).warnings))


@pytest.mark.parametrize("config", [LLAMA, NEMOTRON, QWEN | {"num_experts_per_tok": 9}])
def test_a_sound_plan_has_no_warning_and_knows_all(config):
    plan = plan_for(config, 4, 2, **SMALL)

    assert plan.warnings == plan.unknowns == []


@pytest.mark.parametrize(
    ("config", "line", "message"),
    [
        (LLAMA, MTP, "knows no MTP layer in this LlamaForCausalLM"),
        (Checkpoint("moonshotai--Kimi-K2-Instruct"), MTP, "knows no MTP layer"),
        (DEEPSEEK, "--speculative-algorithm EAGLE3", "needs --speculative-draft-model-path"),
        (DEEPSEEK, "--tp 4 --ep 3", "--ep-size 3 does not divide the 4 ranks"),
        (DEEPSEEK, "--tp 6 --dp 6 --enable-dp-attention --ep 6", "256 experts do not divide"),
        (DEEPSEEK, "--pp 62", "only 61 layers"),
        (DEEPSEEK, "--tp 2 --enable-dsa-cache-layer-split", "layer split needs a DSA model"),
        (
            DEEPSEEK,
            "--tp 2 --dcp-size 2 --enable-kv-cache-sharding",
            "refuse each other.*only one side",
        ),
        (DEEPSEEK_V4, "--page-size 64", "DeepSeek-V4 in pages of 256"),
        (DEEPSEEK_V4, "--tp 2 --dcp-size 2", "refuses --dcp-size with a window"),
        (GEMMA, "--disable-hybrid-swa-memory", "a shape of their own"),
        (GEMMA, "--kv-cache-dtype nvfp4", "does not know how SGLang stores .* nvfp4"),
        (LLAMA, "--kv-cache-dtype int8", "does not know --kv-cache-dtype int8"),
        (QWEN, "--tp 2 --enable-prefill-cp --attn-cp-size 2", "no context parallelism"),
        (
            LLAMA,
            "--disaggregation-mode prefill --dtype float16 -- --disaggregation-mode decode",
            "refuse each other: the dtype of kv/k differs",
        ),
    ],
)
def test_flags_that_the_model_cannot_run_with_name_the_cause(config, line, message):
    with pytest.raises(ModelError, match=message):
        plan_for(config, line=line, **SMALL)


@pytest.mark.parametrize(
    ("config", "line", "sign"),
    [
        (DEEPSEEK_DSA, "", "FP8 on Blackwell.* pins --kv-cache-dtype bfloat16"),
        (Checkpoint("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4"), "", "does not list"),
        (LLAMA, "--kv-cache-dtype nvfp4", "a second copy of the scales"),
        (LLAMA, "--enable-lora --cpu-offload-gb 4", "not counted: --enable-lora, --cpu-offload-gb"),
        (DEEPSEEK, "--moe-a2a-backend deepep", "buffers of --moe-a2a-backend deepep"),
        (QWEN, MTP, "Speculation's scratch"),
    ],
)
def test_what_a_plan_cannot_know_is_said(config, line, sign):
    assert re.search(sign, "\n".join(plan_for(config, line=line, gib=1000).unknowns))
