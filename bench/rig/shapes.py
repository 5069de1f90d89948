"""What a rig's ranks hold, and the requests that they move."""

from typing import Any

from msgspec import Struct


class Shape(Struct, frozen=True, kw_only=True):
    name: str
    # A Hugging Face config.json.
    config: dict[str, Any]
    kv_dtype: str = "bfloat16"
    draft_config: dict[str, Any] | None = None
    # For the oracle: each block of a convolution's channels, and the groups that it splits into.
    convolution: tuple[tuple[int, int], ...] = ()
    draft_on_prefill: bool = True
    # SGLang's flags on both sides, and those on one side alone.
    flags: dict[str, Any] = {}
    prefill_flags: dict[str, Any] = {}
    decode_flags: dict[str, Any] = {}


class Request(Struct, frozen=True, kw_only=True):
    tokens: int
    shuffled: bool = False
    # Tokens that decode already holds.
    prefix: int = 0
    # Where chunked prefill would send early.
    chunk_ends: tuple[int, ...] = ()
    seed: int = 0


def attention_config(layers: int, kv_heads: int, head_dim: int, **more: Any) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": 1536,
        "num_attention_heads": 48,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": 1024,
        **more,
    }


def latent_config(layers: int, **more: Any) -> dict[str, Any]:
    return attention_config(layers, 48, 64) | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        **more,
    }


def deepseek_v4_config(ratios: list[int], **more: Any) -> dict[str, Any]:
    """A layer for each compression ratio."""
    return attention_config(len(ratios), 1, 512) | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "compress_ratios": ratios,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "sliding_window": 128,
        **more,
    }


def minimax_m3_config(layers: int, kv_heads: int, dense_layers: int) -> dict[str, Any]:
    sparse = [0] * dense_layers + [1] * (layers - dense_layers)
    index = {"sparse_attention_freq": sparse, "sparse_disable_index_value": sparse}
    return attention_config(layers, kv_heads, 128) | {
        "sparse_attention_config": index | {"sparse_index_dim": 128}
    }


def inkling_config(
    layers: int, kv_heads: int, head_dim: int, window: int, window_heads: int
) -> dict[str, Any]:
    """Every other layer has the window."""
    return attention_config(layers, kv_heads, head_dim) | {
        "architectures": ["InklingForConditionalGeneration"],
        "model_type": "inkling_model",
        "local_layer_ids": list(range(0, layers, 2)),
        "sliding_window": window,
        "sliding_window_size": window,
        "swa_num_key_value_heads": window_heads,
        "use_sconv": True,
    }


def gated_delta_shape(
    name: str, layers: int, kv_heads: int, head_dim: int, key_heads: int, width: int, **more: Any
) -> Shape:
    """Three recurrent layers to each attention layer, and four value heads to each key head."""
    config = attention_config(layers, kv_heads, head_dim) | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": 4 * key_heads,
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
        **more,
    }
    keys, values = (key_heads * width, key_heads), (4 * key_heads * width, 4 * key_heads)
    return Shape(name=name, config=config, convolution=(keys, keys, values))


DENSE = Shape(name="dense", config=attention_config(32, 8, 128))
HYBRID = gated_delta_shape("hybrid", 60, 2, 256, 16, 128)
MLA = Shape(name="mla", config=latent_config(61))
