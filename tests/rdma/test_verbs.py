"""Both paths and their faults on real Mooncake, NIXL and verbs. `make test-rdma` runs these."""

import subprocess
import time

import pytest

from tests.rdma import fabric
from tests.rdma.fabric import PAGES, attempt, impaired_cable, stop_before_a_write
from tests.transfer.ranks import ROOMS
from tests.transfer.remote import freeze_in_mid_pull, move, pull
from tests.waiting import wait_for

pytestmark = pytest.mark.rdma
both_paths = pytest.mark.parametrize(
    "ranks", ["packed", "direct", "nixl-packed", "nixl-direct"], indirect=True
)


@pytest.fixture
def ranks(request):
    ranks = fabric.Ranks(getattr(request, "param", "direct"))
    yield ranks
    ranks.close()


def wait_for_release(decode, room):
    wait_for(lambda: decode.settled(room) and not (decode.holds_back() or decode.slots_in_use()))


@both_paths
def test_the_right_bytes_cross_the_cable_at_unequal_tp(ranks):
    shape, pages = {"limits": {"checksum": True}}, PAGES[:128]
    first = ranks.prefill(tp_size=2, **shape)
    prefills = [first, ranks.prefill(first.address(), tp_size=2, tp_rank=1, **shape)]
    decode, before = ranks.decode(**shape), fabric.received_bytes("end1")

    move(next(ROOMS), prefills, [decode], pages, pages[::-1])

    assert fabric.received_bytes("end1") - before >= decode.metric("bytes_total") == 128 * 4096
    if first.spec().settings.uses_mooncake:
        assert (bool(first.remote_keys()), bool(decode.remote_keys())) == (False, True)


@both_paths
def test_a_frozen_prefills_targets_are_withheld_and_come_back(ranks):
    prefill, decode = (start(limits={"peer_timeout": 6}) for start in (ranks.prefill, ranks.decode))
    room = stop_before_a_write(prefill, decode)

    assert decode.outcome(room).cause == "peer_lost"
    assert decode.holds_back()
    prefill.resume()
    prefill.reply()

    wait_for_release(decode, room)
    assert attempt(prefill, decode) is None


@pytest.mark.parametrize("ranks", ["direct", "nixl-direct"], indirect=True)
@pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "control"])
def test_packets_that_outlive_their_prefill_do_not_land(ranks, fenced):
    prefill, decode = ranks.prefill(), ranks.decode()
    if not fenced:
        decode.skip_the_fence()
    room = stop_before_a_write(prefill, decode)

    with impaired_cable("delay", "12s", "limit", "10000"):
        prefill.resume()
        wait_for(lambda: fabric.delayed_packets().held > 8)
        prefill.kill()
        wait_for_release(decode, room)
        decode.fill(999, PAGES)
        late = fabric.delayed_packets()
        assert late.held
        # The cable keeps their order. Later traffic may keep it from ever being empty.
        wait_for(lambda: fabric.delayed_packets().delivered >= late.delivered + late.held)

    assert decode.holds(999, PAGES) is fenced


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
def test_a_write_for_a_dead_decode_does_not_reach_its_successor(ranks, guarded):
    one_port = {"MC_MIN_RPC_PORT": "18000", "MC_MAX_RPC_PORT": "18000"}
    frozen, decode = ranks.prefill(), ranks.decode(environment=one_port)
    # Otherwise it would give the write up as soon as it noticed that the link is lost.
    frozen.keep_retrying()
    stop_before_a_write(frozen, decode)
    old_address = decode.probe_address()
    decode.kill()
    successor = ranks.decode(environment=one_port)
    assert successor.probe_address() == old_address
    successor.fill(999, PAGES)
    if not guarded:
        successor.admit_everybody()
        frozen.admit_everybody()

    frozen.resume()
    frozen.reply()

    wait_for(lambda: not frozen.writes_running())
    assert successor.holds(999, PAGES) is guarded
    assert attempt(frozen, successor) is None


@pytest.mark.parametrize("ranks", ["nixl-direct"], indirect=True)
def test_nixls_write_for_a_dead_decode_does_not_reach_a_successor_that_serves_another(ranks):
    frozen, decode = ranks.prefill(), ranks.decode()
    stop_before_a_write(frozen, decode)
    decode.kill()
    successor = ranks.decode()
    assert attempt(ranks.prefill(), successor) is None
    successor.fill(999, PAGES)

    frozen.resume()
    frozen.reply()

    wait_for(lambda: not frozen.writes_running(), timeout=90)
    assert successor.holds(999, PAGES)
    assert attempt(frozen, successor) is None


def test_a_hung_decode_holds_up_no_other_and_leaves_no_queue_pairs(ranks):
    prefill, hung = ranks.prefill(limits={"bootstrap_timeout": 12}), ranks.decode()
    # It shares prefill's adapter, so its packets do not need the cable.
    bystander = ranks.decode("rxe0")
    assert attempt(prefill, bystander, PAGES[:4]) is None
    pairs_before = fabric.queue_pairs(prefill)
    stop_before_a_write(prefill, hung)
    hung.process.suspend()

    with impaired_cable("loss", "100%"):
        prefill.resume()
        prefill.reply()
        waits, deadline = [], time.monotonic() + 30
        while prefill.writes_running() and time.monotonic() < deadline:
            began = time.monotonic()
            assert attempt(prefill, bystander, PAGES[:4]) is None
            waits.append(time.monotonic() - began)

    # Mooncake alone waits 60 s for each handshake.
    assert max(waits) < 10
    assert not prefill.writes_running()
    wait_for(lambda: fabric.queue_pairs(prefill) == pairs_before)


def test_a_link_that_is_down_fails_promptly_shows_in_health_and_recovers(ranks):
    prefill, decode = ranks.prefill(), ranks.decode()
    room = stop_before_a_write(prefill, decode)

    subprocess.run(["ip", "link", "set", "end0", "down"], check=True)
    try:
        prefill.resume()
        prefill.reply()
        assert decode.outcome(room).cause == "write_failed"
        assert "cannot write to decode" in wait_for(prefill.complaint, timeout=20)
    finally:
        subprocess.run(["ip", "link", "set", "end0", "up"], check=True)

    # Mooncake leaves a port alone for 30 s after it has come back.
    wait_for(lambda: attempt(prefill, decode, PAGES[:4]) is None, timeout=90)
    wait_for_release(decode, room)
    wait_for(lambda: prefill.complaint() is None)


@pytest.mark.parametrize("ranks", ["direct", "nixl-direct"], indirect=True)
def test_pulls_cross_the_cable_and_outlast_a_frozen_decode(ranks):
    options = {"reuse": True, "limits": {"peer_timeout": 6}}
    prefill, decode = ranks.prefill(**options), ranks.decode(**options)
    before = fabric.received_bytes("end0")

    pull(prefill, decode, PAGES, PAGES[::-1])

    assert fabric.received_bytes("end0") - before >= len(PAGES) * 4096
    room = freeze_in_mid_pull(prefill, decode, PAGES)
    assert prefill.outcome(room).cause in ("timeout", "peer_lost")
    prefill.fill(999, PAGES)
    time.sleep(8)
    decode.resume()
    wait_for(lambda: not prefill.pull_slots_in_use(), timeout=60)
    assert prefill.holds(999, PAGES)
    assert attempt(prefill, decode) is None
    pull(prefill, decode, PAGES, PAGES)
