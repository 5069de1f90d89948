"""Real servers on the NIXL wire, against Transformers."""

import pytest

from tests.e2e.harness import assert_matches_transformers
from tests.e2e.harness.layerwise import CHUNKS, DEEP, LAYERWISE
from tests.e2e.test_layerwise import assert_early_and_right
from tests.e2e.test_mapped import FLAGS, LENGTHS
from tests.e2e.test_retraction import FORCED, retractions

OVER_TCP = {"UCX_TLS": "tcp"}
matrix = pytest.mark.matrix


def transports(server, name):
    return server.metrics().total("sgl_disagg_transport", transport=name)


@pytest.mark.parametrize(
    ("family", "config", "prefill_tp", "decode_tp", "env"),
    [
        ("qwen3_5", {}, 1, 2, OVER_TCP),
        pytest.param("llama", {"num_key_value_heads": 6}, 3, 2, OVER_TCP, marks=matrix),
        pytest.param("nemotron_h", {"n_groups": 2}, 2, 1, OVER_TCP, marks=matrix),
        pytest.param("gemma3", {}, 1, 2, {}, marks=matrix),
        pytest.param("deepseek_v3", {}, 2, 1, {}, marks=matrix),
    ],
)
def test_equals_transformers_with_retraction_and_across_restarts(
    cluster, models, family, config, prefill_tp, decode_tp, env
):
    model = models(family, **config)
    options = {"backend": "nixl_ext", "flags": FLAGS, "env": env, "decode": {"env": FORCED}}
    pair = cluster.pair(model, prefill_tp, decode_tp, **options)

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS), 24)

    assert retractions(pair.decode, "offloaded") > 0
    assert transports(pair.prefill, "nixl") and transports(pair.decode, "nixl")
    for server in (pair.decode, pair.prefill):
        server.restart()
        assert_matches_transformers(pair, model, model.prompts(*LENGTHS))


@matrix
def test_layers_are_written_while_later_ones_run(cluster, models):
    model = models("qwen3_5", **DEEP.get("qwen3_5", {}))
    prefill = {"env": LAYERWISE, "flags": CHUNKS}
    pair = cluster.pair(model, 1, 2, backend="nixl_ext", env=OVER_TCP, prefill=prefill)

    assert_early_and_right(pair, model, model.prompts(5, 60, 300))
