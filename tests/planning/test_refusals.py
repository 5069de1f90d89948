import re

import pytest

from sgl_disagg_ext.tools.planning.config import ModelError
from tests.planning.configs import (
    DEEPSEEK,
    DEEPSEEK_DSA,
    GEMMA,
    LLAMA,
    NEMOTRON,
    QWEN_NEXT,
    plan_for,
)

SMALL = {"weights_gib": 1}


@pytest.mark.parametrize(
    ("config", "decode_tp", "message"),
    [
        (LLAMA, 3, "32 attention heads .* can have: 1, 2, 4, 8, 16, 32[.]$"),
        (LLAMA | {"num_attention_heads": 48}, 6, "8 KV heads do not divide among 6"),
        (LLAMA | {"intermediate_size": 14338}, 4, "14,338 MLP channels"),
        (NEMOTRON, 16, "8 Mamba2 groups .* can have: 1, 2, 4, 8[.]$"),
        (QWEN_NEXT | {"linear_num_key_heads": 4}, 8, "4 gated DeltaNet key heads"),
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
        ({"hidden_size": 8}, "architectures is missing"),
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
    ],
)
def test_a_config_that_cannot_be_planned_names_the_cause(config, message):
    with pytest.raises(ModelError, match=f"^config.json.*{message}"):
        plan_for(config)


@pytest.mark.parametrize(
    ("config", "arguments", "wishes", "sign"),
    [
        (QWEN_NEXT, (1, 1), {}, "10 experts a token. DeepEP.* Update DeepEP"),
        (QWEN_NEXT | {"num_experts_per_tok": 12}, (1, 1), {}, "Raise its kNumMaxTopK"),
        (DEEPSEEK, (1, 2), {"decode_dp": 2, "input_len": 10}, "MAX_DISPATCH_TOKENS_PER_RANK"),
        (DEEPSEEK, (32, 1), {}, "prefill cuts each expert to 64 channels"),
        (DEEPSEEK, (1, 4), {}, "MLA latent is sent to 4 decode ranks.* --decode-attn-dp 4"),
        (LLAMA, (1, 16), {}, "KV head is sent to 2 decode ranks"),
        (LLAMA, (1, 16), {}, "--nnodes"),
        (LLAMA, (8, 2), {}, "take 10 GPUs"),
        (LLAMA, (1, 1), {"input_len": 131000}, "131,512 tokens"),
        (GEMMA, (1, 1), {}, "fa3"),
        (NEMOTRON | {"n_groups": 2}, (1, 1), {}, '"mamba_n_groups": 2'),
    ],
)
def test_traps_are_warned_of(config, arguments, wishes, sign):
    assert re.search(sign, "\n".join(plan_for(config, *arguments, **wishes, **SMALL).warnings))


@pytest.mark.parametrize("config", [LLAMA, NEMOTRON, QWEN_NEXT | {"num_experts_per_tok": 9}])
def test_a_sound_plan_has_no_warning(config):
    assert plan_for(config, 4, 2, **SMALL).warnings == []
