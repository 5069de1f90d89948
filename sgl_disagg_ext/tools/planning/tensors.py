"""A model's weight matrices, from its config. Norms and biases are too small to count."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.model import Compressed, Heads, Latent, Model, Recurrent

# What decides how SGLang spreads a matrix over a server's GPUs. Each GPU has all of a "whole" one.
Split = Literal[
    "embedding", "lm_head", "attention", "whole", "dense", "shared_experts", "experts", "vision"
]


class Tensor(NamedTuple):
    # Checkpoints have two ways to name an MTP layer.
    names: tuple[str, ...]
    parameters: int
    split: Split
    is_packable: bool = True


# A matrix within its layer: its name, its parameters, its split, and whether it is ever quantized.
Matrix = tuple[str, int, Split] | tuple[str, int, Split, bool]


def language_tensors(model: Model, config: Config) -> Iterator[Tensor]:
    table = model.vocab_size * model.hidden_size
    yield Tensor(("embed_tokens",), table, "embedding", False)
    if not config.values.get("tie_word_embeddings"):
        yield Tensor(("lm_head",), table, "lm_head")
    yield from layer_tensors(model, config)


def layer_tensors(model: Model, config: Config) -> Iterator[Tensor]:
    for layer in sorted({*model.full_layers, *model.window_layers} - {*model.idle_layers}):
        yield from _placed(_attention(model, config, layer), f"layers.{layer}")
    if state := model.recurrent:
        for layer in state.layers:
            yield from _placed(_recurrent(state, model.hidden_size, config), f"layers.{layer}")
    mlp = model.feed_forward
    first_dense = tuple((layer, mlp.dense_width) for layer in range(mlp.dense_layers))
    for layer, width in mlp.dense_at or first_dense:
        yield from _placed(
            _mlp("mlp", model.hidden_size * width, "dense", config), f"layers.{layer}"
        )
    for layer in mlp.experts_at or range(mlp.dense_layers, mlp.dense_layers + mlp.expert_layers):
        yield from _placed(_experts(model, config), f"layers.{layer}")


def mtp_tensors(model: Model, config: Config) -> Iterator[Tensor]:
    """One layer like the model's last. It shares the model's embeddings."""
    places, hidden = (f"layers.{model.depth}", "mtp.layers.0"), model.hidden_size
    yield from _placed(_attention(model, config, model.depth), *places)
    if model.feed_forward.experts:
        yield from _placed(_experts(model, config), *places)
    else:
        yield from _placed(
            _mlp("mlp", hidden * model.feed_forward.dense_width, "dense", config), *places
        )
    yield Tensor((f"{places[0]}.eh_proj",), 2 * hidden * hidden, "whole", False)


def vision_tensors(config: Config) -> Iterator[Tensor]:
    """The blocks of a vision tower, if the config gives its shape. It is seldom quantized."""
    vision = config.section("vision_config")
    depth = vision.number("depth", "num_hidden_layers", "vt_num_hidden_layers", default=0)
    hidden = vision.number("vt_hidden_size", "hidden_size", default=0)
    width = vision.number("vt_intermediate_size", "intermediate_size", default=0)
    if depth and hidden and width:
        yield Tensor(("visual",), depth * hidden * (4 * hidden + 2 * width), "vision", False)


def _placed(matrices: Iterator[Matrix], *places: str) -> Iterator[Tensor]:
    for matrix in matrices:
        yield Tensor(tuple(f"{place}.{matrix[0]}" for place in places), *matrix[1:])


def _attention(model: Model, config: Config, layer: int) -> Iterator[Matrix]:
    attention = model.attention
    if isinstance(attention, Latent):
        return _latent(attention, model, config, layer)
    if isinstance(attention, Compressed):
        return _compressed(attention, model, config, layer)
    in_window = model.window_attention if layer in model.window_layers else None
    return _heads(in_window or attention, model, config, layer)


def _heads(attention: Heads, model: Model, config: Config, layer: int) -> Iterator[Matrix]:
    hidden, heads = model.hidden_size, model.query_heads
    is_gated = model.recurrent is not None and model.recurrent.kind == "gated DeltaNet"
    yield "self_attn.q_proj", hidden * heads * attention.head_dim * (1 + is_gated), "attention"
    yield "self_attn.k_proj", hidden * attention.kv_heads * attention.head_dim, "attention"
    yield "self_attn.v_proj", hidden * attention.kv_heads * attention.value_dim, "attention"
    yield "self_attn.o_proj", hidden * heads * attention.value_dim, "attention"
    if layer in attention.index_layers:
        queries = config.section("sparse_attention_config").number("sparse_num_index_heads")
        yield "self_attn.index_proj", hidden * (queries + 1) * attention.index_dim, "attention"


def _latent(attention: Latent, model: Model, config: Config, layer: int) -> Iterator[Matrix]:
    hidden, heads = model.hidden_size, model.query_heads
    plain, value = config.number("qk_nope_head_dim"), config.number("v_head_dim")
    queries = heads * (plain + attention.rope_dim)
    if query_rank := config.number("q_lora_rank", default=0):
        yield "self_attn.q_a_proj", hidden * query_rank, "whole"
        yield "self_attn.q_b_proj", query_rank * queries, "attention"
    else:
        yield "self_attn.q_proj", hidden * queries, "attention"
    yield "self_attn.kv_a_proj_with_mqa", hidden * (attention.rank + attention.rope_dim), "whole"
    yield "self_attn.kv_b_proj", attention.rank * heads * (plain + value), "attention"
    yield "self_attn.o_proj", heads * value * hidden, "attention"
    if config.values.get("mla_use_output_gate"):
        yield "self_attn.g_proj", hidden * heads * value, "attention"
    if layer in attention.index_layers or (attention.index_layers and layer == model.depth):
        index_queries = config.number("index_n_heads", default=0) * attention.index_dim
        yield "self_attn.indexer.wq_b", query_rank * index_queries, "whole"
        yield "self_attn.indexer.wk", hidden * attention.index_dim, "whole"


def _compressed(
    attention: Compressed, model: Model, config: Config, layer: int
) -> Iterator[Matrix]:
    hidden, queries = model.hidden_size, model.query_heads * attention.head_dim
    query_rank, output_rank = config.number("q_lora_rank"), config.number("o_lora_rank")
    yield "self_attn.wq_a", hidden * (query_rank + attention.head_dim), "whole"
    yield "self_attn.wq_b", query_rank * queries, "attention"
    yield "self_attn.wo_a", queries * output_rank, "attention"
    yield "self_attn.wo_b", attention.output_groups * output_rank * hidden, "attention"
    # A compressor has values and gates. At ratio 4 its blocks overlap, which doubles both.
    if layer in attention.by_4:
        widths = attention.head_dim + attention.index_dim
        yield "self_attn.compressor", 4 * hidden * widths, "whole", False
        index_queries = config.number("index_n_heads") * attention.index_dim
        yield "self_attn.indexer.wq_b", query_rank * index_queries, "whole"
    elif layer in attention.by_128:
        yield "self_attn.compressor", 2 * hidden * attention.head_dim, "whole", False


def _recurrent(state: Recurrent, hidden: int, config: Config) -> Iterator[Matrix]:
    keys, values = state.groups * state.state_size, state.heads * state.head_dim
    if state.kind == "Mamba2":
        yield "mamba.in_proj", hidden * (2 * keys + 2 * values + state.heads), "attention"
        yield "mamba.out_proj", hidden * values, "attention"
    elif state.kind == "KDA":
        has_full_gate = config.section("linear_attn_config").values.get("use_full_rank_gate")
        low_rank = (hidden + values) * state.head_dim
        yield "self_attn.q_proj", hidden * (2 * keys + values), "attention"
        yield "self_attn.g_proj", hidden * values if has_full_gate else low_rank, "attention"
        yield "self_attn.f_b_proj", low_rank, "attention"
        yield "self_attn.o_proj", hidden * values, "attention"
    else:
        yield "linear_attn.in_proj_qkv", hidden * (2 * keys + values), "attention"
        yield "linear_attn.in_proj_z", hidden * values, "attention"
        yield "linear_attn.out_proj", hidden * values, "attention"


def _experts(model: Model, config: Config) -> Iterator[Matrix]:
    hidden, mlp = model.hidden_size, model.feed_forward
    latent = config.number("moe_latent_size", "routed_expert_hidden_size", default=0)
    # Gemma 4 has its experts beside a dense MLP, not within it.
    within = "" if config.values.get("enable_moe_block") else "mlp."
    size = mlp.experts * mlp.expert_width * (latent or hidden)
    yield from _mlp(f"{within}experts.0", size, "experts", config)
    yield "mlp.gate", hidden * mlp.experts, "whole", False
    if mlp.shared_width:
        yield from _mlp("mlp.shared_experts", hidden * mlp.shared_width, "shared_experts", config)
    if latent:
        yield "mlp.latent_proj", 2 * hidden * latent, "whole", False


def _mlp(name: str, size: int, split: Split, config: Config) -> Iterator[Matrix]:
    has_gate = config.word("mlp_hidden_act") != "relu2"
    for matrix in ("up_proj", "down_proj", *["gate_proj"] * has_gate):
        yield f"{name}.{matrix}", size, split
