"""Who reaches Mooncake's ports. Each rank has its own network namespace, and no privilege."""

import contextlib
import os
import socket
import subprocess

import pytest
from msgspec.structs import replace

from sgl_disagg_ext.wire.mooncake.segment import _LENGTH
from tests.e2e.harness.zygote_main import enter_namespace
from tests.network import Network
from tests.transfer.ranks import spec
from tests.transfer.remote import DecodeCommands, PrefillCommands, move
from tests.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

NOBODY = 65534
BOTH_FAMILIES = pytest.mark.parametrize("network", ["ipv4", "ipv6"], indirect=True)


def become_nobody():
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


class Unprivileged:
    def __init__(self, namespace, *arguments):
        enter_namespace(namespace)
        super().__init__(*arguments)

    def start_wire(self, spec):
        """Its code is loaded first, since the checkout may be closed to that user."""
        import sgl_disagg_ext.wire.mooncake.wire  # noqa: F401

        become_nobody()
        return super().start_wire(spec)


class Prefill(Unprivileged, PrefillCommands):
    def misstate_its_address(self):
        """This is how it looks from behind a NAT."""
        from sgl_disagg_ext.wire.mooncake import wire

        wire.source_towards = lambda *_: "192.0.2.1"


class Decode(Unprivileged, DecodeCommands):
    pass


class Visitor:
    def __init__(self, namespace):
        enter_namespace(namespace)
        become_nobody()

    def meets(self, host, port):
        """Who answers a request for the engine's description, or the same bytes as a write."""
        try:
            with socket.create_connection((host, port), timeout=5) as connection:
                connection.sendall(_LENGTH.pack(3) + b"\x01{}")
                # A gate may have answered and closed already.
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
                return "gate" if b"does not admit" in connection.recv(1024) else "mooncake"
        except ConnectionRefusedError:
            return "nobody"


@pytest.fixture
def network(request):
    network = Network(getattr(request, "param", "ipv4"), ("prefill", "decode", "stranger"))
    yield network
    network.close()


def start(remotes, network, role, **fields):
    shape = spec(**{"host": network.sides[role]["host"]} | fields)
    return remotes.start(Prefill if role == "prefill" else Decode, network.namespaces[role], shape)


def met(remotes, network, source, role, rank):
    """On the handshake port and on the data port."""
    visitor = remotes.start(Visitor, network.namespaces[source])
    return [visitor.meets(network.sides[role]["host"], port) for port in rank.ports()]


@BOTH_FAMILIES
def test_each_port_admits_only_the_hosts_that_need_it_while_they_do(network, remotes):
    prefill, decode = (start(remotes, network, role) for role in ("prefill", "decode"))
    assert met(remotes, network, "prefill", "decode", decode) == ["gate", "gate"]
    assert met(remotes, network, "decode", "prefill", prefill) == ["gate", "gate"]

    move(1, [prefill], [decode], [1, 2], [3, 4])

    assert met(remotes, network, "prefill", "decode", decode) == ["mooncake", "mooncake"]
    assert met(remotes, network, "decode", "prefill", prefill) == ["mooncake", "gate"]
    for role, rank in (("prefill", prefill), ("decode", decode)):
        assert met(remotes, network, "stranger", role, rank) == ["gate", "gate"]
        assert met(remotes, network, role, role, rank) == ["gate", "gate"]
    prefill.kill()
    wait_for(lambda: met(remotes, network, "prefill", "decode", decode) == ["gate", "gate"])


def test_ranks_on_loopback_cannot_be_connected_to(network, remotes):
    for role in ("prefill", "decode"):
        rank = start(remotes, network, role, host="127.0.0.1")

        assert met(remotes, network, "stranger", role, rank) == ["nobody", "nobody"]


@BOTH_FAMILIES
def test_hosts_that_listen_on_one_address_and_call_from_another(network, remotes):
    ranks = []
    for role in ("prefill", "decode"):
        first = network.sides[role]["host"]
        second = first[:-1] + "9"
        # The kernel never picks a secondary or a deprecated address as a source.
        suffix = "/64 nodad preferred_lft 0" if ":" in first else "/24"
        add = f"nsenter --net={network.namespaces[role]} ip address add {second}{suffix} dev eth0"
        subprocess.run(add.split(), check=True)
        ranks.append(start(remotes, network, role, host=second))

    move(1, ranks[:1], ranks[1:], [1, 2], [3, 4])

    assert met(remotes, network, "decode", "prefill", ranks[0]) == ["mooncake", "gate"]


def test_a_sound_prefill_that_is_kept_out_is_told_what_to_set(network, remotes):
    prefill, decode = (start(remotes, network, role) for role in ("prefill", "decode"))
    prefill.misstate_its_address()
    seen = network.sides["prefill"]["host"]

    decode.receive(1, [1], prefill.address())

    assert f"add {seen} to SGL_DISAGG_NAT_HOSTS on decode" in decode.outcome(1).detail
    settings = replace(spec().settings, nat_hosts=f"{seen}/24")
    told = start(remotes, network, "decode", settings=settings)
    move(2, [prefill], [told], [1], [1])
    assert met(remotes, network, "stranger", "decode", told) == ["gate", "gate"]
