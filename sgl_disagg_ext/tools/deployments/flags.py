"""The flags of SGLang that start-up's rules or a plan depend on."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.plugin.reuse import rules as reuse
from sgl_disagg_ext.tools.planning.wishes import MAX_TP


class Flag(NamedTuple):
    """One with no type is a switch."""

    type: Callable[[str], Any] | None = None
    # SGLang's aliases, and the spellings of its earlier releases.
    other_spellings: tuple[str, ...] = ()


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# SGLang takes 8k for 8,000, and 8Ki for 8,192.
_SCALES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}
_SCALED = re.compile(rf"(\d{{1,20}}(?:\.\d{{1,20}})?)({'|'.join(_SCALES)})")
_DTYPES = {"half": "float16", "float": "float32", "bf16": "bfloat16"}
_PLAIN_DTYPES = ("bfloat16", "float16", "float32")


def _whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        scaled = _SCALED.fullmatch(text)
        try:
            number = int(Decimal(scaled[1]) * _SCALES[scaled[2]]) if scaled else int(text)
        except ValueError:
            number = least - 1
        if not least <= number <= most:
            raise ValueError(f"{text!r:.40} is not a whole number from {least} to {most:,}")
        return number

    return read


def _ratio(most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 1e-6 <= number <= most:
            raise ValueError(f"{text!r:.40} is not above 0 and up to {most:g}")
        return number

    return read


def _kv_dtype(text: str) -> str | None:
    return None if text == "auto" else _DTYPES.get(text, text)


def _dtype(text: str) -> str | None:
    if (name := _kv_dtype(text)) not in (None, *_PLAIN_DTYPES):
        raise ValueError(f"{text!r:.40} is not one of {', '.join(_PLAIN_DTYPES)}")
    return name


def _mode(text: str) -> str:
    # The last three are Dynamo's.
    if text not in ("prefill", "decode", "null", "agg", "aggregated", "encode"):
        raise ValueError(f"{text!r:.40} is neither prefill nor decode")
    return text


_RANKS, _COUNT, _NONE_OR_MORE = _whole(1, MAX_TP), _whole(1, 1 << 40), _whole(0, 1 << 24)

# Those that start-up's rules read.
RULED = {
    **{
        name: Flag()
        for name, _, _ in chain(unsupported.FLAGS, *unsupported.FLAGS_OF_ONE_SIDE.values())
    },
    "attn_cp_size": Flag(_RANKS, ("--attention-context-parallel-size",)),
    "cp_kv_layout": Flag(str),
    "dcp_size": Flag(_RANKS, ("--decode-context-parallel-size",)),
    "device": Flag(str),
    "disaggregation_decode_allocation_policy": Flag(str),
    "disaggregation_decode_enable_radix_cache": Flag(),
    "disaggregation_decode_host_receive_threshold": Flag(float),
    "disaggregation_mode": Flag(_mode),
    "disaggregation_transfer_backend": Flag(str),
    "dllm_algorithm": Flag(str),
    "enable_prefill_cp": Flag(
        None,
        (
            "--enable-prefill-context-parallel",
            "--enable-dsa-prefill-context-parallel",
            "--enable-nsa-prefill-context-parallel",
        ),
    ),
    "mamba_radix_cache_strategy": Flag(str, ("--mamba-scheduler-strategy",)),
    "speculative_algorithm": Flag(str),
}

# Those that the rules also read with SGL_DISAGG_REUSE. A later table may say more of one.
RULED_WITH_REUSE = {name: Flag() for name, _, _ in reuse.FLAGS} | {
    "optimistic_prefill_attempts": Flag(int),
    "radix_cache_backend": Flag(str),
}

# Those that say where something is.
PLACES = {
    "config": Flag(str),
    "disagg_config": Flag(str),
    "disagg_config_key": Flag(str),
    "disaggregation_ib_device": Flag(str),
    "model_path": Flag(str, ("--model",)),
    "nnodes": Flag(_RANKS),
    "revision": Flag(str),
}

# Those that change a plan.
COUNTED = {
    "tp_size": Flag(_RANKS, ("--tensor-parallel-size", "--tp")),
    "pp_size": Flag(_RANKS, ("--pipeline-parallel-size", "--pp")),
    "dp_size": Flag(_RANKS, ("--data-parallel-size", "--dp")),
    "ep_size": Flag(_RANKS, ("--expert-parallel-size", "--ep")),
    "attn_dp_size": Flag(_RANKS, ("--attention-data-parallel-size",)),
    "enable_dp_attention": Flag(),
    "enable_dp_lm_head": Flag(),
    "ep_num_redundant_experts": Flag(_NONE_OR_MORE),
    "moe_a2a_backend": Flag(str),
    "moe_dense_tp_size": Flag(_RANKS),
    "cp_strategy": Flag(str),
    "speculative_num_steps": Flag(_whole(1, 1024)),
    "speculative_eagle_topk": Flag(_whole(1, 1024)),
    "speculative_num_draft_tokens": Flag(_whole(1, 1024)),
    "speculative_draft_model_path": Flag(str, ("--speculative-draft-model",)),
    "speculative_draft_model_revision": Flag(str),
    "enable_linear_replayssm_spec": Flag(),
    "linear_replayssm_cache_len": Flag(_whole(1, 1024)),
    "json_model_override_args": Flag(str),
    "quantization": Flag(str),
    "dtype": Flag(_dtype),
    "kv_cache_dtype": Flag(_kv_dtype),
    "mamba_ssm_dtype": Flag(_dtype),
    "page_size": Flag(_whole(1, 1 << 16)),
    "attention_backend": Flag(str),
    "decode_attention_backend": Flag(str),
    "dsa_prefill_backend": Flag(str, ("--nsa-prefill-backend",)),
    "dsa_decode_backend": Flag(str, ("--nsa-decode-backend",)),
    "mem_fraction_static": Flag(_ratio(1)),
    "max_running_requests": Flag(_COUNT),
    "max_total_tokens": Flag(_COUNT),
    "max_mamba_cache_size": Flag(_COUNT),
    "mamba_full_memory_ratio": Flag(_ratio(1e6)),
    "swa_full_tokens_ratio": Flag(_ratio(1)),
    "context_length": Flag(_COUNT),
    "chunked_prefill_size": Flag(_whole(-1, 1 << 40)),
    "disable_radix_cache": Flag(),
    "disable_hybrid_swa_memory": Flag(),
    "disable_overlap_schedule": Flag(),
    "enable_scattered_sconv": Flag(),
    "disaggregation_decode_extra_slots": Flag(_NONE_OR_MORE),
    "num_reserved_decode_tokens": Flag(_NONE_OR_MORE),
}

# These change the weights or the pools in ways that plan does not count, so it names them.
UNCOUNTED = {
    **dict.fromkeys(
        (
            "enable_lora",
            "enable_multi_layer_eagle",
            "enable_int8_mamba_checkpoint",
            "enable_fp4_indexer",
            "enable_dsa_fp4_indexer",
            "enable_deepseek_v4_fp4_indexer",
            "enable_dense_mlp_attn_tp",
            "enable_shared_experts_attn_tp",
            "language_only",
            "language_model_only",
        ),
        Flag(),
    ),
    **dict.fromkeys(
        (
            "lora_paths",
            "cpu_offload_gb",
            "offload_group_size",
            "dwdp_size",
            "shared_experts_dwdp_size",
            "shared_experts_tp_size",
            "dsv4_attn_backend",
            "speculative_draft_kv_cache_dtype",
            "speculative_draft_model_quantization",
        ),
        Flag(str),
    ),
    "dense_dwdp_size": Flag(str, ("--kda-dwdp-size",)),
    "moe_dp_size": Flag(str, ("--moe-data-parallel-size",)),
}
UNCOUNTED_VARIABLES = (
    "SGLANG_DSV4_COMPRESS_STATE_DTYPE",
    "SGLANG_DSV4_FP4_DEQUANT",
    "SGLANG_DSV4_KV_LAYOUT",
    "SGLANG_ENABLE_EMBED_REPLICATION",
    "SGLANG_OPT_USE_ONLINE_COMPRESS",
    "SGLANG_PP_LAYER_PARTITION",
    "SGLANG_SWA_EVICTION_INTERVAL",
)

FLAGS = RULED_WITH_REUSE | RULED | PLACES | COUNTED | UNCOUNTED

# Real flags that are spelled nearly like one of those, and are no mistake for it.
NEIGHBOURS = (
    "disaggregation-decode-enable-offload-kvcache",
    "dsv4-prefill-backend",
    "enable-decoder-swa-bounded-replay",
    "enable-dsa-fused-indexer",
    "enable-fp32-lm-head",
    "enable-hicache",
    "enable-lean-attention",
    "max-running-requests-cap",
    "mm-attention-backend",
    "no-enable-decoder-swa-bounded-replay",
)
