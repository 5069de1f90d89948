"""Small configurations of each model family, with sizes that the TP sizes under test divide."""

from dataclasses import dataclass, field

COMMON = {
    "vocab_size": 3072,
    "hidden_size": 192,
    "intermediate_size": 384,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
GATED_DELTA = {
    **HEADS,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
MAMBA2 = {"mamba_n_heads": 12, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}


@dataclass(frozen=True)
class Architecture:
    model_class: str
    config: dict
    sglang_config: object = field(default=lambda config: {})
    """Gives the `config.json` keys that SGLang reads and Transformers does not write."""
    renames: dict = field(default_factory=dict)
    """Parts of weight names that Transformers saves, and what SGLang calls them."""


def _attention_interval(config):
    return {"full_attention_interval": config.layer_types.index("full_attention") + 1}


ARCHITECTURES = {
    "llama": Architecture(
        "LlamaForCausalLM",
        {**HEADS, "num_attention_heads": 12, "head_dim": 16, "num_hidden_layers": 2},
    ),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        HEADS | EXPERTS | {"num_hidden_layers": 2},
        lambda config: {"num_experts": config.num_experts},
    ),
    "qwen3_5": Architecture("Qwen3_5ForCausalLM", GATED_DELTA, _attention_interval),
    "qwen3_5_moe": Architecture(
        "Qwen3_5MoeForCausalLM", GATED_DELTA | EXPERTS, _attention_interval
    ),
    "qwen3_next": Architecture("Qwen3NextForCausalLM", GATED_DELTA | EXPERTS, _attention_interval),
    "nemotron_h": Architecture(
        "NemotronHForCausalLM",
        {
            **HEADS,
            "hybrid_override_pattern": "M*M-",
            "mamba_num_heads": 12,
            "mamba_head_dim": 32,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 16,
        },
        lambda config: {"mamba_n_groups": config.n_groups, "mamba_chunk_size": config.chunk_size},
    ),
    "falcon_h1": Architecture(
        "FalconH1ForCausalLM",
        {**HEADS, **MAMBA2, "num_hidden_layers": 2, "mamba_d_ssm": 384, "mamba_n_groups": 2},
    ),
    "granite_hybrid": Architecture(
        "GraniteMoeHybridForCausalLM",
        {
            **MAMBA2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "num_local_experts": 0,
            "shared_intermediate_size": 384,
            "attention_multiplier": 0.1,
            "position_embedding_type": "nope",
        },
    ),
    "gemma3": Architecture(
        "Gemma3ForCausalLM",
        {
            **HEADS,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 16,
            "query_pre_attn_scalar": 32,
            "tie_word_embeddings": True,
        },
    ),
    "gpt_oss": Architecture(
        "GptOssForCausalLM",
        {
            **HEADS,
            "num_hidden_layers": 2,
            "sliding_window": 16,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 131072,
        },
    ),
    "kimi_linear": Architecture(
        "KimiLinearForCausalLM",
        {
            **LATENT,
            "num_hidden_layers": 4,
            "first_k_dense_replace": 4,
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [1, 3],
                "full_attn_layers": [2, 4],
                "head_dim": 32,
                "num_heads": 4,
                "short_conv_kernel_size": 4,
            },
        },
        renames={"block_sparse_moe": "mlp"},
    ),
    "deepseek_v3": Architecture(
        "DeepseekV3ForCausalLM",
        {**LATENT, "num_hidden_layers": 2, "first_k_dense_replace": 2, "q_lora_rank": 48},
        lambda config: {"moe_layer_freq": 1},
    ),
}
