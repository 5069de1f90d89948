"""The memory that a model's weights take on each GPU."""

from typing import Literal

from msgspec import Struct

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.model import Heads, Model
from sgl_disagg_ext.tools.planning.storage import DTYPE_BYTES, checkpoint_dtype
from sgl_disagg_ext.tools.planning.wishes import GIB, Server

# With the scales that each format stores beside its values.
_BYTES_BY_FORMAT = {"fp8": 1.0, "mxfp4": 0.53, "nvfp4": 0.57}
_SCALE_OVERHEAD = 1.06


class Weights(Struct, frozen=True):
    total_bytes: int
    source: Literal["--weights", "checkpoint files", "config.json"]
    # Attention DP gives each group its own copy of this share: all but the MLPs and experts.
    attention_share: float

    def per_gpu(self, server: Server) -> int:
        share = self.attention_share
        return round(self.total_bytes * (share / server.attention_tp + (1 - share) / server.tp))


def size_weights(
    model: Model, config: Config, dtype: str, checkpoint_bytes: int | None, given_gib: float | None
) -> Weights:
    quantized = config.has("quantization_config")
    embeddings, mixers, mlps = count_parameters(model, config)
    share = (embeddings + mixers) / (embeddings + mixers + mlps)
    if given_gib is not None:
        return Weights(round(given_gib * GIB), "--weights", share)
    if checkpoint_bytes is not None:
        cast = 1 if quantized else DTYPE_BYTES[dtype] / DTYPE_BYTES[checkpoint_dtype(config)]
        return Weights(round(checkpoint_bytes * cast), "checkpoint files", share)
    plain = DTYPE_BYTES[dtype]
    packed = _quantized_bytes(config.section("quantization_config")) if quantized else plain
    # MXFP4 checkpoints pack only their experts.
    only_mlps = packed == _BYTES_BY_FORMAT["mxfp4"]
    total = embeddings * plain + mixers * (plain if only_mlps else packed) + mlps * packed
    return Weights(round(total), "config.json", share)


def count_parameters(model: Model, config: Config) -> tuple[int, int, int]:
    """Those of the embeddings; of attention and recurrent layers; and of MLPs and experts."""
    hidden, mlp = model.hidden_size, model.feed_forward
    tables = 1 if config.values.get("tie_word_embeddings") else 2
    attention_layers = len(model.full_layers) + len(model.window_layers)
    mixers = attention_layers * _attention_parameters(model, config)
    if state := model.recurrent:
        keys, values = state.groups * state.state_size, state.heads * state.head_dim
        # Values go in and out, and through a gate that only KDA keeps small.
        projections = 2 * keys + (2 if state.kind == "KDA" else 3) * values
        mixers += len(state.layers) * hidden * projections
    matrices = 2 if config.word("mlp_hidden_act") == "relu2" else 3
    width = matrices * (mlp.dense_layers * mlp.dense_width + mlp.expert_layers * mlp.shared_width)
    routed = matrices * mlp.expert_layers * mlp.experts * mlp.expert_width
    mlps = hidden * width + config.number("moe_latent_size", default=hidden) * routed
    return tables * model.vocab_size * hidden, mixers, mlps


def _attention_parameters(model: Model, config: Config) -> int:
    hidden, heads, attention = model.hidden_size, model.query_heads, model.attention
    if isinstance(attention, Heads):
        gated = model.recurrent is not None and model.recurrent.kind == "gated DeltaNet"
        return hidden * attention.head_dim * ((3 if gated else 2) * heads + 2 * attention.kv_heads)
    plain, value = config.number("qk_nope_head_dim"), config.number("v_head_dim")
    queries = heads * (plain + attention.rope_dim)
    query_rank = config.number("q_lora_rank", default=0)
    return (
        (query_rank * (hidden + queries) if query_rank else hidden * queries)
        + hidden * (attention.rank + attention.rope_dim)
        + attention.rank * heads * (plain + value)
        + heads * value * hidden
    )


def _quantized_bytes(quantization: Config) -> float:
    name = (quantization.word("quant_algo", "quant_method") or "").lower()
    if name in _BYTES_BY_FORMAT:
        return _BYTES_BY_FORMAT[name]
    groups = quantization.section("config_groups")
    widths = {
        groups.section(group).section("weights").number("num_bits", default=0)
        for group in groups.values
    } or {quantization.number("bits", default=0)}
    if len(widths) > 1 or 0 in widths:
        raise quantization.error(
            f"plan cannot tell the size of weights quantized with {name!r:.40}; "
            "give it with --weights GIB"
        )
    return widths.pop() / 8 * _SCALE_OVERHEAD
