"""Real servers on the mapped wire, against Transformers."""

import pytest

from tests.e2e.harness import assert_matches_transformers
from tests.e2e.harness.layerwise import CHUNKS, DEEP, LAYERWISE
from tests.e2e.test_layerwise import assert_early_and_right
from tests.e2e.test_retraction import FORCED, retractions
from tests.waiting import wait_for

MAPPED = {"SGL_DISAGG_TRANSPORT": "mapped"}
FLAGS = ["--chunked-prefill-size", 64, "--disaggregation-enable-kv-checksum"]
# Shorter and longer than Gemma-3's window of 16, and longer than a chunk.
LENGTHS = (1, 3, 16, 17, 40, 150)
matrix = pytest.mark.matrix


def mapped_bytes(server):
    return server.metrics().total("sgl_disagg_mapped_bytes")


@pytest.mark.parametrize(
    ("family", "config", "prefill_tp", "decode_tp"),
    [
        ("qwen3_5", {}, 1, 2),
        pytest.param("llama", {"num_key_value_heads": 6}, 3, 2, marks=matrix),
        pytest.param("nemotron_h", {"n_groups": 2}, 2, 1, marks=matrix),
        pytest.param("gemma3", {}, 1, 2, marks=matrix),
        pytest.param("deepseek_v3", {}, 2, 1, marks=matrix),
    ],
)
def test_equals_transformers_with_retraction_and_across_restarts(
    cluster, models, family, config, prefill_tp, decode_tp
):
    model = models(family, **config)
    pair = cluster.pair(
        model, prefill_tp, decode_tp, flags=FLAGS, env=MAPPED, decode={"env": FORCED}
    )

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS), 24)

    assert retractions(pair.decode, "offloaded") > 0
    for server in (pair.prefill, pair.decode):
        scrape = server.metrics()
        assert scrape.total("sgl_disagg_transport", transport="mapped_host") > 0
        assert scrape.total("sgl_disagg_slots") == 0
    wait_for(lambda: mapped_bytes(pair.prefill) > 0)
    pair.decode.kill()
    wait_for(lambda: mapped_bytes(pair.prefill) == 0)
    for server in (pair.decode, pair.prefill):
        server.restart()
        assert_matches_transformers(pair, model, model.prompts(*LENGTHS))


@matrix
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_layers_are_written_while_later_ones_run(cluster, models, family):
    model = models(family, **DEEP.get(family, {}))
    pair = cluster.pair(model, 1, 2, env=MAPPED, prefill={"env": LAYERWISE, "flags": CHUNKS})

    assert_early_and_right(pair, model, model.prompts(5, 60, 300))
    assert_matches_transformers(pair, model, [model.prompt(900), *[model.prompt(100, 7)] * 4], 2)
