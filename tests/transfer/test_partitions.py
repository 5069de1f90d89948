"""Ranks on hosts of their own. Whatever a partition or a reboot left withheld comes back."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.e2e.harness.zygote_main import enter_namespace
from tests.network import Network
from tests.transfer.ranks import NIXL_PATHS, ROOMS, spec
from tests.transfer.remote import DecodeCommands, PrefillCommands, Remote, move
from tests.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

SHAPE = {"layers": 10, "pages": 4096, "limits": {"peer_timeout": 2}}
PAGES = list(range(4000))


class OnHost:
    def __init__(self, namespace, *arguments):
        enter_namespace(namespace)
        # Its kernel then gives a connection up after a few seconds, not after 15 minutes.
        Path("/proc/sys/net/ipv4/tcp_retries2").write_text("3")
        super().__init__(*arguments)


class Prefill(OnHost, PrefillCommands):
    pass


class Decode(OnHost, DecodeCommands):
    pass


class Hosts(Network):
    def __init__(self, path):
        super().__init__("ipv4")
        self._path, self._ranks = path, []

    def start(self, role):
        kind, host = Prefill if role == "prefill" else Decode, self.sides[role]["host"]
        self._ranks.append(
            Remote(kind, self.namespaces[role], spec(self._path, host=host, **SHAPE))
        )
        return self._ranks[-1]

    def close(self):
        for rank in self._ranks:
            rank.kill()
        super().close()


@pytest.fixture(params=["packed", pytest.param("direct", marks=pytest.mark.matrix), *NIXL_PATHS])
def hosts(request):
    hosts = Hosts(request.param)
    yield hosts
    hosts.close()


def cut_in_mid_transfer(hosts):
    prefill, decode, room = hosts.start("prefill"), hosts.start("decode"), next(ROOMS)
    move(next(ROOMS), [prefill], [decode], PAGES, PAGES)
    prefill.signal_after(0, signal.SIGSTOP)
    decode.receive(room, PAGES, prefill.address())
    prefill.post("send", room, PAGES)
    wait_for(lambda: prefill.process.status() == "stopped")
    hosts.forward(False)
    assert decode.outcome(room).cause == "peer_lost"
    assert decode.holds_back()
    return prefill, decode, room


def assert_released(decode, room):
    wait_for(lambda: decode.settled(room) and not decode.slots_in_use(), timeout=45)
    assert not decode.holds_back()


def test_after_a_reboot_of_prefills_host(hosts):
    prefill, decode, room = cut_in_mid_transfer(hosts)
    prefill.kill()
    hosts.reboot("prefill")

    hosts.forward(True)

    assert_released(decode, room)
    move(next(ROOMS), [hosts.start("prefill")], [decode], PAGES, PAGES)


def test_after_a_partition_in_which_prefill_gave_its_connections_up(hosts):
    prefill, decode, room = cut_in_mid_transfer(hosts)
    prefill.resume()
    prefill.reply()
    time.sleep(8)
    assert decode.holds_back()

    hosts.forward(True)

    assert_released(decode, room)
    move(next(ROOMS), [prefill], [decode], PAGES, PAGES)
