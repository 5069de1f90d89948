"""The byte oracle between processes, on SGLang's real pools, `KVArgs` and index builders."""

import msgspec
import pytest

from bench.rig.driver import Contender, RankError, Rig, Servers, call
from bench.rig.shapes import Request, Shape, attention_config, gated_delta_shape, latent_config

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
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with (tmp_path_factory.mktemp("rig") / "ranks.log").open("wb") as log, Rig(log) as rig:
        yield rig


@pytest.mark.parametrize(("shape", "tp_sizes", "page_sizes"), CASES.values(), ids=CASES)
def test_every_byte_arrives_once_and_no_other(rig, shape, tp_sizes, page_sizes):
    requests = [
        Request(tokens=TOKENS, shuffled=True, chunk_ends=(128, 200), seed=1),
        Request(tokens=259, shuffled=True, prefix=128, seed=2),
        Request(tokens=20, seed=3),
    ]
    with Servers(rig, shape, tp_sizes, page_sizes, TOKENS) as servers:
        for path in ("packed", "direct"):
            servers.start(Contender(path, env={"SGL_DISAGG_PATH": path}, checksum=True))
            for request in requests:
                needed = servers.assign(request)
                before = sum(call(servers.prefill, "bytes_counted", name=path))

                servers.transfer(path)

                assert servers.wrong_buffers(strays=True) == []
                sent = sum(call(servers.prefill, "bytes_counted", name=path)) - before
                # A window is sent from the start of its first page.
                assert sent == needed or ("sliding_window" in shape.config and sent > needed)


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
