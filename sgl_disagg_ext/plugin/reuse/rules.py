"""What start-up asks of a server with reuse. `sgl-disagg check` applies the same rules."""

from collections.abc import Callable, Mapping
from typing import Any

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import Settings

DECODE_CACHE_FLAG = "--disaggregation-decode-enable-radix-cache"

# A flag, what it turns on, and whether a value of it does so.
FLAGS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("pp_size", "a pipeline", lambda size: size > 1),
    ("attn_cp_size", "context parallelism", lambda size: size > 1),
    ("dcp_size", "context parallelism", lambda size: size > 1),
    ("enable_prefill_cp", "context parallelism", bool),
    ("enable_kv_cache_sharding", "KV cache sharding", bool),
    ("enable_dsa_cache_layer_split", "the DSA layer split", bool),
    ("optimistic_prefill_attempts", "optimistic prefill", bool),
    ("enable_int8_mamba_checkpoint", "Mamba checkpoints in int8", bool),
    ("enable_linear_replayssm_spec", "ReplaySSM", bool),
    ("disaggregation_decode_radix_cache_prompt_only", "a decode cache without answers", bool),
    ("enable_lmcache", "LMCache", bool),
    ("enable_flexkv", "FlexKV", bool),
    ("radix_cache_backend", "another prefix cache", bool),
    # SGLang keeps these by KV slot, beside the pools, so a pulled token would have another's.
    ("enable_return_routed_experts", "returning routed experts", bool),
    ("enable_return_indexer_topk", "returning the indexer's choices", bool),
    ("enable_prefill_weight_versions", "returning each token's weight version", bool),
)


def refusal(feature: str) -> ConfigError:
    fix = "Do without it, or unset SGL_DISAGG_REUSE on both servers."
    return ConfigError(f"SGL_DISAGG_REUSE does not cover {feature}", fix=fix)


def is_asked_for(environ: Mapping[str, str]) -> bool:
    """False for a bad value too, which the rule that reads all the settings reports."""
    try:
        return Settings.from_env({"SGL_DISAGG_REUSE": environ.get("SGL_DISAGG_REUSE", "")}).reuse
    except ConfigError:
        return False


def refuse_unfit(config: Any, environ: Mapping[str, str]) -> None:
    if not is_asked_for(environ):
        return
    found = [
        f"{feature} (--{name.replace('_', '-')}{'' if value is True else f' {value}'})"
        for name, feature, is_on in FLAGS
        if (value := getattr(config, name, None)) is not None and is_on(value)
    ]
    if found:
        raise refusal(", ".join(found))
    if environ.get("SGL_DISAGG_UNCHECKED", "").strip():
        raise refusal("servers whose KV may differ (SGL_DISAGG_UNCHECKED)")
    if not environ.get("SGL_DISAGG_TOKEN", "").strip():
        raise ConfigError(
            "SGL_DISAGG_REUSE needs SGL_DISAGG_TOKEN, because decode's KV enters the cache that "
            "all of prefill's requests share",
            fix="Give both servers the same token.",
        )
    decodes = config.disaggregation_mode == "decode"
    if decodes and not config.disaggregation_decode_enable_radix_cache:
        problem = "SGL_DISAGG_REUSE needs decode's radix cache, which is off"
        raise ConfigError(problem, fix=f"Add {DECODE_CACHE_FLAG}.")
