"""Configs with the shapes of large models, and a short way to plan one."""

import json

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.planner import plan_deployment
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.wishes import Server, Wishes


def _config(architecture, layers, hidden, heads, kv_heads, width, vocab, **more):
    return {
        "architectures": [architecture],
        "torch_dtype": "bfloat16",
        "max_position_embeddings": 131072,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocab,
        **more,
    }


LLAMA = _config("LlamaForCausalLM", 32, 4096, 32, 8, 14336, 128256)
DEEPSEEK = _config("DeepseekV3ForCausalLM", 61, 7168, 128, 128, 18432, 129280) | {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
DEEPSEEK_DSA = DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "index_topk": 2048,
    "index_head_dim": 128,
}
QWEN_NEXT = _config("Qwen3NextForCausalLM", 48, 2048, 16, 2, 5120, 151936) | {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
NEMOTRON = _config("NemotronHForCausalLM", 8, 4096, 32, 8, 21504, 131072) | {
    "hybrid_override_pattern": "M-M*-M-M",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "mlp_hidden_act": "relu2",
}
# Gemma 3's nested config leaves out whatever equals Transformers' default.
GEMMA = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "torch_dtype": "bfloat16",
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}


def plan_for(config, prefill_tp=1, decode_tp=1, *, decode_dp=1, gib=80, **wishes):
    source = Source(Config.parse("config.json", json.dumps(config)), "org/model")
    servers = {
        "prefill": Server("prefill", prefill_tp, 1, gib),
        "decode": Server("decode", decode_tp, decode_dp, gib),
    }
    return plan_deployment(source, Wishes(**servers, **wishes))
