"""Reads each family's config.json as SGLang does. Each function adds to `plain_attention`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sgl_disagg_ext.layout.geometry import MAX_LAYERS
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.tools.planning.config import MAX_HEAD_DIM, MAX_HEADS, Config
from sgl_disagg_ext.tools.planning.model import (
    Compressed,
    FeedForward,
    Heads,
    Latent,
    Layers,
    Model,
    Recurrent,
    ShortConvolutions,
)

_MAX_KERNEL = 64
_STATE_DTYPES = ("float32", "bfloat16", "float16")
# Transformers 5 renamed the layer types; both spellings are in circulation.
_IS_RECURRENT = {
    "mamba": True,
    "linear_attention": True,
    "attention": False,
    "full_attention": False,
}
_IS_WINDOW = {"sliding_attention": True, "full_attention": False}
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def plain_attention(architecture: str, config: Config) -> Model:
    kinds = set(config.items("layer_types", str))
    if config.values.get("use_sliding_window") or kinds >= _IS_WINDOW.keys():
        raise config.error(f"plan does not know how SGLang stores the windows of {architecture}")
    return _base(architecture, config)


def sliding_window(architecture: str, config: Config) -> Model:
    model = _base(architecture, config)
    if config.has("layer_types"):
        window, full = _by_type(config, _IS_WINDOW)
    else:
        period = config.number("sliding_window_pattern")
        window, full = _divide(model.full_layers, lambda layer: (layer + 1) % period != 0)
    size = config.number("sliding_window") - 1
    return replace(model, full_layers=full, window_layers=window, window=size if window else 0)


def gemma4(architecture: str, config: Config) -> Model:
    """Its head_dim and num_key_value_heads are those of the window layers."""
    for name in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
        if config.number(name, default=0):
            raise config.error(f"plan does not know Gemma 4 with {name}")
    model, window = sliding_window(architecture, config), _heads(config)
    full = Heads(
        kv_heads=config.number(
            "num_global_key_value_heads", default=window.kv_heads, most=MAX_HEADS
        ),
        head_dim=config.number("global_head_dim", default=window.head_dim, most=MAX_HEAD_DIM),
    )
    layers = tuple(range(model.depth))
    mlp = _feed_forward(config, layers, layers if config.values.get("enable_moe_block") else ())
    return replace(model, attention=full, window_attention=window, feed_forward=mlp)


def mimo_v2(architecture: str, config: Config) -> Model:
    model = _base(architecture, config)
    window, full = _by_mark(config, "hybrid_layer_pattern", model.full_layers)
    own = replace(_heads(config), narrow_value_dim=_value_dim(config, "v_head_dim"))
    return replace(
        model,
        attention=own,
        full_layers=full,
        window_layers=window,
        window=config.number("sliding_window_size", "sliding_window"),
        window_attention=_window_heads(config, own),
    )


def llama4(architecture: str, config: Config) -> Model:
    """Three layers in four attend within a chunk, which SGLang keeps as a window."""
    model = _base(architecture, config)
    window, full = _divide(model.full_layers, lambda layer: (layer + 1) % 4 != 0)
    step = config.number("interleave_moe_layer_step", default=1)
    experts, dense = _divide(model.full_layers, lambda layer: (layer + 1) % step == 0)
    mlp = _feed_forward(config, dense, experts)
    return replace(
        model,
        full_layers=full,
        window_layers=window,
        window=config.number("attention_chunk_size"),
        feed_forward=replace(mlp, shared_width=mlp.expert_width),
    )


def inkling(architecture: str, config: Config) -> Model:
    model, local = _base(architecture, config), config.items("local_layer_ids", int)
    window, full = _divide(model.full_layers, local.__contains__)
    heads = _heads(config), _window_heads(config, _heads(config))
    kernel = _kernel(config, "sconv_kernel_size")
    return replace(
        model,
        full_layers=full,
        window_layers=window,
        window=config.number("sliding_window_size") - 1,
        window_attention=heads[1],
        convolutions=ShortConvolutions(layers=model.full_layers, kernel=kernel, heads=heads),
    )


def minimax_m3(architecture: str, config: Config) -> Model:
    model, sparse = _base(architecture, config), config.section("sparse_attention_config")
    layers, _ = _by_mark(sparse, "sparse_attention_freq", model.full_layers)
    if set(layers) - set(_by_mark(sparse, "sparse_disable_index_value", model.full_layers)[0]):
        raise sparse.error("plan does not know an index that keeps values as well as keys")
    index_dim = sparse.number("sparse_index_dim", most=MAX_HEAD_DIM)
    return replace(
        model, attention=replace(_heads(config), index_dim=index_dim, index_layers=layers)
    )


def nemotron_nas(architecture: str, config: Config) -> Model:
    """Each block has an MLP of its own width, and many have no attention."""
    listed = config.items("block_configs", dict)
    blocks = [Config(f"{config.origin}, in block_configs", block) for block in listed]
    layers, heads = tuple(range(len(blocks))), config.number("num_attention_heads", most=MAX_HEADS)
    attentions = [block.section("attention") for block in blocks]
    idle, active = _divide(layers, lambda layer: bool(attentions[layer].values.get("no_op")))
    groups = {attentions[layer].number("n_heads_in_group", most=heads) for layer in active}
    if len(groups) != 1:
        raise config.error(
            "SGLang needs one n_heads_in_group for all the attention in block_configs"
        )
    ffns = enumerate(block.section("ffn") for block in blocks)
    hidden = config.number("hidden_size")
    widths = tuple((at, _nas_width(ffn, hidden)) for at, ffn in ffns if not ffn.values.get("no_op"))
    # Any TP size that divides this divides every width.
    common = math.gcd(*(width for _, width in widths)) or hidden
    totals = {"num_key_value_heads": heads // groups.pop(), "intermediate_size": common}
    totals["num_hidden_layers"] = len(blocks)
    model = _base(architecture, replace(config, values={**config.values, **totals}))
    mlp = FeedForward(dense_layers=len(widths), dense_width=common, dense_at=widths)
    return replace(model, feed_forward=mlp, idle_layers=idle)


def _nas_width(ffn: Config, hidden_size: int) -> int:
    factor = ffn.values.get("ffn_mult")
    if not isinstance(factor, int | float) or not 0 < factor < 1024:
        raise ffn.error(f"ffn_mult must be a number above 0 and below 1,024, not {factor!r:.60}")
    return ceil_div(int(2 * factor * hidden_size / 3), 256) * 256


def deepseek_v4(architecture: str, config: Config) -> Model:
    model, ratios = _base(architecture, config), config.items("compress_ratios", int)
    layers = model.full_layers
    if len(ratios) < len(layers):
        raise config.error(f"compress_ratios has {len(ratios)} entries for {len(layers)} layers")
    if set(ratios) - {0, 4, 128} or config.values.get("kv_source_layer_ids"):
        raise config.error("plan knows the compress_ratios 4 and 128, and no layers that share KV")
    attention = Compressed(
        head_dim=config.number("head_dim", most=MAX_HEAD_DIM),
        rope_dim=config.number("qk_rope_head_dim", most=MAX_HEAD_DIM),
        index_dim=config.number("index_head_dim", most=MAX_HEAD_DIM),
        by_4=tuple(layer for layer in layers if ratios[layer] == 4),
        by_128=tuple(layer for layer in layers if ratios[layer] == 128),
        output_groups=config.number("o_groups", most=MAX_HEADS),
    )
    return replace(
        model,
        attention=attention,
        full_layers=tuple(layer for layer in layers if ratios[layer]),
        window_layers=layers,
        window=config.number("sliding_window"),
    )


def latent_attention(architecture: str, config: Config) -> Model:
    model = _base(architecture, config)
    latent = _latent(config)
    if config.has("index_topk"):
        for name in ("index_kpool", "cli_factor"):
            if config.number(name, default=1) != 1:
                raise config.error(f"plan does not know the DSA index with {name}")
        index_dim = config.number("index_head_dim", most=MAX_HEAD_DIM)
        layers = _index_layers(config, model.full_layers)
        latent = replace(latent, index_dim=index_dim, index_layers=layers)
    return replace(model, attention=latent)


def gated_delta_net(architecture: str, config: Config) -> Model:
    model = _base(architecture, config)
    if config.has("full_attention_interval") or not config.has("layer_types"):
        period = config.number("full_attention_interval")
        linear, full = _divide(model.full_layers, lambda layer: (layer + 1) % period != 0)
    else:
        linear, full = _by_type(config, _IS_RECURRENT)
    state = Recurrent(
        kind="gated DeltaNet",
        layers=linear,
        heads=config.number("linear_num_value_heads", most=MAX_HEADS),
        head_dim=config.number("linear_value_head_dim", most=MAX_HEAD_DIM),
        groups=config.number("linear_num_key_heads", most=MAX_HEADS),
        state_size=config.number("linear_key_head_dim", most=MAX_HEAD_DIM),
        kernel=_kernel(config, "linear_conv_kernel_dim"),
        dtype=_state_dtype(config),
    )
    return _hybrid(model, full, state)


def kimi_linear(architecture: str, config: Config) -> Model:
    for name in filter(config.has, ("dsa_config", "index_topk")):
        raise config.error(f"plan does not know {architecture} with {name}")
    model, linear = _base(architecture, config), config.section("linear_attn_config")
    counted_from_one = linear.items("kda_layers", int)
    layers, full = _divide(model.full_layers, lambda layer: layer + 1 in counted_from_one)
    heads = linear.number("num_heads", most=MAX_HEADS)
    head_dim = linear.number("head_dim", most=MAX_HEAD_DIM)
    state = Recurrent(
        kind="KDA",
        layers=layers,
        heads=heads,
        head_dim=head_dim,
        groups=heads,
        state_size=head_dim,
        kernel=_kernel(linear, "short_conv_kernel_size"),
    )
    return _hybrid(replace(model, attention=_latent(config)), full, state)


def nemotron_h(architecture: str, config: Config) -> Model:
    """Each of its layers is one of Mamba2, attention, a dense MLP or experts."""
    kinds = config.items("layers_block_type", str) or [
        _NEMOTRON_LETTERS.get(letter, letter)
        for letter in (config.word("hybrid_override_pattern") or "")[: MAX_LAYERS + 1]
    ]
    if not kinds:
        raise config.error("hybrid_override_pattern is missing")
    _require_known(config, kinds, [*_IS_RECURRENT, "mlp", "moe"])
    config = replace(config, values={**config.values, "num_hidden_layers": len(kinds)})
    model = _base(architecture, config)
    mixers = tuple(layer for layer, kind in enumerate(kinds) if kind in _IS_RECURRENT)
    layers, full = _divide(mixers, lambda layer: _IS_RECURRENT[kinds[layer]])
    state = Recurrent(
        kind="Mamba2",
        layers=layers,
        heads=config.number("mamba_num_heads", most=MAX_HEADS),
        head_dim=config.number("mamba_head_dim", most=MAX_HEAD_DIM),
        groups=config.number("n_groups", "mamba_n_groups", most=MAX_HEADS),
        state_size=config.number("ssm_state_size", most=MAX_HEAD_DIM),
        kernel=_kernel(config, "conv_kernel", "mamba_d_conv"),
        dtype=_state_dtype(config),
    )
    dense, experts = (
        tuple(layer for layer, kind in enumerate(kinds) if kind == wanted)
        for wanted in ("mlp", "moe")
    )
    mlp = _feed_forward(config, dense, experts)
    return _hybrid(replace(model, feed_forward=mlp), full, state)


def falcon_h1(architecture: str, config: Config) -> Model:
    """Every layer has attention and Mamba2 side by side."""
    model = _base(architecture, config)
    state = _mamba2(config, model.full_layers, config.number("mamba_d_ssm", default=0))
    return _hybrid(model, model.full_layers, replace(state, dtype=_state_dtype(config)))


def granite_hybrid(architecture: str, config: Config) -> Model:
    model = _base(architecture, config)
    layers, full = _by_type(config, _IS_RECURRENT)
    if not model.feed_forward.experts:
        mlp = FeedForward(
            dense_layers=model.depth, dense_width=config.number("shared_intermediate_size")
        )
        model = replace(model, feed_forward=mlp)
    return _hybrid(model, full, _mamba2(config, layers)) if layers else model


def _base(architecture: str, config: Config) -> Model:
    layers = tuple(range(config.number("num_hidden_layers", most=MAX_LAYERS)))
    hidden_size, attention = config.number("hidden_size"), _heads(config)
    experts, dense = _expert_layers(config, layers)
    return Model(
        architecture=architecture,
        hidden_size=hidden_size,
        vocab_size=config.number("vocab_size"),
        query_heads=config.number("num_attention_heads", most=MAX_HEADS),
        attention=attention,
        full_layers=layers,
        feed_forward=_feed_forward(config, dense, experts),
    )


def _heads(config: Config) -> Heads:
    heads = config.number("num_attention_heads", most=MAX_HEADS)
    if "num_key_value_heads" not in config.values:
        raise config.error("num_key_value_heads is missing")
    return Heads(
        kv_heads=config.number("num_key_value_heads", default=heads, most=MAX_HEADS),
        head_dim=config.number("head_dim", default=0, most=MAX_HEAD_DIM)
        or _width_of_one(config, config.number("hidden_size"), heads),
    )


def _window_heads(config: Config, full: Heads) -> Heads:
    return Heads(
        kv_heads=config.number("swa_num_key_value_heads", default=full.kv_heads, most=MAX_HEADS),
        head_dim=config.number("swa_head_dim", default=full.head_dim, most=MAX_HEAD_DIM),
        narrow_value_dim=_value_dim(config, "swa_v_head_dim"),
    )


def _value_dim(config: Config, name: str) -> int:
    return config.number(name, default=0, most=MAX_HEAD_DIM)


def _width_of_one(config: Config, width: int, heads: int) -> int:
    if not 1 <= width // heads <= MAX_HEAD_DIM:
        raise config.error(f"a width of {width} cannot be made of {heads} heads")
    return width // heads


def _expert_count(config: Config) -> int:
    return config.number("n_routed_experts", "num_experts", "num_local_experts", default=0)


def _expert_layers(config: Config, layers: Layers) -> tuple[Layers, Layers]:
    """The layers with experts, and those with a dense MLP."""
    if not _expert_count(config):
        return (), layers
    if isinstance(config.values.get("moe_layer_freq"), list):
        return _by_mark(config, "moe_layer_freq", layers)
    first = config.number("first_k_dense_replace", "dense_mlp_idx", default=0)
    dense = config.items("mlp_only_layers", int)
    return _divide(layers, lambda layer: layer >= first and layer not in dense)


def _feed_forward(config: Config, dense: Layers, experts: Layers) -> FeedForward:
    names = "intermediate_size_mlp", "dense_intermediate_size"
    own_width = config.number(*names, default=0)
    dense_width = (own_width or config.number("intermediate_size")) if dense else 0
    mlp = FeedForward(
        dense_layers=len(dense),
        dense_width=dense_width,
        dense_at=tuple((layer, dense_width) for layer in dense),
    )
    if not experts:
        return mlp
    width = config.number("moe_intermediate_size", "intermediate_size")
    shared_width = config.number(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=0,
    )
    shared_experts = config.number("n_shared_experts", "num_shared_experts", default=0)
    return replace(
        mlp,
        expert_layers=len(experts),
        experts_at=experts,
        experts=_expert_count(config),
        experts_per_token=config.number(
            "num_experts_per_tok", "num_experts_per_token", "top_k_experts"
        ),
        expert_width=width,
        shared_width=shared_width or shared_experts * width,
    )


def _latent(config: Config) -> Latent:
    return Latent(
        rank=config.number("kv_lora_rank", most=1 << 16),
        rope_dim=config.number("qk_rope_head_dim", most=MAX_HEAD_DIM),
    )


def _index_layers(config: Config, layers: Layers) -> Layers:
    """A layer that reuses the tokens chosen by the one before it has no index."""
    marks = config.values.get("index_topk_pattern")
    if config.has("indexer_types"):
        marks = ["S" if kind == "shared" else "F" for kind in config.items("indexer_types", str)]
    if isinstance(marks, str | list):
        return tuple(layer for layer in layers if layer >= len(marks) or marks[layer] != "S")
    period = config.number("index_topk_freq", default=1)
    offset = config.number("index_skip_topk_offset", default=2)
    return tuple(layer for layer in layers if max(layer - offset + 1, 0) % period == 0)


def _mamba2(config: Config, layers: Layers, width: int = 0) -> Recurrent:
    heads = config.number("mamba_n_heads", most=MAX_HEADS)
    width = width or config.number("mamba_expand") * config.number("hidden_size")
    return Recurrent(
        kind="Mamba2",
        layers=layers,
        heads=heads,
        head_dim=_width_of_one(config, width, heads),
        groups=config.number("mamba_n_groups", most=MAX_HEADS),
        state_size=config.number("mamba_d_state", most=MAX_HEAD_DIM),
        kernel=_kernel(config, "mamba_d_conv"),
    )


def _kernel(config: Config, *names: str) -> int:
    if (width := config.number(*names, most=_MAX_KERNEL)) < 2:
        raise config.error(f"{names[0]} must be at least 2, or there is no convolution")
    return width


def _state_dtype(config: Config) -> str:
    name = config.word("mamba_ssm_dtype") or ""
    return name if name in _STATE_DTYPES else "float32"


def _hybrid(model: Model, full_layers: Layers, state: Recurrent) -> Model:
    return replace(model, full_layers=full_layers, recurrent=state if state.layers else None)


def _divide(layers: Layers, chosen: Callable[[int], bool]) -> tuple[Layers, Layers]:
    return tuple(filter(chosen, layers)), tuple(layer for layer in layers if not chosen(layer))


def _by_mark(config: Config, name: str, layers: Layers) -> tuple[Layers, Layers]:
    """The layers whose entry in the list `name` is not 0, and the others."""
    marks = config.items(name, int)
    if len(marks) < len(layers):
        raise config.error(f"{name} has {len(marks)} entries for {len(layers)} layers")
    return _divide(layers, lambda layer: marks[layer] != 0)


def _by_type(config: Config, chosen: Mapping[str, bool]) -> tuple[Layers, Layers]:
    kinds, layers = config.items("layer_types", str), config.number("num_hidden_layers")
    if len(kinds) < layers:
        raise config.error(f"layer_types has {len(kinds)} entries for {layers} layers")
    _require_known(config, kinds, list(chosen))
    return _divide(tuple(range(layers)), lambda layer: chosen[kinds[layer]])


def _require_known(config: Config, kinds: Sequence[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(kinds) - set(known)):
        raise config.error(f"plan does not know the layer type {unknown[0]!r:.60}")
