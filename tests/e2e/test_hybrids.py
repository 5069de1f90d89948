"""Recurrent and sliding-window models through real servers, against Transformers."""

import pytest

from tests.e2e.harness import assert_matches_transformers, assert_same
from tests.e2e.harness.chats import ALWAYS, assert_shared_beginnings_are_right

FLAGS = ["--chunked-prefill-size", 64, "--disaggregation-enable-kv-checksum"]
# Shorter and longer than Gemma-3's window of 16, and longer than a chunk.
LENGTHS = (1, 3, 16, 17, 40, 150)


def case(family, prefill_tp, decode_tp, *flags, matrix=False, **config):
    words = [family, f"P{prefill_tp}D{decode_tp}", *flags, *(f"{k}{v}" for k, v in config.items())]
    marks = [pytest.mark.matrix] if matrix else []
    return pytest.param(
        family, config, prefill_tp, decode_tp, flags, id="-".join(map(str, words)), marks=marks
    )


@pytest.mark.parametrize(
    ("family", "config", "prefill_tp", "decode_tp", "flags"),
    [
        case("qwen3_5", 1, 2),
        case("qwen3_5", 4, 1, matrix=True),
        case("nemotron_h", 1, 2, n_groups=2),
        case("nemotron_h", 2, 1, n_groups=2, matrix=True),
        case("nemotron_h", 1, 2, n_groups=1, matrix=True),
        case("nemotron_h", 2, 1, n_groups=1),
        case("gemma3", 1, 2, matrix=True),
        case("gemma3", 2, 1, "--page-size", 8),
        case("kimi_linear", 1, 2),
        case("kimi_linear", 2, 1, matrix=True),
        case("qwen3_next", 2, 1, matrix=True),
        case("falcon_h1", 1, 2, matrix=True),
        case("granite_hybrid", 2, 1, matrix=True),
        case("gpt_oss", 1, 2, matrix=True),
    ],
)
def test_equals_transformers(cluster, models, family, config, prefill_tp, decode_tp, flags):
    model = models(family, **config)
    pair = cluster.pair(model, prefill_tp, decode_tp, flags=[*FLAGS, *flags])

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))
    assert "copied whole" not in pair.decode.log()


@pytest.mark.matrix
def test_bfloat16_with_float32_state_equals_a_plain_server(cluster, models):
    # bfloat16 sums depend on the TP size, so only equal TP can equal a plain server exactly.
    model = models("qwen3_5", dtype="bfloat16")
    flags = ["--mamba-ssm-dtype", "float32", "--disable-radix-cache"]
    plain = cluster.start(model, tp=2, flags=flags)
    pair = cluster.pair(model, 2, 2, flags=flags)
    plain.wait()

    for prompt in model.prompts(5, 40, 150):
        assert_same(pair.generate(prompt), plain.generate(prompt), tolerance=1e-6)
    assert {"bfloat16", "float32"} == {
        part.dtype for part in pair.topology().layouts[0].stream("mamba").parts
    }


@pytest.mark.parametrize(
    ("prefill_page", "decode_page", "env"),
    [
        (1, 1, ALWAYS),
        pytest.param(1, 1, {}, marks=pytest.mark.matrix),
        pytest.param(4, 4, ALWAYS, marks=pytest.mark.matrix),
        pytest.param(1, 8, {}, marks=pytest.mark.matrix),
        pytest.param(1, 8, ALWAYS, marks=pytest.mark.matrix),
        pytest.param(8, 2, ALWAYS, marks=pytest.mark.matrix),
    ],
)
def test_decodes_cache_has_no_row_of_a_window_that_was_never_sent(
    cluster, models, prefill_page, decode_page, env
):
    model = models("gemma3")
    prefill, decode = (["--page-size", size] for size in (prefill_page, decode_page))
    decode.append("--disaggregation-decode-enable-radix-cache")
    pair = cluster.pair(model, env=env, prefill={"flags": prefill}, decode={"flags": decode})

    assert_shared_beginnings_are_right(pair, model)
