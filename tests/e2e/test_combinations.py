"""Production features together, through real servers."""

import pytest

from sgl_disagg_ext.tools.launch.ports import free_port
from tests.e2e.harness import Pair, assert_matches_transformers, drafts
from tests.e2e.harness.client import post_generate
from tests.waiting import wait_for

pytestmark = pytest.mark.matrix

CHECKSUM = ["--disaggregation-enable-kv-checksum"]
LENGTHS = (1, 3, 17, 40, 150)
FORCED_RETRACTION = {"SGLANG_TEST_RETRACT": 1}


def retractions(server, outcome):
    return server.metrics().total("sgl_disagg_retractions_total", outcome=outcome)


def test_servers_that_span_two_hosts(cluster, models):
    model, leaders = models("qwen3_5"), []
    for role, first in (("prefill", 2), ("decode", 4)):
        shared = ["--nnodes", 2, "--dist-init-addr", f"127.0.0.{first}:{free_port()}"]
        nodes = [
            cluster.start(
                model,
                role,
                tp=2,
                host=f"127.0.0.{first + node}",
                flags=[*shared, "--node-rank", node, *CHECKSUM],
                env={"GLOO_SOCKET_IFNAME": "lo"},
            )
            for node in range(2)
        ]
        leaders.append(nodes[0])
    cluster.wait(*leaders)
    pair = Pair(*leaders)

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))
    assert [rank.host for rank in pair.topology().ranks] == ["127.0.0.2", "127.0.0.3"]


def test_a_pipelined_paged_hybrid_feeds_dp_attention(cluster, models):
    model = models("qwen3_5_moe")
    pair = cluster.pair(
        model,
        2,
        2,
        flags=[*CHECKSUM, "--chunked-prefill-size", 64],
        prefill={"flags": ["--pp-size", 2, "--page-size", 16]},
        decode={"flags": ["--attn-dp-size", 2]},
    )

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))


def test_a_dp_decode_has_a_load_balanced_dp_prefill_recompute(cluster, models):
    model = models("qwen3_5")
    pair = cluster.pair(
        model,
        flags=["--dp-size", 2, "--load-balance-method", "round_robin"],
        decode={"env": FORCED_RETRACTION | {"SGL_DISAGG_RETRACTION_STORE_MB": 0}},
    )

    assert_matches_transformers(pair, model, model.prompts(*[20] * 8), 24)
    assert retractions(pair.decode, "recomputed") > 0


@pytest.mark.parametrize(
    ("family", "decode_flags"),
    [
        ("qwen3_5", drafts.MTP_FLAGS),
        ("qwen3_5", ["--disaggregation-decode-enable-radix-cache"]),
        ("qwen3_5_moe", ["--attn-dp-size", 2]),
        ("gemma3", ["--page-size", 8]),
    ],
    ids=["mtp", "prefix_cache", "dp_attention", "paged_window"],
)
def test_retraction_beside(cluster, models, family, decode_flags):
    speculative = decode_flags is drafts.MTP_FLAGS
    model = models(family, mtp=speculative)
    pair = cluster.pair(
        model,
        1,
        2,
        prefill={"flags": decode_flags if speculative else []},
        decode={"flags": decode_flags, "env": FORCED_RETRACTION},
    )

    assert_matches_transformers(pair, model, model.prompts(*[20, 45] * 4), 32)
    assert retractions(pair.decode, "offloaded") > 0


def test_health_covers_a_follower_node(cluster, models):
    model = models("llama")
    env = {"SGL_DISAGG_PATH": "direct", "SGL_DISAGG_WITHHOLD_LIMIT": 0, "GLOO_SOCKET_IFNAME": "lo"}
    shared = ["--nnodes", 2, "--dist-init-addr", f"127.0.0.4:{free_port()}"]
    prefill = cluster.start(model, "prefill", tp=2, env=env)
    leader, _ = (
        cluster.start(
            model,
            "decode",
            tp=2,
            host=f"127.0.0.{4 + n}",
            flags=[*shared, "--node-rank", n],
            env=env,
        )
        for n in range(2)
    )
    cluster.wait(prefill, leader)
    assert_matches_transformers(Pair(prefill, leader), model, model.prompts(9))

    # Only decode's second node has a link to this rank.
    prefill.schedulers()[1].suspend()
    body = {"input_ids": model.prompt(30), **Pair(prefill, leader).targets()[1]}
    assert "peer_lost" in post_generate(leader.url, body, 30).error

    assert "prefill TP1" in wait_for(lambda: leader.get("/health").text.partition("On node 1: ")[2])
    prefill.schedulers()[1].resume()
    wait_for(lambda: leader.get("/health").ok)
