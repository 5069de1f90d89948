"""One of four TCP links is slowed by netem. This runs in the guest, whose kernel has that."""

import logging
import subprocess

import msgspec
import pytest

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.links import measure_links
from tests.e2e.harness.zygote_main import enter_namespace
from tests.network import Network
from tests.rdma.fabric import FORK, PAGES, SHAPE, attempt
from tests.transfer.ranks import spec
from tests.transfer.remote import DecodeCommands, PrefillCommands, Remote
from tests.waiting import wait_for

pytestmark = pytest.mark.rdma

DECODES = ("decode0", "decode1", "decode2", "decode3")
SLOW = "decode2"


class OnHost:
    def __init__(self, namespace, *arguments):
        enter_namespace(namespace)
        self.lines = []
        handler = logging.Handler()
        handler.emit = lambda record: self.lines.append(record.getMessage())
        logging.getLogger("sgl_disagg_ext.transfer.reports").addHandler(handler)
        super().__init__(*arguments)

    def slow_transfers(self, peer):
        return self.metric("peer_transfers_total", peer=peer, outcome="slow")


class Prefill(OnHost, PrefillCommands):
    pass


class Decode(OnHost, DecodeCommands):
    def has_failed(self, room):
        return self.rooms[room].failure is not None


@pytest.fixture
def fleet():
    network, ranks = Network("ipv4", ("prefill", *DECODES)), {}
    settings = msgspec.structs.replace(spec().settings, slow_seconds=3)
    try:
        for name, side in network.sides.items():
            own = spec(host=side["host"], settings=settings, **SHAPE)
            kind = Prefill if name == "prefill" else Decode
            ranks[name] = Remote(kind, network.namespaces[name], own, context=FORK)
        netem = ["netem", "delay", "20ms", "rate", "3mbit"]
        subprocess.run(["tc", "qdisc", "add", "dev", SLOW, "root", *netem], check=True)
        yield ranks, {name: side["host"] for name, side in network.sides.items()}
    finally:
        for rank in ranks.values():
            rank.kill()
        network.close()


def test_the_log_the_metrics_and_doctor_name_the_slow_link_and_no_other(fleet):
    ranks, hosts = fleet
    prefill = ranks["prefill"]

    assert [attempt(prefill, ranks[name], PAGES) for name in DECODES] == [None] * 4
    topology = BootstrapClient(Settings(), 30).topology(prefill.address())
    links = measure_links({"prefill": topology}, "", 60, lambda step: None)

    (line,) = wait_for(prefill.lines)
    assert line.startswith("Slow transfer") and f"peer='{hosts[SLOW]}'" in line
    assert [name for name in DECODES if ranks[name].lines()] == [SLOW]
    assert [name for name in DECODES if prefill.slow_transfers(hosts[name])] == [SLOW]
    assert len(links) == 4
    assert [link.decode for link in links if link.slow] == [hosts[SLOW]]
