"""A prefill that was frozen must not write into the process that has taken its decode's place."""

import os
import signal
from pathlib import Path

import pytest

from tests.e2e.harness.zygote_main import enter_namespace
from tests.network import Network
from tests.transfer.ranks import ROOMS, spec
from tests.transfer.remote import DecodeAtFixedAddresses, PrefillCommands, move
from tests.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

PAGES = list(range(64))
PATHS = pytest.mark.parametrize("path", ["direct", "packed"])


def shape(path):
    """Its descriptors outnumber its connections, so Mooncake opens new ones for some of them."""
    layers = 16 if path == "direct" else 256
    return spec(path, layers=layers, pages=64, limits={"peer_timeout": 4})


class Prefill(PrefillCommands):
    def __init__(self, namespace, path):
        enter_namespace(namespace)
        os.environ["MC_TCP_LANES_PER_PEER"] = "1"
        super().__init__(shape(path))


class DecodeOnTwoPorts(DecodeAtFixedAddresses):
    """Mooncake picks either port for its data, so half of all successors get the same one."""

    def __init__(self, namespace, path):
        enter_namespace(namespace)
        # Otherwise the kernel would keep a dead process's ports from the next one for a minute.
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
        os.environ.update(MC_MIN_RPC_PORT="18000", MC_MAX_RPC_PORT="18001")
        super().__init__(shape(path))


@pytest.fixture
def host():
    network = Network("ipv4")
    yield network.namespaces["decode"]
    network.close()


def restart_behind_a_frozen_write(remotes, host, path, frozen, decode):
    """Prefill freezes past its last check, just before it calls Mooncake. Returns the successor."""
    move(next(ROOMS), [frozen], [decode], PAGES, PAGES)
    frozen.freeze_with_writes_in_hand()
    decode.receive(room := next(ROOMS), PAGES, frozen.address())
    frozen.post("send", room, PAGES)
    wait_for(lambda: frozen.process.status() == "stopped")
    address = decode.data_address()
    decode.kill()
    for _ in range(30):
        successor = remotes.start(DecodeOnTwoPorts, host, path)
        if successor.data_address() == address:
            return successor
        successor.kill()
    pytest.fail("no successor got the same port and addresses")


def keeps_its_bytes(frozen, successor):
    before = successor.digest_of_memory()
    frozen.resume()
    frozen.reply()
    wait_for(lambda: not frozen.writes_running())
    return successor.digest_of_memory() == before


@PATHS
@pytest.mark.parametrize("trials", [2, pytest.param(20, marks=pytest.mark.matrix)])
def test_a_restarted_decode_keeps_its_bytes(host, remotes, path, trials):
    decode, frozen = remotes.start(DecodeOnTwoPorts, host, path), remotes.start(Prefill, host, path)

    for _ in range(trials):
        decode = restart_behind_a_frozen_write(remotes, host, path, frozen, decode)
        assert keeps_its_bytes(frozen, decode)

    move(next(ROOMS), [frozen], [decode], PAGES, PAGES)


@PATHS
def test_without_its_gate_it_does_not(host, remotes, path):
    """The stale write races with prefill's noticing that the link is lost, and may lose a trial."""
    decode, frozen = remotes.start(DecodeOnTwoPorts, host, path), remotes.start(Prefill, host, path)

    for _ in range(10):
        decode = restart_behind_a_frozen_write(remotes, host, path, frozen, decode)
        decode.admit_everybody()
        if not keeps_its_bytes(frozen, decode):
            return
    pytest.fail("no stale write landed, so the test above proves nothing")


@pytest.mark.parametrize("number", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
def test_a_neighbour_cannot_open_the_gate_for_the_frozen_one(host, remotes, number):
    ranks = [remotes.start(kind, host, "direct") for kind in (Prefill, Prefill, DecodeOnTwoPorts)]
    neighbour, frozen, decode = ranks
    successor = restart_behind_a_frozen_write(remotes, host, "direct", frozen, decode)

    successor.receive(room := next(ROOMS), PAGES, neighbour.address())

    assert "Resume or kill a frozen prefill" in successor.outcome(room).detail
    if number == signal.SIGKILL:
        frozen.kill()
    else:
        assert keeps_its_bytes(frozen, successor)
    move(next(ROOMS), [neighbour], [successor], PAGES, PAGES)
