"""What only the NIXL wire needs: its fence, its ports, and the mending of UCX's defaults."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from sgl_disagg_ext.addresses import split_address
from tests.e2e.harness.zygote_main import enter_namespace
from tests.network import Network
from tests.transfer.ranks import ROOMS, begin, spec
from tests.transfer.remote import DecodeAtFixedAddresses, DecodeCommands, PrefillCommands, move
from tests.transfer.test_ports import Visitor
from tests.transfer.test_processes import BIG, PAGES, interrupted
from tests.transfer.test_successor import host, keeps_its_bytes  # noqa: F401
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
FEW = PAGES[:64]


def listeners(rank):
    sockets = rank.process.net_connections("tcp")
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_one_peers_fence_breaks_no_write_of_another_and_leaks_nothing(remotes):
    killed, decode = interrupted(remotes, "nixl-direct", "prefill", signal.SIGSTOP)
    sound = remotes.prefill(spec("nixl-direct", **BIG))
    move(next(ROOMS) + 9, [sound], [decode], FEW, FEW)
    before, sound_had = listeners(decode), sound.process.num_fds()

    killed.kill()

    deadline = time.monotonic() + 30
    while decode.holds_back():
        assert time.monotonic() < deadline
        move(next(ROOMS) + 9, [sound], [decode], FEW, FEW)
    move(next(ROOMS) + 9, [sound], [decode], FEW, FEW)
    wait_for(lambda: len(listeners(decode)) == len(before))
    assert not listeners(decode) & before
    wait_for(lambda: sound.process.num_fds() <= sound_had)


@pytest.mark.parametrize("gpu_would_refuse", [True, False])
@pytest.mark.parametrize("transports", ["tcp", "tcp,cma"])
def test_a_fall_back_to_tcp_is_told_from_another_transport(
    ranks, monkeypatch, transports, gpu_would_refuse
):
    """UCX keeps a TCP connection beside CMA, as it does beside NVLink."""
    monkeypatch.setenv("UCX_TLS", transports)
    prefills, decodes = ranks.pair(path="nixl-direct")
    prefills[0].node.wire.refuses_tcp = gpu_would_refuse

    transfer = begin(prefills, decodes)

    if transports == "tcp" and gpu_would_refuse:
        assert "UCX fell back to TCP" in transfer.outcomes()[0].detail
    else:
        transfer.assert_arrives()


@pytest.mark.parametrize("other", ["direct", "mapped"])
def test_sides_on_different_wires_refuse_each_other_by_name(ranks, other):
    (why,) = begin(ranks.prefills(path="nixl-direct"), ranks.decodes(path=other)).outcomes()

    assert "the transport differs: prefill has nixl, decode has" in why.detail


def test_a_process_that_has_started_it_exits_cleanly():
    script = "from tests.transfer.ranks import *\n"
    script += "begin(*Ranks().pair(path='nixl-direct')).assert_arrives()"

    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_link_that_is_lost_and_made_again_leaves_no_connection(remotes):
    quick = spec("nixl-direct", limits={"peer_timeout": 1})
    prefill, decode, counts = remotes.prefill(quick), remotes.decode(quick), []

    for room in range(1, 4):
        move(room, [prefill], [decode], FEW, FEW)
        ports = listeners(decode)
        counts.append(sum(x.raddr in ports for x in prefill.process.net_connections("tcp")))
        # The gauges lag by a tick, so they may not have counted this link yet.
        wait_for(lambda: prefill.metric("peers") and decode.metric("peers"))
        decode.process.suspend()
        wait_for(lambda: not prefill.metric("peers"))
        decode.resume()
        wait_for(lambda: not decode.metric("peers"))

    assert counts == [1, 1, 1]


class InNamespace:
    def __init__(self, namespace, environment, *arguments):
        enter_namespace(namespace)
        os.environ.update(environment)
        # Otherwise the kernel would keep a dead process's ports from the next one for a minute.
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
        super().__init__(*arguments)

    def ports(self):
        return [split_address(each) for each in self.node.wire.agent.ports.addresses]


class Prefill(InNamespace, PrefillCommands):
    def freeze_before_it_connects(self):
        self._signal_at(self.node.wire.agent, "add", 0, signal.SIGSTOP)

    def writes_running(self):
        return len(self.node.wire._remotes._by_name)


class Decode(InNamespace, DecodeCommands):
    pass


class DecodeOnOnePort(InNamespace, DecodeAtFixedAddresses):
    def admit_everybody(self):
        self.node.wire.agent.ports.admit("everybody", ["127.0.0.1"])


@pytest.fixture
def network():
    network = Network("ipv4", ("prefill", "decode", "stranger"))
    yield network
    network.close()


def start(remotes, network, kind, side, environment=(), **fields):
    shape = spec("nixl-direct", host=network.sides[side]["host"], **fields)
    return remotes.start(kind, network.namespaces[side], dict(environment), shape)


@needs_root
def test_its_ports_admit_no_stranger(network, remotes):
    prefill = start(remotes, network, Prefill, "prefill")
    decode = start(remotes, network, Decode, "decode")
    move(1, [prefill], [decode], FEW, FEW)

    def met(source, side, rank):
        visitor = remotes.start(Visitor, network.namespaces[source])
        own = network.sides[side]["host"]
        return {visitor.meets(*at) for at in rank.ports() if source == side or at[0] == own}

    for side, rank in (("prefill", prefill), ("decode", decode)):
        assert met("stranger", side, rank) == met(side, side, rank) == {"gate"}
    prefill.kill()
    wait_for(lambda: not decode.metric("peers"))
    assert met("prefill", "decode", decode) == {"gate"}


@needs_root
def test_decodes_on_two_hosts_may_have_the_same_port_on_loopback(network, remotes):
    prefill = start(remotes, network, Prefill, "prefill")
    one_port = {"UCX_TCP_PORT_RANGE": "18000-18000"}

    for room, side in enumerate(("decode", "stranger"), 1):
        decode = start(remotes, network, Decode, side, one_port)
        assert ("127.0.0.1", 18000) in decode.ports()
        move(room, [prefill], [decode], FEW, FEW)


@needs_root
@pytest.mark.matrix
def test_a_host_that_falls_silent_as_it_links_stalls_no_other_peer(network, remotes):
    prefill = start(remotes, network, Prefill, "prefill")
    neighbour = start(remotes, network, Decode, "prefill")
    silent = start(remotes, network, Decode, "decode")
    move(1, [prefill], [neighbour], FEW, FEW)
    prefill.freeze_before_it_connects()
    silent.receive(2, FEW, prefill.address())
    wait_for(lambda: prefill.process.status() == "stopped")
    network.forward(False)

    prefill.resume()

    # A stall would outlast the wait for each request.
    for room in range(3, 30):
        move(room, [prefill], [neighbour], FEW, FEW)


@needs_root
@pytest.mark.matrix
@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
def test_a_write_that_never_connected_does_not_reach_a_restarted_decode(host, remotes, guarded):  # noqa: F811
    one_port, shape = {"UCX_TCP_PORT_RANGE": "18000-18000"}, spec("nixl-direct")
    frozen = remotes.start(Prefill, host, {}, shape)
    decode = remotes.start(DecodeOnOnePort, host, one_port, shape)
    frozen.freeze_before_it_connects()
    decode.receive(1, FEW, frozen.address())
    wait_for(lambda: frozen.process.status() == "stopped")
    decode.kill()
    successor = remotes.start(DecodeOnOnePort, host, one_port, shape)
    if not guarded:
        successor.admit_everybody()
    frozen.post("address")

    assert keeps_its_bytes(frozen, successor) is guarded

    move(2, [frozen], [successor], FEW, FEW)
