"""`doctor` against real servers: a healthy pair, and the same prefill with faults around it."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from tests.e2e.harness import Pair, assert_matches_transformers


@pytest.fixture(scope="module")
def servers(module_cluster, models):
    model = models("llama")
    prefill = module_cluster.start(model, "prefill", tp=2)
    decode = module_cluster.start(model, "decode")
    stranger = module_cluster.start(models("llama", num_key_value_heads=6), "decode")
    module_cluster.wait(prefill, decode, stranger)
    return SimpleNamespace(model=model, prefill=prefill, decode=decode, stranger=stranger)


def doctor(prefill, decode, *arguments, exit_code, part="checks"):
    words = ["doctor", "--prefill", prefill.url, "--decode", decode.url, "--skip-machine", "--json"]
    result = CliRunner().invoke(app, [*words, *arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)[part]


def failures(checks):
    return {check["name"]: check for check in checks if check["status"] == "failed"}


def test_a_healthy_pair_and_its_router_pass(module_cluster, servers):
    router = module_cluster.router([servers.prefill], [servers.decode])
    before = servers.decode.metrics().total("sgl_disagg_bytes_total")

    checks = doctor(servers.prefill, servers.decode, router.url, exit_code=0)

    assert [check["status"] for check in checks] == ["ok"] * 8
    assert "whole: DP 1, PP 1, TP 2" in [check["detail"] for check in checks]
    # Two prompts of 96 tokens for the pair, and nine for the salt.
    # There are 2 layers of K and V, 2 heads of 16 floats.
    moved = servers.decode.metrics().total("sgl_disagg_bytes_total") - before
    assert moved == 11 * 96 * 2 * 2 * 2 * 16 * 4


def test_each_ranks_link_is_timed(servers):
    links = doctor(servers.prefill, servers.decode, "--links", exit_code=0, part="links")

    assert [link["prefill_rank"].split()[1] for link in links] == ["TP0", "TP1"]
    assert {f"http://{link['decode']}" for link in links} == {servers.decode.url}
    assert all(link["bytes_per_second"] > 0 for link in links)


@pytest.mark.matrix
def test_the_links_of_all_dp_ranks_are_opened_and_timed(cluster, servers):
    pair = cluster.pair(servers.model, flags=["--dp-size", 2])

    links = doctor(pair.prefill, pair.decode, "--links", exit_code=0, part="links")

    found = [(x["prefill_rank"].split()[1], x["decode_rank"].split()[1]) for x in links]
    assert found == [("DP0", "DP0"), ("DP0", "DP1"), ("DP1", "DP0"), ("DP1", "DP1")]


def test_a_decode_with_another_model_fails_with_the_difference(servers):
    found = failures(doctor(servers.prefill, servers.stranger, exit_code=1))

    assert list(found) == ["Request"]
    assert "the shape of kv/k differs" in found["Request"]["detail"]
    assert "same model" in found["Request"]["fix"]
    assert_matches_transformers(
        Pair(servers.prefill, servers.decode), servers.model, servers.model.prompts(20)
    )


def test_swapped_urls_are_named(servers):
    found = failures(doctor(servers.decode, servers.prefill, exit_code=1))

    assert "--disaggregation-mode is decode" in found[f"Prefill {servers.decode.url}"]["detail"]


def test_a_frozen_prefill_is_named(servers):
    servers.prefill.freeze()
    try:
        found = failures(doctor(servers.prefill, servers.decode, "--timeout", "5", exit_code=1))
    finally:
        servers.prefill.resume()

    assert list(found) == [f"Prefill {servers.prefill.url}"]
    assert "frozen" in found[f"Prefill {servers.prefill.url}"]["fix"]
