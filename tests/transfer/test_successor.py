"""A prefill that was frozen must not write into the process that has taken its decode's place."""

import os
import time
from pathlib import Path

import pytest

from tests.e2e.harness.zygote_main import enter_namespace
from tests.network import Network
from tests.transfer.ranks import spec
from tests.transfer.remote import DecodeCommands, PrefillCommands, move
from tests.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

# There are more descriptors than connections, so Mooncake opens new ones for the later of them.
SHAPE = spec("direct", layers=16, pages=64)
PAGES = list(range(64))
# This is longer than the pause that prefill overlooks, and shorter than any real restart.
RESTART_SECONDS = 2.5


class Prefill(PrefillCommands):
    def __init__(self, namespace):
        enter_namespace(namespace)
        super().__init__(SHAPE)


class DecodeOnTwoPorts(DecodeCommands):
    """Mooncake picks either port for its data, so half of all successors get the same one."""

    def __init__(self, namespace):
        enter_namespace(namespace)
        # Otherwise the kernel would keep a dead process's ports from the next one for a minute.
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
        os.environ.update(MC_MIN_RPC_PORT="18000", MC_MAX_RPC_PORT="18001")
        super().__init__(SHAPE)


@pytest.fixture
def host():
    network = Network("ipv4")
    yield network.namespaces["decode"]
    network.close()


def successor_at(remotes, host, address):
    for _ in range(30):
        successor = remotes.start(DecodeOnTwoPorts, host)
        if successor.data_address() == address:
            return successor
        successor.kill()
    pytest.fail("no successor got the same port and addresses")


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
def test_a_grant_from_before_a_freeze_is_not_written_to_the_successor(host, remotes, guarded):
    decode, frozen = remotes.start(DecodeOnTwoPorts, host), remotes.start(Prefill, host)
    decode.grant_nothing_early()
    move(1, [frozen], [decode], PAGES, PAGES)
    if not guarded:
        frozen.trust_links_blindly()
    frozen.freeze_with_a_grant_in_hand()
    decode.receive(2, PAGES, frozen.address())
    frozen.post("send", 2, PAGES)
    wait_for(lambda: frozen.process.status() == "stopped")
    address = decode.data_address()
    decode.kill()
    time.sleep(RESTART_SECONDS)
    successor = successor_at(remotes, host, address)
    successor.fill(999, PAGES)

    frozen.resume()
    frozen.reply()

    wait_for(lambda: not frozen.writes_running())
    assert successor.holds(999, PAGES) is guarded
    move(3, [frozen], [successor], PAGES, PAGES)
