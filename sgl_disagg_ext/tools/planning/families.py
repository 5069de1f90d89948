"""Reads each family's config.json as SGLang does. Each function adds to `plain_attention`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sgl_disagg_ext.layout.geometry import MAX_LAYERS
from sgl_disagg_ext.tools.planning.config import MAX_HEAD_DIM, MAX_HEADS, Config
from sgl_disagg_ext.tools.planning.model import FeedForward, Heads, Latent, Layers, Model, Recurrent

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
        kernel=config.number("linear_conv_kernel_dim", most=_MAX_KERNEL),
        dtype=_state_dtype(config),
    )
    return _hybrid(model, full, state)


def kimi_linear(architecture: str, config: Config) -> Model:
    if config.has("dsa_config"):
        raise config.error(f"plan does not know {architecture} with dsa_config")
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
        kernel=linear.number("short_conv_kernel_size", most=_MAX_KERNEL),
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
        kernel=config.number("conv_kernel", "mamba_d_conv", most=_MAX_KERNEL),
        dtype=_state_dtype(config),
    )
    mlp = _feed_forward(config, kinds.count("mlp"), kinds.count("moe"))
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
        width = config.number("shared_intermediate_size")
        model = replace(model, feed_forward=replace(model.feed_forward, dense_width=width))
    return _hybrid(model, full, _mamba2(config, layers)) if layers else model


def _base(architecture: str, config: Config) -> Model:
    layers = config.number("num_hidden_layers", most=MAX_LAYERS)
    hidden_size = config.number("hidden_size")
    heads = config.number("num_attention_heads", most=MAX_HEADS)
    if "num_key_value_heads" not in config.values:
        raise config.error("num_key_value_heads is missing")
    dense = min(layers, config.number("first_k_dense_replace", default=0))
    dense = dense if _expert_count(config) else layers
    return Model(
        architecture=architecture,
        hidden_size=hidden_size,
        vocab_size=config.number("vocab_size"),
        query_heads=heads,
        attention=Heads(
            kv_heads=config.number("num_key_value_heads", default=heads, most=MAX_HEADS),
            head_dim=config.number("head_dim", default=0, most=MAX_HEAD_DIM)
            or _width_of_one(config, hidden_size, heads),
        ),
        full_layers=tuple(range(layers)),
        feed_forward=_feed_forward(config, dense, layers - dense),
    )


def _width_of_one(config: Config, width: int, heads: int) -> int:
    if not 1 <= width // heads <= MAX_HEAD_DIM:
        raise config.error(f"a width of {width} cannot be made of {heads} heads")
    return width // heads


def _expert_count(config: Config) -> int:
    return config.number("n_routed_experts", "num_experts", "num_local_experts", default=0)


def _feed_forward(config: Config, dense_layers: int, expert_layers: int) -> FeedForward:
    dense_width = config.number("intermediate_size") if dense_layers else 0
    if not expert_layers:
        return FeedForward(dense_layers=dense_layers, dense_width=dense_width)
    width = config.number("moe_intermediate_size", "intermediate_size")
    shared_width = config.number(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=0,
    )
    shared_experts = config.number("n_shared_experts", "num_shared_experts", default=0)
    return FeedForward(
        dense_layers=dense_layers,
        dense_width=dense_width,
        expert_layers=expert_layers,
        experts=_expert_count(config),
        experts_per_token=config.number("num_experts_per_tok", "num_experts_per_token"),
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
        kernel=config.number("mamba_d_conv", most=_MAX_KERNEL),
    )


def _state_dtype(config: Config) -> str:
    name = config.word("mamba_ssm_dtype") or ""
    return name if name in _STATE_DTYPES else "float32"


def _hybrid(model: Model, full_layers: Layers, state: Recurrent) -> Model:
    return replace(model, full_layers=full_layers, recurrent=state if state.layers else None)


def _divide(layers: Layers, chosen: Callable[[int], bool]) -> tuple[Layers, Layers]:
    return tuple(filter(chosen, layers)), tuple(layer for layer in layers if not chosen(layer))


def _by_type(config: Config, chosen: Mapping[str, bool]) -> tuple[Layers, Layers]:
    kinds, layers = config.items("layer_types", str), config.number("num_hidden_layers")
    if len(kinds) < layers:
        raise config.error(f"layer_types has {len(kinds)} entries for {layers} layers")
    _require_known(config, kinds, list(chosen))
    return _divide(tuple(range(layers)), lambda layer: chosen[kinds[layer]])


def _require_known(config: Config, kinds: Sequence[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(kinds) - set(known)):
        raise config.error(f"plan does not know the layer type {unknown[0]!r:.60}")
