"""The SGLang features that this backend refuses at start-up."""

from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError

# Not STANDALONE: SGLang's decode server cannot start such a draft from a transferred prompt.
SPECULATIVE_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "NGRAM")

# A flag, what it turns on, and whether a value of it does so.
FLAGS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("attn_cp_size", "context parallelism", lambda size: (size or 1) > 1),
    ("enable_prefill_cp", "context parallelism", bool),
    ("enable_cp_tp_group_sharing", "context parallelism", bool),
    ("enable_cp_decode_attn_tp", "context parallelism", bool),
    ("dcp_size", "decode context parallelism", lambda size: (size or 1) > 1),
    ("enable_dsa_cache_layer_split", "the DSA layer split", bool),
    ("enable_kv_cache_sharding", "KV cache sharding", bool),
    ("enable_hisparse", "HiSparse", bool),
    ("enable_unified_memory", "unified memory", bool),
    ("enable_page_major_kv_layout", "the page-major KV layout", bool),
    ("enable_unified_cache_external_linker", "the external cache linker", bool),
    ("enable_pd_role_switch", "role switching", bool),
    ("enable_memory_saver", "releasing registered memory", bool),
    ("enable_linear_replayssm", "ReplaySSM", bool),
    ("enable_linear_replayssm_spec", "ReplaySSM", bool),
    ("use_ray", "Ray, whose schedulers load no plugins", bool),
    ("dllm_algorithm", "diffusion language models", bool),
    ("disaggregation_decode_allocation_policy", "late allocation", lambda name: name != "early"),
    ("disaggregation_decode_host_receive_threshold", "receiving into host memory", lambda x: x < 1),
    (
        "speculative_algorithm",
        "this speculative algorithm",
        lambda name: name is not None and str(name).upper() not in SPECULATIVE_ALGORITHMS,
    ),
    ("device", "this device", lambda name: str(name or "cpu").split(":")[0] not in ("cpu", "cuda")),
)

VARIABLES: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("SGLANG_DISAGG_STAGING_BUFFER", "the built-in staging buffer, having its own", bool),
    ("SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE", "freeing pages early", lambda on: not on),
    ("SGLANG_MOONCAKE_TRANSFER_ENGINE", "the TENT engine", lambda name: name != "te"),
    ("SGLANG_RUST_SERVER", "the Rust server", bool),
    ("SGLANG_USE_HND_KVCACHE", "the HND cache layout", bool),
)


def refusal(feature: str) -> ConfigError:
    return ConfigError(
        f"{BACKEND_NAME} does not support {feature}. Do without it, or use "
        "--disaggregation-transfer-backend mooncake on both servers."
    )


def refuse_unsupported(config: Any) -> None:
    found = [
        f"{feature} (--{name.replace('_', '-')}{'' if value is True else f' {value}'})"
        for name, feature, is_on in FLAGS
        if is_on(value := getattr(config, name))
    ]
    found += [
        f"{feature} ({name}={value})"
        for name, feature, is_on in VARIABLES
        if is_on(value := getattr(envs, name).get())
    ]
    if found:
        raise refusal(", ".join(found))
