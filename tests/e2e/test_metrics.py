"""Live scrapes of a TP 2 pair and a daemon have what the dashboard and the alerts ask for."""

import pytest

from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.tools.launch.service import loopback_session
from tests.deploy.queries import selectors
from tests.waiting import wait_for

TOKEN = "s3cret"
ROLES = ("prefill", "decode")
RANKS = {"TP0", "TP1"}
LENGTHS = (3, 40, 150)
# Decode publishes its gauges every 40 steps.
NEW_TOKENS = 60
# This counts the peers that leave its blacklist, and ours has none.
OF_THE_BUILT_IN_BACKEND = {"sglang:failed_session_recoveries_total"}


def serve(pair, model):
    for prompt in model.prompts(*LENGTHS):
        answer = pair.generate(prompt, NEW_TOKENS)
        assert (answer.error, answer.prefill.error) == (None, None)
    return pair


@pytest.fixture(scope="module")
def daemon(module_cluster):
    return module_cluster.daemon(token=TOKEN)


@pytest.fixture(scope="module")
def pair(module_cluster, models, daemon):
    model, env = (
        models("llama"),
        {"SGL_DISAGG_TOKEN": TOKEN, "SGL_DISAGG_BOOTSTRAP_URL": daemon.url},
    )
    return serve(module_cluster.pair(model, 2, 2, env=env), model)


def scrape_daemon(daemon):
    with loopback_session() as session:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        response = session.get(f"{daemon.url}/metrics", headers=headers, timeout=30)
    response.raise_for_status()
    return Metrics.parse(response.text)


def sglang_names(server):
    return {s.name for s in server.metrics().samples if s.name.startswith("sglang:")}


def test_every_selector_finds_a_series_and_ours_one_for_each_rank(pair, daemon):
    samples = pair.prefill.metrics().samples + pair.decode.metrics().samples
    samples += scrape_daemon(daemon).samples

    assert [selector for selector in selectors() if not selector.select(samples)] == []
    for selector in selectors():
        if not selector.name.startswith(("sglang:", "sgl_disagg_bootstrap_")):
            found = {(s.labels["role"], s.labels["rank"]) for s in selector.select(samples)}
            assert found == {(role, rank) for role, _ in found for rank in RANKS}, selector


@pytest.mark.parametrize("role", ROLES)
def test_each_rank_counts_its_own_share(pair, models, role):
    server, config = getattr(pair, role), models("llama").config
    heads = config.num_key_value_heads // len(RANKS)
    share = sum(LENGTHS) * config.num_hidden_layers * 2 * heads * config.head_dim * 4

    for rank in RANKS:
        own = {"role": role, "rank": rank}
        # Gauges are set on a timer.
        wait_for(lambda own=own: server.metrics().total("sgl_disagg_peers", **own), pause=0.5)
        scrape = server.metrics()
        assert scrape.total("sgl_disagg_bytes_total", **own) == share
        assert scrape.total("sgl_disagg_transfer_seconds_count", **own) == len(LENGTHS)
        assert scrape.total("sgl_disagg_stage_seconds_total", **own) > 0
        assert scrape.total("sgl_disagg_failures_total", **own) == 0
        assert scrape.total("sgl_disagg_healthy", **own) == 1


def test_the_daemon_counts_prefills_ranks(pair, daemon):
    scrape = scrape_daemon(daemon)

    assert scrape.total("sgl_disagg_bootstrap_instances", state="whole") == 1
    assert scrape.total("sgl_disagg_bootstrap_ranks", state="live") == len(RANKS)


@pytest.mark.matrix
def test_sglang_exports_all_that_it_does_on_its_built_in_backend(pair, cluster, models):
    """Importing prometheus_client too early would lose the metrics of a whole process."""
    model = models("llama")
    built_in = serve(cluster.pair(model, 2, 2, backend="mooncake_tcp"), model)

    for role in ROLES:
        expected = sglang_names(getattr(built_in, role)) - OF_THE_BUILT_IN_BACKEND
        # One from the scheduler's process, and one from the HTTP server's.
        assert {"sglang:num_running_reqs", "sglang:prompt_tokens_total"} <= expected
        assert expected - sglang_names(getattr(pair, role)) == set(), role
