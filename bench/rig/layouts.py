"""The benchmark's shapes for the rarer pools and for context parallelism."""

from msgspec.structs import replace

from bench.rig.shapes import (
    DENSE,
    HYBRID,
    MLA,
    Shape,
    deepseek_v4_config,
    inkling_config,
    latent_config,
    minimax_m3_config,
)

_CP = {"attn_cp_size": 2, "enable_prefill_cp": True, "cp_strategy": "interleave"}

DEEPSEEK_V4 = Shape(
    name="deepseek_v4", config=deepseek_v4_config([4, 128] * 30), kv_dtype="float8_e4m3fn"
)
MINIMAX_M3 = Shape(name="minimax_m3", config=minimax_m3_config(32, 4, dense_layers=3))
INKLING = Shape(name="inkling", config=inkling_config(32, 8, 128, window=512, window_heads=8))
NVFP4 = replace(DENSE, name="nvfp4", kv_dtype="nvfp4")
REPLAY_SSM = replace(
    HYBRID,
    name="replay_ssm",
    decode_flags={
        "speculative_algorithm": "EAGLE",
        "speculative_num_draft_tokens": 2,
        "enable_linear_replayssm_spec": True,
    },
)
PREFILL_CP = replace(MLA, name="prefill_cp", prefill_flags=_CP)
LAYER_SPLIT = Shape(
    name="layer_split",
    config=latent_config(61, index_topk=2048, index_head_dim=128, index_n_heads=64),
    prefill_flags=_CP | {"enable_dsa_cache_layer_split": True},
)
SHARDED = replace(MLA, name="sharded", prefill_flags={"enable_kv_cache_sharding": True})
DCP = replace(MLA, name="dcp", decode_flags={"dcp_size": 2})
