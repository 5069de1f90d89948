"""The byte oracle between processes, on SGLang's real pools, `KVArgs` and index builders."""

import msgspec
import pytest

from bench.rig.driver import Contender, RankError, Rig, Servers, call
from bench.rig.shapes import (
    Request,
    Shape,
    attention_config,
    deepseek_v4_config,
    gated_delta_shape,
    inkling_config,
    latent_config,
    minimax_m3_config,
)

pytestmark = pytest.mark.slow

TOKENS = 300


def mamba2(name, architecture, groups, **config):
    named = {"architectures": [architecture], "model_type": name, **config}
    by_group = (groups * 16, groups)
    return Shape(
        name=name,
        config=attention_config(4, 2, 32, **named),
        convolution=((3072, 96), by_group, by_group),
    )


def windowed(name, architecture, **config):
    layers = ["sliding_attention", "full_attention"] * 2
    named = {"architectures": [architecture], "model_type": name, "layer_types": layers}
    return Shape(name=name, config=attention_config(4, 2, 64, sliding_window=40, **named, **config))


def changed(shape, **fields):
    return msgspec.structs.replace(shape, **fields)


MAMBA_SIZES = {"mamba_n_heads": 96, "mamba_d_head": 32, "mamba_d_state": 16}
LLAMA = Shape(name="llama", config=attention_config(3, 4, 128))
QWEN3_NEXT = gated_delta_shape("qwen3_next", 8, 2, 32, 12, 16)
NEMOTRON_H = mamba2(
    "nemotron_h",
    "NemotronHForCausalLM",
    2,
    hybrid_override_pattern="M*M-",
    mamba_num_heads=96,
    mamba_head_dim=32,
    ssm_state_size=16,
    n_groups=2,
    mamba_n_groups=2,
)
FALCON_H1 = mamba2(
    "falcon_h1", "FalconH1ForCausalLM", 1, mamba_d_ssm=3072, mamba_n_groups=1, **MAMBA_SIZES
)
GRANITE = mamba2(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    4,
    layer_types=["mamba", "attention"] * 2,
    mamba_n_groups=4,
    **MAMBA_SIZES,
)
KIMI_LINEAR = Shape(
    name="kimi_linear",
    config=latent_config(
        4,
        architectures=["KimiLinearForCausalLM"],
        model_type="kimi_linear",
        linear_attn_config={
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "head_dim": 32,
            "num_heads": 12,
            "short_conv_kernel_size": 4,
        },
    ),
    convolution=((384, 12),) * 3,
)
GPT_OSS = windowed("gpt_oss", "GptOssForCausalLM")
MLA = Shape(name="mla", config=latent_config(4))
SPARSE_INDEX = {"index_topk": 64, "index_head_dim": 128, "index_n_heads": 4}
DSA = Shape(name="dsa", config=latent_config(4, **SPARSE_INDEX))
GQA_DRAFT = attention_config(1, 8, 48)
MINIMAX_M3 = Shape(name="minimax_m3", config=minimax_m3_config(4, 2, dense_layers=1))
INKLING = Shape(name="inkling", config=inkling_config(4, 2, 32, window=40, window_heads=4))
MTP = {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 3}
REPLAY_SSM = MTP | {"enable_linear_replayssm_spec": True}
DEEPSEEK_V4 = Shape(
    name="deepseek_v4", config=deepseek_v4_config([0, 4, 128, 4, 128]), kv_dtype="float8_e4m3fn"
)
DEEPSEEK_V4_MTP = changed(DEEPSEEK_V4, draft_config=deepseek_v4_config([0]), flags=MTP)

CASES = {
    "qwen3_next-P3D2": (
        changed(QWEN3_NEXT, config=QWEN3_NEXT.config | {"num_key_value_heads": 6}),
        (3, 2),
        (1, 1),
    ),
    "qwen3_next-P4D1": (QWEN3_NEXT, (4, 1), (16, 16)),
    "nemotron_h-P1D2": (NEMOTRON_H, (1, 2), (1, 1)),
    "falcon_h1-one_group-P2D4": (FALCON_H1, (2, 4), (1, 1)),
    "granite-P4D2": (GRANITE, (4, 2), (1, 1)),
    "kimi_linear-P2D3": (KIMI_LINEAR, (2, 3), (1, 16)),
    "gpt_oss-P1D2": (GPT_OSS, (1, 2), (4, 16)),
    "window_with_its_own_heads-P2D1": (
        windowed("gpt_oss", "GptOssForCausalLM", swa_num_key_value_heads=8),
        (2, 1),
        (16, 1),
    ),
    "dsa-P2D1": (DSA, (2, 1), (64, 64)),
    "dsa_with_draft-P1D2": (
        changed(DSA, draft_config=latent_config(1, **SPARSE_INDEX)),
        (1, 2),
        (64, 64),
    ),
    "mla_with_gqa_draft-P1D2": (changed(MLA, draft_config=GQA_DRAFT), (1, 2), (1, 1)),
    "hybrid_with_draft-P2D1": (changed(QWEN3_NEXT, draft_config=GQA_DRAFT), (2, 1), (1, 1)),
    "k_wider_than_v-P1D2": (
        changed(LLAMA, config=attention_config(3, 4, 192, v_head_dim=128)),
        (1, 2),
        (16, 1),
    ),
    "fp8-P2D1": (changed(LLAMA, kv_dtype="float8_e4m3fn"), (2, 1), (1, 1)),
    "mxfp8-P1D2": (changed(LLAMA, kv_dtype="mxfp8"), (1, 2), (1, 16)),
    "mxfp8_interleaved-P2D1": (changed(LLAMA, kv_dtype="mxfp8"), (2, 1), (128, 128)),
    "mxfp8_window-P1D2": (changed(GPT_OSS, kv_dtype="mxfp8"), (1, 2), (16, 16)),
    "nvfp4-P1D2": (changed(LLAMA, kv_dtype="nvfp4"), (1, 2), (16, 1)),
    "fp4_blocks-P2D1": (changed(LLAMA, kv_dtype="fp4_mx_block16"), (2, 1), (1, 16)),
    "fp4_mla-P1D2": (changed(MLA, kv_dtype="fp4_mx_block16"), (1, 2), (16, 1)),
    "minimax_m3-P1D4": (MINIMAX_M3, (1, 4), (128, 16)),
    "inkling-P4D1": (INKLING, (4, 1), (16, 1)),
    "inkling_scattered-P1D2": (
        changed(INKLING, flags={"enable_scattered_sconv": True}),
        (1, 2),
        (1, 1),
    ),
    "replay_ssm-P1D2": (changed(QWEN3_NEXT, decode_flags=REPLAY_SSM), (1, 2), (1, 1)),
    "replay_ssm_kda-P2D1": (changed(KIMI_LINEAR, decode_flags=REPLAY_SSM), (2, 1), (1, 1)),
}
# The shapes above at equal TP, and the other way round.
MORE_CASES = {
    f"{name.split('-')[0]}-P{tp_sizes[0]}D{tp_sizes[1]}": (shape, tp_sizes, page_sizes)
    for name, (shape, given, page_sizes) in CASES.items()
    for tp_sizes in ((2, 2), given[::-1])
}


CP = {"attn_cp_size": 2, "enable_prefill_cp": True, "cp_strategy": "interleave"}
SHARDED = {"enable_kv_cache_sharding": True}
LAYER_SPLIT = CP | {"enable_dsa_cache_layer_split": True}
DSA_MTP = changed(DSA, draft_config=latent_config(1, **SPARSE_INDEX))


def on_prefill(shape, flags):
    return changed(shape, prefill_flags=flags)


def with_dcp(shape, size=2):
    return changed(shape, decode_flags={"dcp_size": size})


# In these, P and D count all of a server's ranks.
PARALLEL_CASES = {
    "cp-P4D1": (on_prefill(LLAMA, CP), (4, 1), (16, 1)),
    "cp_splitting_state-P2D3": (
        on_prefill(KIMI_LINEAR, CP | {"enable_cp_tp_group_sharing": True}),
        (2, 3),
        (16, 16),
    ),
    "sharded_heads-P4D1": (on_prefill(LLAMA, CP | SHARDED), (4, 1), (16, 1)),
    "sharded_mla-P3D2": (on_prefill(MLA, SHARDED), (3, 2), (16, 64)),
    "sharded_dsa-P2D2": (on_prefill(DSA_MTP, CP | SHARDED), (2, 2), (64, 64)),
    "layer_split-P3D2": (on_prefill(DSA_MTP, LAYER_SPLIT | {"attn_cp_size": 3}), (3, 2), (64, 64)),
    "dcp_heads-P1D4": (with_dcp(changed(LLAMA, draft_config=GQA_DRAFT)), (1, 4), (1, 16)),
    "dcp_hybrid-P2D2": (with_dcp(KIMI_LINEAR), (2, 2), (16, 1)),
    "dcp_dsa-P1D2": (with_dcp(DSA_MTP), (1, 2), (64, 64)),
}
MORE_PARALLEL_CASES = {
    "cp-P2D2": (on_prefill(LLAMA, CP), (2, 2), (1, 1)),
    "cp_window-P2D4": (on_prefill(GPT_OSS, CP), (2, 4), (16, 16)),
    "cp_dsa-P2D1": (on_prefill(DSA_MTP, CP), (2, 1), (64, 64)),
    "sharded_heads-P2D2": (on_prefill(LLAMA, CP | SHARDED), (2, 2), (16, 16)),
    "layer_split-P2D2": (on_prefill(DSA, LAYER_SPLIT), (2, 2), (64, 64)),
    "dcp_mla-P3D4": (with_dcp(MLA, 4), (3, 4), (1, 16)),
    "cp_to_dcp-P4D2": (with_dcp(on_prefill(LLAMA, CP)), (4, 2), (16, 16)),
    "layer_split_to_dcp-P2D2": (with_dcp(on_prefill(DSA, LAYER_SPLIT)), (2, 2), (64, 64)),
}
CASES |= PARALLEL_CASES
MORE_CASES |= MORE_PARALLEL_CASES


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with (tmp_path_factory.mktemp("rig") / "ranks.log").open("wb") as log, Rig(log) as rig:
        yield rig


def assert_every_byte_arrives(rig, shape, tp_sizes, page_sizes, requests):
    longest = max(request.tokens for request in requests)
    with Servers(rig, shape, tp_sizes, page_sizes, longest) as servers:
        for path in ("packed", "direct", "mapped", "nixl"):
            variable = "PATH" if path in ("packed", "direct") else "TRANSPORT"
            env = {f"SGL_DISAGG_{variable}": path, "UCX_TLS": "tcp"}
            servers.start(Contender(path, env=env, checksum=True))
            for request in requests:
                needed = servers.assign(request)
                before = sum(call(servers.prefill, "bytes_counted", name=path))

                servers.transfer(path)

                assert servers.wrong_buffers(strays=True) == []
                sent = sum(call(servers.prefill, "bytes_counted", name=path)) - before
                # A window is sent from the start of its first page.
                assert sent == needed or ("sliding_window" in shape.config and sent > needed)
        servers.assign(requests[0])
        servers.transfer("mapped")

        call(servers.decode, "retract")

        assert servers.wrong_buffers(strays=True) == []


@pytest.mark.parametrize(
    ("shape", "tp_sizes", "page_sizes"),
    [pytest.param(*case, id=name) for name, case in CASES.items()]
    + [pytest.param(*case, id=name, marks=pytest.mark.matrix) for name, case in MORE_CASES.items()],
)
def test_every_byte_arrives_once_and_no_other(rig, shape, tp_sizes, page_sizes):
    requests = [
        Request(tokens=TOKENS, shuffled=True, chunk_ends=(128, 200), seed=1),
        Request(tokens=259, shuffled=True, prefix=128, seed=2),
        Request(tokens=20, seed=3),
    ]
    assert_every_byte_arrives(rig, shape, tp_sizes, page_sizes, requests)


@pytest.mark.parametrize(
    ("shape", "tp_sizes"),
    [
        pytest.param(DEEPSEEK_V4, (1, 2), id="P1D2"),
        pytest.param(DEEPSEEK_V4, (2, 2), id="P2D2", marks=pytest.mark.matrix),
        pytest.param(on_prefill(DEEPSEEK_V4, CP), (4, 1), id="cp-P4D1", marks=pytest.mark.matrix),
        pytest.param(DEEPSEEK_V4_MTP, (3, 2), id="mtp-P3D2"),
        pytest.param(
            changed(DEEPSEEK_V4_MTP, flags={}, decode_flags=MTP, draft_on_prefill=False),
            (2, 1),
            id="mtp_on_decode-P2D1",
        ),
    ],
)
def test_deepseek_v4(rig, shape, tp_sizes):
    requests = [
        Request(tokens=1100, shuffled=True, chunk_ends=(256, 700), seed=1),
        # No block of 128 tokens is pending here.
        Request(tokens=896, shuffled=True, seed=2),
        Request(tokens=200, seed=3),
        # The compressor's two blocks lie in different pages here.
        Request(tokens=514, shuffled=True, seed=4),
    ]
    assert_every_byte_arrives(rig, shape, tp_sizes, (256, 256), requests)


def test_deepseek_v4_in_two_row_formats_is_refused(rig):
    shape = changed(DEEPSEEK_V4, decode_flags={"dsv4_attn_backend": "trtllm"})
    with Servers(rig, shape, (1, 1), (256, 256), TOKENS) as servers:
        servers.start(Contender("ours"))
        servers.assign(Request(tokens=20))

        with pytest.raises(RankError, match=r"KV layout differs: .* decode has uniform FP8"):
            servers.transfer("ours")


def test_the_oracle_catches_the_built_in_backend_on_mamba2(rig):
    with Servers(rig, NEMOTRON_H, (1, 2), (1, 1), TOKENS) as servers:
        servers.start(Contender("built-in", "mooncake"))
        servers.assign(Request(tokens=20))

        servers.transfer("built-in")

        wrong = servers.wrong_buffers()
    assert wrong
    assert all("conv" in name for name in wrong)


def test_a_buffer_that_depends_on_the_page_size_is_refused(rig):
    with Servers(rig, changed(LLAMA, kv_dtype="mxfp8"), (1, 1), (128, 64), TOKENS) as servers:
        servers.start(Contender("ours"))
        servers.assign(Request(tokens=20))

        with pytest.raises(
            RankError, match="depend on the page size: prefill has 128, decode has 64"
        ):
            servers.transfer("ours")
