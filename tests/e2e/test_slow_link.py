"""Two prefills and two decodes on hosts of their own. One of their four links is slow."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from tests.e2e.harness import Pair, assert_matches_transformers
from tests.network import Network
from tests.waiting import wait_for

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

PREFILLS, DECODES = ("prefill0", "prefill1"), ("decode0", "decode1")
SLOW = "prefill1", "decode0"
MEGABITS = 2
# At 512 bytes a token, these take two seconds on the slow link.
TOKENS = 1000


@pytest.fixture(scope="module")
def fleet(module_cluster, models):
    model, network = models("llama"), Network("ipv4", PREFILLS + DECODES)
    try:
        servers = {
            name: module_cluster.start(model, name[:-1], **side)
            for name, side in network.sides.items()
        }
        module_cluster.wait(*servers.values())
        network.limit_rate(*SLOW, MEGABITS)
        for seed, (prefill, decode) in enumerate(product(PREFILLS, DECODES)):
            pair = Pair(servers[prefill], servers[decode])
            assert_matches_transformers(pair, model, [model.prompt(TOKENS, seed)], 2)
        yield SimpleNamespace(servers=servers, model=model, slow=Pair(*map(servers.get, SLOW)))
    finally:
        network.close()


def address(server):
    """Decode knows a prefill by its bootstrap port, and prefill knows a decode by its HTTP port."""
    is_prefill = server.role == "prefill"
    return f"{server.host}:{server.bootstrap_port}" if is_prefill else server.url[len("http://") :]


def both_ends(fleet):
    return {(SLOW[0], address(fleet.slow.decode)), (SLOW[1], address(fleet.slow.prefill))}


def doctor(fleet, *flags):
    words = [word for s in fleet.servers.values() for word in (f"--{s.role}", s.url)]
    result = CliRunner().invoke(app, ["doctor", "--skip-machine", "--links", *words, *flags])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_logs_name_that_link_and_its_phase(fleet):
    line = re.compile(r"Slow transfer: rid='\w+' room=\d+ peer='(\S+)' .* wire=([\d.]+)s")
    wait_for(lambda: line.search(fleet.slow.prefill.log()))
    found = [(name, x) for name, s in fleet.servers.items() for x in line.finditer(s.log())]

    print(*(match.string[match.start() :].partition("\n")[0] for _, match in found), sep="\n")
    assert {(name, match[1]) for name, match in found} == both_ends(fleet)
    assert all(float(match[2]) > 1.5 for _, match in found)


def test_the_metrics_name_that_link(fleet):
    scrapes = {name: server.metrics() for name, server in fleet.servers.items()}
    slow = {
        (name, sample.labels["peer"])
        for name, scrape in scrapes.items()
        for sample in scrape.samples
        if sample.labels.get("outcome") == "slow" and sample.value
    }
    speeds = {}
    for prefill, decode in product(PREFILLS, DECODES):
        peer, total = address(fleet.servers[decode]), scrapes[prefill].total
        busy = total("sgl_disagg_peer_busy_seconds_total", peer=peer)
        speeds[prefill, decode] = total("sgl_disagg_peer_bytes_total", peer=peer) / busy

    assert slow == both_ends(fleet)
    assert speeds.pop(SLOW) * 3 < min(speeds.values())


def test_doctor_marks_that_link_while_requests_cross_it(fleet):
    prompts = fleet.model.prompts(*range(60, 72))
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(doctor, fleet, "--json")
        for prompt in prompts:
            assert_matches_transformers(fleet.slow, fleet.model, [prompt], 2)
    links = json.loads(report.result())["links"]

    assert len(links) == 4
    (marked,) = [link for link in links if link["slow"]]
    assert marked["prefill"] == fleet.slow.prefill.url
    assert marked["decode"] == address(fleet.slow.decode)
    # The shaper lets a first burst through, which flatters a short write.
    assert marked["bytes_per_second"] < 2 * MEGABITS * 1e6 / 8


def test_the_matrix_shows_it(fleet):
    shown = doctor(fleet)

    print(shown)
    assert shown.count("SLOW") == 1
    assert "WARNING Links" in shown
