"""What start-up refuses. `sgl-disagg check` applies the same rules, so none imports SGLang."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError

# Not STANDALONE: SGLang's decode server cannot start such a draft from a transferred prompt.
SPECULATIVE_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "NGRAM")

# A flag, what it turns on, and whether a value of it does so.
FLAGS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("cp_kv_layout", "a plugin's own KV layout for context parallelism", bool),
    ("enable_cp_decode_attn_tp", "context parallelism while decoding", bool),
    ("enable_hisparse", "HiSparse", bool),
    ("enable_unified_memory", "unified memory", bool),
    ("enable_page_major_kv_layout", "the page-major KV layout", bool),
    ("enable_unified_cache_external_linker", "the external cache linker", bool),
    ("enable_pd_role_switch", "role switching", bool),
    ("enable_memory_saver", "releasing registered memory", bool),
    ("enable_linear_replayssm", "ReplaySSM outside speculative decoding", bool),
    ("enable_encoder_swa_bounded_replay", "DeepSeek-V4.1's encoder replay", bool),
    ("use_ray", "Ray, whose schedulers load no plugins", bool),
    ("dllm_algorithm", "diffusion language models", bool),
    ("disaggregation_decode_allocation_policy", "late allocation", lambda name: name != "early"),
    # Releases differ in whether 0 or 1 means "off". SGLang itself refuses the other one.
    (
        "disaggregation_decode_host_receive_threshold",
        "receiving into host memory",
        lambda x: 0 < x < 1,
    ),
    (
        "speculative_algorithm",
        "this speculative algorithm",
        lambda name: name is not None and str(name).upper() not in SPECULATIVE_ALGORITHMS,
    ),
    ("device", "this device", lambda name: str(name or "cpu").split(":")[0] not in ("cpu", "cuda")),
)

# The same for flags that are served on one side only, by the side that refuses them.
FLAGS_OF_ONE_SIDE: dict[str, tuple[tuple[str, str, Callable[[Any], bool]], ...]] = {
    "prefill": (("dcp_size", "decode context parallelism on prefill", lambda size: size > 1),),
    "decode": (
        ("attn_cp_size", "prefill context parallelism on decode", lambda size: size > 1),
        ("enable_prefill_cp", "prefill context parallelism on decode", bool),
        ("enable_dsa_cache_layer_split", "the DSA layer split on decode", bool),
        ("enable_kv_cache_sharding", "KV cache sharding on decode", bool),
    ),
}

# The words that SGLang reads as true and as false.
_ON, _OFF = ("true", "1", "yes", "y", "on"), ("false", "0", "no", "n", "off")

# A variable, what it turns on, and whether a text in lower case does so.
VARIABLES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": ("freeing pages early", _OFF.__contains__),
    "SGLANG_MOONCAKE_TRANSFER_ENGINE": ("the TENT engine", lambda name: name not in ("", "te")),
    "SGLANG_RUST_SERVER": ("the Rust server", _ON.__contains__),
    "SGLANG_USE_HND_KVCACHE": ("the HND cache layout", _ON.__contains__),
}

# Models whose pool class has no entry in `POOLS`: a name, and a test of the text config.
MODELS: tuple[tuple[str, Callable[[Mapping[str, Any]], bool]], ...] = (
    ("ERNIE 5.5", lambda model: "Ernie5_5_MoeForCausalLM" in str(model.get("architectures"))),
    ("QSA sparse attention", lambda model: model.get("indexer_n_heads") is not None),
    ("Nemotron 4's sparse attention", lambda model: model.get("model_type") == "nemotron4_text"),
    ("Unlimited-OCR v2", lambda model: "'dash'" in str(model.get("sparse_attention_config"))),
)

# These only tune the built-in backend. SGLang's scheduler acts on some, so they are removed.
IGNORED_VARIABLES = (
    "SGLANG_DISAGG_STAGING_BUFFER",
    "SGLANG_DISAGG_STAGING_BUFFER_SIZE_MB",
    "SGLANG_DISAGG_STAGING_POOL_SIZE_MB",
    "SGLANG_DISAGGREGATION_THREAD_POOL_SIZE",
    "SGLANG_DISAGGREGATION_QUEUE_SIZE",
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT",
    "SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES",
    "SGLANG_ENABLE_NIXL_KV_PACKING",
    "SGLANG_NIXL_KV_PACK_BUFFER_SIZE_MB",
)
IGNORED_NOTE = f"%s only tunes the built-in backend, so {BACKEND_NAME} ignores it."


def refusal(feature: str) -> ConfigError:
    return ConfigError(
        f"{BACKEND_NAME} does not support {feature}",
        fix="Do without it, or use the built-in --disaggregation-transfer-backend mooncake or nixl "
        "on both servers, without SGL_DISAGG_REPLACE_MOONCAKE and SGL_DISAGG_REPLACE_NIXL.",
    )


def unsupported_features(config: Any) -> Iterator[str]:
    """A flag that is None, or that this release of SGLang lacks, is off."""
    of_this_side = FLAGS_OF_ONE_SIDE.get(getattr(config, "disaggregation_mode", ""), ())
    for name, feature, is_on in FLAGS + of_this_side:
        if (value := getattr(config, name, None)) is not None and is_on(value):
            yield f"{feature} (--{name.replace('_', '-')}{'' if value is True else f' {value}'})"


def has_context_parallelism(config: Any) -> bool:
    flags = (flag for of_one_side in FLAGS_OF_ONE_SIDE.values() for flag in of_one_side)
    return any(is_on(getattr(config, name, None) or 0) for name, _, is_on in flags)


def refuse_unsupported(config: Any) -> None:
    if found := list(unsupported_features(config)):
        raise refusal(", ".join(found))


def refuse_variable(name: str, environ: Mapping[str, str]) -> None:
    feature, is_on = VARIABLES[name]
    if name in environ and is_on(environ[name].lower()):
        raise refusal(f"{feature} ({name}={environ[name]})")


def refuse_unsupported_model(model: Mapping[str, Any]) -> None:
    """`model` is the contents of a config.json."""
    text = model.get("text_config")
    for name, matches in MODELS:
        if matches(model) or (isinstance(text, dict) and matches(text)):
            raise refusal(f"the KV pool of {name}")


def refuse_idle_extra_buffer(config: Any) -> None:
    strategy = config.mamba_radix_cache_strategy or ""
    caches = (
        config.disaggregation_mode != "decode" or config.disaggregation_decode_enable_radix_cache
    )
    if "extra_buffer" in strategy and not caches:
        raise ConfigError(
            f"--mamba-radix-cache-strategy {strategy} needs the radix cache, which is off on "
            "decode",
            fix="Drop the flag, or add --disaggregation-decode-enable-radix-cache.",
        )
