"""A gate before a plain listener, on the real kernel, in a network namespace of the test's own."""

import contextlib
import ipaddress
import logging
import os
import random
import socket
import subprocess
from pathlib import Path

import pytest

from sgl_disagg_ext.addresses import is_ipv6
from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.wire.guards import gates
from sgl_disagg_ext.wire.guards.claims import Claim
from sgl_disagg_ext.wire.guards.gates import Gate
from sgl_disagg_ext.wire.guards.sockets import inode_of, listener_on, own_tcp_sockets
from sgl_disagg_ext.wire.mooncake.ports import Ports
from tests.network import Network

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")

# Every address of these is made local, so a caller can have any of them.
NETWORKS = {4: ipaddress.ip_network("172.16.0.0/12"), 6: ipaddress.ip_network("fd00::/8")}
# What Linux before 6.9 allows a socket's program.
OLD_OPTMEM_MAX = 20480
# A gate sees this process's sockets in every namespace, and earlier tests have left many. None of
# them has a port this low.
PORT = 700


@pytest.fixture
def listener():
    network = Network("ipv4", hosts=())
    try:
        for version, local in NETWORKS.items():
            subprocess.run(f"ip -{version} route add local {local} dev lo".split(), check=True)
        Path("/proc/sys/net/ipv6/ip_nonlocal_bind").write_text("1")
        with socket.create_server(
            ("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True
        ) as ours:
            ours.setblocking(False)
            yield ours
    finally:
        network.close()


@pytest.fixture
def gate(listener):
    with gate_before(listener) as gate:
        yield gate


def gate_before(listener):
    (found,) = (each for each in own_tcp_sockets() if each.inode == inode_of(listener))
    return contextlib.closing(Gate("Mooncake", found))


def listen_on(host, port):
    family = socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
    return socket.create_server((host, port), family=family)


def gets_in(listener, source):
    target = "::1" if ":" in source else "127.0.0.1", listener.getsockname()[1]
    with socket.create_connection(target, 5, (source, 0)):
        try:
            listener.accept()[0].close()
        except BlockingIOError:
            return False
    return True


def hosts_of(version, count):
    draw, network = random.Random(version), NETWORKS[version]
    numbers = {draw.randrange(1, network.num_addresses - 1) for _ in range(2 * count)}
    return [str(network[number]) for number in draw.sample(sorted(numbers), count)]


@pytest.mark.parametrize("version", [4, 6])
def test_a_thousand_scattered_hosts_get_in_and_their_neighbours_do_not(listener, gate, version):
    # Only recent kernels have this for each namespace, and the others have the small limit anyway.
    if (limit := Path("/proc/sys/net/core/optmem_max")).exists():
        limit.write_text(str(OLD_OPTMEM_MAX))
    hosts = hosts_of(version, 1000)
    neighbours = {str(ipaddress.ip_address(host) + 1) for host in hosts} - {*hosts}

    for host in hosts:
        gate.admit(host, [host])

    assert all(gets_in(listener, host) for host in hosts)
    assert not any(gets_in(listener, host) for host in [*neighbours, *hosts_of(10 - version, 9)])


def test_a_host_stays_admitted_until_its_last_link_ends(listener, gate):
    (host,) = hosts_of(4, 1)
    gate.admit("first", [host])
    gate.admit("second", [host])

    gate.dismiss("first")
    assert gets_in(listener, host)
    gate.dismiss("second")
    assert not gets_in(listener, host)


@pytest.mark.parametrize(
    ("network", "inside", "outside"),
    [
        ("172.17.4.0/22", "172.17.7.255", "172.17.8.1"),
        ("fd01:2:3:4:5::/80", "fd01:2:3:4:5:ffff::1", "fd01:2:3:4:6::1"),
        ("fd01::7/128", "fd01::7", "fd02::7"),
    ],
)
def test_a_network_is_admitted_whole(listener, gate, network, inside, outside):
    gate.admit("link", ["172.31.0.1"], [ipaddress.ip_network(network)])

    assert (gets_in(listener, inside), gets_in(listener, outside)) == (True, False)


@pytest.mark.slow
def test_one_host_too_many_is_refused_by_name_and_the_rest_stay(listener, gate):
    hosts = hosts_of(6, 2100)

    with pytest.raises(ProtocolError, match=r"cannot admit more than \d+ hosts"):
        for host in hosts:
            gate.admit(host, [host])

    assert (gets_in(listener, hosts[0]), gets_in(listener, host)) == (True, False)


def test_a_caller_from_before_the_gate_is_expelled(listener):
    with socket.create_connection(("127.0.0.1", listener.getsockname()[1]), 5) as early:
        accepted, _ = listener.accept()

        with accepted, gate_before(listener):
            assert early.recv(1) == b""


@pytest.mark.parametrize(
    ("guarded", "other"), [("172.16.0.1", "172.16.0.2"), ("0.0.0.0", "::1"), ("::1", "127.0.0.1")]
)
def test_another_service_with_the_same_port_number_is_left_alone(listener, guarded, other):
    """UCX listens on one interface, so the kernel may give it a number that NCCL has on another."""
    with (
        listen_on(other, PORT + 1) as service,
        socket.create_connection((other, PORT + 1), 5) as client,
        service.accept()[0] as accepted,
        listen_on(guarded, PORT + 1) as library,
        gate_before(library),
    ):
        client.sendall(b"x")

        assert accepted.recv(1) == b"x"


def test_mooncakes_listener_is_not_mistaken_for_an_older_one_with_its_number(listener):
    with listen_on("::1", PORT + 2), listen_on("0.0.0.0", PORT + 2) as mooncakes:
        assert listener_on(PORT + 2).inode == inode_of(mooncakes)


def test_a_kernel_without_the_means_is_named_at_start_up(listener, monkeypatch, caplog):
    monkeypatch.setattr(gates, "_SO_ATTACH_REUSEPORT_CBPF", 9999)

    with caplog.at_level(logging.WARNING):
        ports = Ports("192.0.2.1", ())
        ports.guard_handshake(listener.getsockname()[1])

    assert not ports.are_guarded
    assert "This kernel cannot guard Mooncake's ports" in caplog.text
    assert all(gets_in(listener, host) for host in hosts_of(4, 20))


def test_claims_for_one_process_are_shared_and_exclude_those_for_another(listener):
    first, second, rival = (Claim(["host:1"], epoch) for epoch in ("old", "old", "new"))
    elsewhere = Claim(["host:2"], "new")

    assert [claim.take() for claim in (first, second, rival, elsewhere)] == [
        True,
        True,
        False,
        True,
    ]
    first.close()
    assert not rival.take()
    second.close()
    assert rival.take()
    rival.close()
    elsewhere.close()
