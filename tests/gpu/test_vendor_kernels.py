"""Servers that need SGLang's own GPU kernels: a pair against a plain server, on made-up weights."""

import importlib.util
import json
from types import SimpleNamespace

import pytest

from bench.rig.shapes import attention_config, deepseek_v4_config, latent_config, minimax_m3_config
from tests.e2e.harness import Model, assert_same
from tests.gpu.cluster import SharedGpuCluster
from tests.gpu.device import WIRES, needs_gpu
from tests.plugin.test_real_pools import INKLING, QWEN3_NEXT

# The GPU kit's stand-in for it has no file.
HAS_KERNELS = getattr(importlib.util.find_spec("sgl_kernel"), "origin", None) is not None
pytestmark = [needs_gpu, pytest.mark.skipif(not HAS_KERNELS, reason="needs sgl_kernel")]

SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "moe_intermediate_size": 256}
SIZES |= {"num_attention_heads": 64, "num_experts_per_tok": 2, "max_position_embeddings": 8192}
DEEPSEEK = SIZES | {"q_lora_rank": 1024, "n_routed_experts": 8, "n_shared_experts": 1}
DEEPSEEK |= {"topk_method": "noaux_tc", "moe_layer_freq": 1, "n_group": 1, "topk_group": 1}
DEEPSEEK_V4 = deepseek_v4_config([0, 4, 128, 4], o_lora_rank=1024, o_groups=8, index_n_heads=64)
DEEPSEEK_V4 |= {"index_topk": 512, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0}
DEEPSEEK_V4 |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_hash_layers": 0}
DEEPSEEK_V4 |= {"compress_rope_theta": 160000, "rope_theta": 10000}
DEEPSEEK_V4["rope_scaling"] = {
    "type": "yarn",
    "factor": 2,
    "original_max_position_embeddings": 4096,
}
MLA = latent_config(2, first_k_dense_replace=2, num_key_value_heads=64) | DEEPSEEK
DSA = MLA | {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}
DSA |= {"index_head_dim": 128, "index_n_heads": 64}
MINIMAX_M3 = minimax_m3_config(4, 4, dense_layers=1) | SIZES
MINIMAX_M3 |= {"architectures": ["MiniMaxM3SparseForCausalLM"], "num_local_experts": 8}
MINIMAX_M3 |= {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "hidden_act": "swigluoai"}
MINIMAX_M3 |= {"scoring_func": "sigmoid", "routed_scaling_factor": 2.0, "n_shared_experts": 1}
MINIMAX_M3 |= {"dense_intermediate_size": 1024, "use_qk_norm": True, "qk_norm_type": "per_head"}
MINIMAX_M3 |= {"use_gemma_norm": True, "rotary_dim": 64, "partial_rotary_factor": 0.5}
MINIMAX_M3["sparse_attention_config"] |= {
    "use_sparse_attention": True,
    "sparse_block_size": 128,
    "sparse_topk_blocks": 2,
    "sparse_num_index_heads": 4,
}
INKLING_MM = {"architectures": INKLING.config["architectures"]}
INKLING_MM |= {"model_type": "inkling_mm_model", "text_config": INKLING.config}
MTP = "--speculative-algorithm NEXTN --speculative-num-steps 1 --speculative-eagle-topk 1"
CP = "--attn-cp-size 2 --enable-prefill-cp --cp-strategy interleave"

# A config, and the flags of every server, of prefill, and of decode.
CASES = {
    "deepseek_v4": (DEEPSEEK_V4 | DEEPSEEK, "--attention-backend dsv4", "", ""),
    "minimax_m3": (MINIMAX_M3, "--page-size 128", "", ""),
    "inkling": (INKLING_MM, "", "", ""),
    "fp4": (attention_config(2, 4, 128), "--kv-cache-dtype fp4_mx_block16", "", ""),
    "fp4_mla": (MLA, "--kv-cache-dtype fp4_mx_block16 --attention-backend flashinfer", "", ""),
    "replay_ssm": (
        QWEN3_NEXT.config
        | {"num_experts": 8, "num_experts_per_tok": 2, "linear_key_head_dim": 128},
        "",
        "",
        f"{MTP} --speculative-num-draft-tokens 2 --enable-linear-replayssm-spec",
    ),
    "sharded": (MLA, "--attention-backend fa3 --page-size 64", "--enable-kv-cache-sharding", ""),
    "layer_split": (DSA, "--attention-backend dsa", f"{CP} --enable-dsa-cache-layer-split", ""),
    "dcp_mla": (MLA, "--attention-backend flashinfer", "", "--dcp-size 2"),
}


def made_up_model(path, config, flags):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    network = SimpleNamespace(config=SimpleNamespace(**config.get("text_config", config)))
    own = ["--load-format", "dummy", "--dtype", "bfloat16", "--skip-tokenizer-init"]
    return Model(path, network, own), flags.split()


@pytest.mark.parametrize(("config", "flags", "prefill", "decode"), CASES.values(), ids=CASES)
def test_a_pair_equals_a_plain_server(tmp_path, config, flags, prefill, decode):
    """All have TP 2, because the weights that SGLang makes up depend on the TP size."""
    model, flags = made_up_model(tmp_path / "model", config, flags)
    sides = {"prefill": {"flags": prefill.split()}, "decode": {"flags": decode.split()}}
    with SharedGpuCluster(tmp_path) as cluster:
        plain = cluster.start(model, tp=2, flags=flags)
        flags.append("--disaggregation-enable-kv-checksum")
        pair = cluster.pair(model, 2, 2, flags=flags, env=WIRES["nvlink"], **sides)

        for prompt in model.prompts(5, 300, 700):
            assert_same(pair.generate(prompt), plain.wait().generate(prompt), tolerance=0.05)
