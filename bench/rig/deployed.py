"""The models that most published deployments serve, with the pool sizes of their configs.

All have FP8 KV and attention TP 1 on both sides, as with DP attention.
"""

from msgspec.structs import replace

from bench.rig.shapes import HYBRID, Shape, deepseek_v4_config, latent_config

_FP8 = "float8_e4m3fn"

DEEPSEEK_R1 = Shape(name="deepseek_r1", config=latent_config(61), kv_dtype=_FP8)
GLM_5 = Shape(
    name="glm_5",
    config=latent_config(78, index_topk=2048, index_head_dim=128, index_n_heads=32),
    kv_dtype=_FP8,
)
DEEPSEEK_V4_PRO = Shape(
    name="deepseek_v4_pro", config=deepseek_v4_config([128, *[128, 4] * 30]), kv_dtype=_FP8
)
# Qwen3.5-397B-A17B.
QWEN_3_5 = replace(HYBRID, name="qwen3.5", kv_dtype=_FP8)

# Each with the page size that SGLang gives it.
PAGED = ((DEEPSEEK_R1, 64), (GLM_5, 64), (DEEPSEEK_V4_PRO, 256), (QWEN_3_5, 64))
NAMES = {shape.name for shape, _ in PAGED}
SHORT_PROMPT, LONG_PROMPT = 1024, 8192
