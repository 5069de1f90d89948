"""Real ranks time their links for `doctor`."""

import os
import socket
from unittest import mock

import pytest

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.protocol import pulls
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.links import (
    Link,
    check_links,
    check_pulls,
    mark_slow,
    measure_links,
)
from tests.transfer.conftest import ranks
from tests.transfer.ranks import begin
from tests.waiting import wait_for

__all__ = ["ranks"]


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ, SGLANG_HOST_IP="127.0.0.1"):
        yield


def measure(prefills, token=""):
    topology = BootstrapClient(Settings(token="secret"), 30).topology(prefills[0].address)
    return measure_links({"p": topology}, token, 60, lambda step: None)


@pytest.fixture
def linked(ranks):
    prefills, decodes = ranks.pair(1, 2, token="secret")
    transfer = begin(prefills, decodes)
    transfer.assert_arrives()
    prefills[0].spy.writes.clear()
    return prefills, decodes, transfer


def test_the_writes_reach_only_the_spare_end_of_the_staging(linked):
    prefills, decodes, transfer = linked

    links = measure(prefills, "secret")

    assert [(link.decode_rank.split(" at ")[0], link.error) for link in links] == [
        ("decode TP0", None),
        ("decode TP1", None),
    ]
    stagings = [decode.rank.node.staging for decode in decodes]
    spares = [range(x.spare, x.region.address + x.region.size) for x in stagings]
    targets = [target for _, _, target in prefills[0].spy.writes]
    reached = {spare for spare in spares for x in targets if x.start in spare and x[-1] in spare}
    assert reached == set(spares)
    assert all(any(x.start in spare and x[-1] in spare for spare in spares) for x in targets)
    transfer.assert_arrives()


@pytest.mark.parametrize("path", ["mapped", "nixl-direct"])
def test_a_link_of_another_wire_is_timed_and_its_pools_are_left_alone(ranks, path):
    prefills, decodes = ranks.pair(path=path, token="secret")
    transfer = begin(prefills, decodes)
    transfer.assert_arrives()

    (link,) = measure(prefills, "secret")

    assert link.error is None and link.bytes_per_second > 0
    transfer.assert_arrives()


def test_nothing_is_written_without_the_token(linked):
    (link,) = measure(linked[0], "guess")

    assert "SGL_DISAGG_TOKEN differs" in link.error
    assert linked[0][0].spy.writes == []


def test_a_link_that_cannot_write_fails_the_check_and_the_other_is_still_timed(linked):
    prefills, decodes, _ = linked
    staging = decodes[0].spy.registered[-1]
    prefills[0].spy.before_write = lambda source, target, length: target in staging

    links = measure(prefills, "secret")

    assert [bool(link.bytes_per_second) for link in links] == [False, True]
    assert check_links(links).status == "failed"
    assert "→ decode TP0" in check_links(links).detail


@pytest.mark.parametrize(
    ("figures", "slow"),
    [
        ([(10, 0.001)], []),
        ([(10, 0.001), (3, 0.001)], [1]),
        ([(10, 0.0001), (5, 0.004), (12, 0.0001), (11, 0.0002)], []),
        ([(10, 0.001), (10, 0.02), (12, 0.001), (1, 0.001)], [1, 3]),
        # One pair shares a host, and is far faster than the others.
        ([(10, 0.001), (11, 0.001), (400, 0.0001), (9, 0.001)], []),
    ],
)
def test_a_link_stands_out_by_its_speed_or_its_latency(figures, slow):
    links = [
        Link(prefill="p", prefill_rank="TP0", bytes_per_second=speed, latency_seconds=latency)
        for speed, latency in figures
    ]

    mark_slow(links)

    assert [number for number, link in enumerate(links) if link.slow] == slow


def reusing_pair(ranks, decode_tp, **fields):
    prefills, decodes = ranks.pair(1, decode_tp, token="secret", reuse=True, **fields)
    for decode in decodes:
        decode.rank.inbound.lenders = tuple(each.rank.lending.record for each in decodes)
    return prefills, decodes


@pytest.mark.parametrize("path", ["packed", "mapped", "nixl-direct"])
def test_links_for_pulls_are_reported_once_they_are_open(ranks, path):
    prefills, decodes = reusing_pair(ranks, 2, path=path)
    begin(prefills, decodes).assert_arrives()

    (check,) = check_pulls(measure(prefills, "secret"))

    assert (check.status, check.detail) == ("ok", "prefill can pull back over 2 of 2 links")


def test_nothing_is_said_of_pulls_without_reuse(linked):
    assert check_pulls(measure(linked[0], "secret")) == []


def test_a_decode_without_reuse_is_named(ranks):
    prefills, decodes = (
        ranks.prefills(1, token="secret", reuse=True),
        ranks.decodes(1, token="secret"),
    )
    begin(prefills, decodes).assert_arrives()

    (check,) = check_pulls(measure(prefills, "secret"))

    assert check.status == "warning"
    assert check.detail.endswith("it has no SGL_DISAGG_REUSE")


def test_a_control_port_that_prefill_cannot_reach_is_named_until_it_can(ranks, monkeypatch):
    monkeypatch.setattr(pulls, "RETRY_SECONDS", 0.1)
    prefills, decodes = reusing_pair(ranks, 1)
    blocked, connect = {decodes[0].rank.lending.record.port}, socket.create_connection

    def firewall(address, *arguments, **options):
        if address[1] in blocked:
            raise TimeoutError("timed out")
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", firewall)
    begin(prefills, decodes).assert_arrives()

    links = measure(prefills, "secret")

    assert check_links(links).status == "ok"
    assert "cannot connect to its control port: timed out" in check_pulls(links)[0].detail
    blocked.clear()
    wait_for(lambda: measure(prefills, "secret")[0].can_pull)
