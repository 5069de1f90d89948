"""A pair on two hosts of its own, joined by a router that can drop their packets."""

import os

import pytest

from tests.e2e.harness import assert_matches_transformers
from tests.network import Network
from tests.waiting import wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")


@pytest.fixture(params=["ipv4", "ipv6"])
def network(request):
    network = Network(request.param)
    yield network
    network.close()


@pytest.mark.matrix
def test_a_pair_across_namespaces_outlives_a_partition(cluster, models, network):
    model = models("qwen3_5")
    quick = {"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": 2}
    pair = cluster.pair(model, 1, 2, env=quick, **network.sides)
    prompts = model.prompts(5, 150)
    assert_matches_transformers(pair, model, prompts)

    assert "Without SGL_DISAGG_TOKEN" in pair.prefill.log()

    network.forward(False)
    cut_off = pair.generate(prompts[0], timeout=10)
    network.forward(True)

    assert "peer_lost" in cut_off.error
    assert "cut off for 4 s" in cut_off.error
    assert network.sides["prefill"]["host"] in cut_off.error
    assert_matches_transformers(pair, model, prompts)
    wait_for(lambda: pair.decode.metrics().total("sgl_disagg_slots_in_use") == 0)
