"""Attention models through real servers, against Transformers."""

from pathlib import Path

import pytest

from tests.e2e.harness import assert_matches_transformers
from tests.e2e.harness.plugins import install_plugin

CHECKSUM = "--disaggregation-enable-kv-checksum"
PAGED = ["--page-size", 16]
CHUNKED = ["--chunked-prefill-size", 32]


@pytest.mark.parametrize(
    ("kv_heads", "prefill_tp", "decode_tp", "flags", "path"),
    [
        (2, 2, 2, [*PAGED, *CHUNKED, CHECKSUM], "direct"),
        pytest.param(2, 1, 1, [], "packed", marks=pytest.mark.matrix),
        (2, 1, 2, [*PAGED, CHECKSUM], "packed"),
        (2, 2, 1, CHUNKED, "packed"),
        pytest.param(2, 1, 4, [*PAGED, *CHUNKED], "packed", marks=pytest.mark.matrix),
        (6, 3, 2, [*CHUNKED, CHECKSUM], "packed"),
        pytest.param(6, 3, 2, [*PAGED, CHECKSUM], "direct", marks=pytest.mark.matrix),
    ],
    ids=lambda value: "_".join(map(str, value)) if isinstance(value, list) else None,
)
def test_llama_equals_transformers(cluster, models, kv_heads, prefill_tp, decode_tp, flags, path):
    model = models("llama", num_key_value_heads=kv_heads)
    env = {"SGL_DISAGG_PATH": "direct"} if path == "direct" else {}
    pair = cluster.pair(model, prefill_tp, decode_tp, flags=flags, env=env)

    lengths = (1, 3, 16, 17, 64, 150)
    assert_matches_transformers(pair, model, model.prompts(*lengths))

    # Replicated heads arrive once on each rank that holds them; padded ones would be more.
    config = model.config
    heads_held = max(kv_heads, decode_tp)
    needed = sum(lengths) * config.num_hidden_layers * 2 * heads_held * config.head_dim * 4
    for server in (pair.prefill, pair.decode):
        assert server.metrics().total("sgl_disagg_bytes_total", path=path) == needed
        assert "transport tcp" in server.log()


def test_the_comparison_fails_when_a_transferred_range_is_zeroed(cluster, models, tmp_path):
    install_plugin(Path(__file__).with_name("zeroing_plugin.py"), tmp_path)
    model = models("llama")
    pair = cluster.pair(model, 1, 2, cwd=tmp_path)

    with pytest.raises(AssertionError, match=r"tokens \[|log-probabilities \["):
        assert_matches_transformers(pair, model, model.prompts(64))
