"""Slots and Mooncake's queue are bounded, shared fairly, and cannot wedge."""

from collections import Counter

import pytest

from sgl_disagg_ext.protocol.slots import DpRank, Holder, Slots
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import (
    DIRECT,
    TOKEN_BYTES,
    TOKENS_PER_SLOT,
    Decode,
    Prefill,
    Wire,
    descriptors,
)


def slots_of_pages(count):
    return range(int(count * TOKENS_PER_SLOT))


def test_a_slot_cannot_be_given_back_twice():
    pool = Slots(3, 1)
    taken = [pool.take(Holder(DpRank(server), 1), 1) for server in "abc"]
    assert (sorted(run.start for run in taken), pool.free) == ([0, 1, 2], 0)
    pool.give_back(taken[0])
    with pytest.raises(KeyError):
        pool.give_back(taken[0])
    assert (pool.free, pool.in_use) == (1, 2)


def test_sixty_then_seventy_of_a_hundred_do_not_wedge():
    wire = Wire(Prefill(slots=1), Decode(slots=1))
    for room, fraction in enumerate((0.6, 0.7, 0.6, 0.7), 1):
        _, incoming = wire.offered(room, slots_of_pages(fraction))
        wire.write_all()
        assert incoming.status is Status.SUCCESS


@pytest.mark.parametrize(("prefill_slots", "decode_slots"), [(1, 1), (1, 8), (8, 1), (3, 2)])
def test_a_request_larger_than_the_pool_streams_through(prefill_slots, decode_slots):
    wire = Wire(Prefill(slots=prefill_slots), Decode(slots=decode_slots))
    pages = slots_of_pages(40.5)
    rooms = wire.offered(1, pages)
    assert len(wire.write_all()) == 41
    assert [(room.status, room.bytes) for room in rooms] == [
        (Status.SUCCESS, len(pages) * TOKEN_BYTES)
    ] * 2
    assert wire.prefill.slots.in_use == wire.decode.slots.in_use == 0


def test_a_short_request_does_not_wait_for_a_long_one():
    wire = Wire(Prefill(), Decode())
    _, long = wire.offered(1, slots_of_pages(40))
    _, short = wire.offered(2, slots_of_pages(2))
    wire.write_once()
    wire.write_once()
    assert (short.status, long.status) == (Status.SUCCESS, Status.TRANSFERRING)


@pytest.mark.parametrize("slots", [1, 3, 16])
def test_many_prefills_feed_one_decode_at_the_same_pace(slots):
    decode = Decode(slots=slots)
    wires = [Wire(Prefill(), decode) for _ in range(6)]
    rooms = [wire.offered(1, slots_of_pages(30))[1] for wire in wires]
    written = Counter(dict.fromkeys(wires, 0))
    while not any(room.ended for room in rooms):
        assert max(written.values()) - min(written.values()) <= 6
        for wire in wires:
            written[wire] += len(wire.write_once())
    while sum(len(wire.write_once()) for wire in wires):
        pass
    assert {room.status for room in rooms} == {Status.SUCCESS}


def test_one_prefill_serves_its_decodes_in_turn():
    prefill = Prefill(slots=1)
    wires = [Wire(prefill, Decode()) for _ in range(3)]
    for room, wire in enumerate(wires, 1):
        wire.offered(room, slots_of_pages(4))
    served = []
    for _ in range(12):
        (write,) = prefill.start_writes()
        served.append(write.outgoing.room)
        prefill.sender.wrote(write, "done")
    assert served == [1, 2, 3] * 4


def test_a_frozen_prefill_does_not_stop_another():
    decode = Decode(slots=4)
    frozen, healthy = Wire(Prefill(), decode), Wire(Prefill(), decode)
    frozen.offered(1, slots_of_pages(40))
    _, incoming = healthy.offered(2, slots_of_pages(40))
    healthy.write_all()
    assert incoming.status is Status.SUCCESS


def test_a_prefill_whose_writes_keep_failing_cannot_take_every_slot():
    decode = Decode(slots=16)
    broken, healthy = Wire(Prefill(), decode), Wire(Prefill(), decode)
    for room in range(1, 20):
        _, incoming = broken.offered(room, slots_of_pages(4))
        while broken.write_once("failed"):
            pass
        decode.receiver.tick()
        assert incoming.failure.cause in ("write_failed", "no_slots")
        assert broken.prefill.epoch in incoming.failure.peer
    _, incoming = healthy.offered(1, slots_of_pages(40))
    decode.receiver.tick()
    healthy.write_all()
    assert incoming.status is Status.SUCCESS

    for hold in decode.fences:
        decode.withheld.release(hold)
    _, incoming = broken.offered(99, slots_of_pages(4))
    broken.write_all()
    assert incoming.status is Status.SUCCESS


def outstanding(prefill):
    return sum(len(descriptors(write).lengths) for write in prefill.writes)


def test_at_most_1024_descriptors_are_outstanding():
    wire = Wire(Prefill(rule=DIRECT), Decode(slots=64, rule=DIRECT))
    rooms = [wire.offered(room, range(0, 2048, 2))[1] for room in range(1, 5)]
    peak = 0
    while wire.prefill.start_writes() or wire.prefill.writes:
        peak = max(peak, outstanding(wire.prefill))
        wire.prefill.sender.wrote(next(iter(wire.prefill.writes)), "done")
        wire.talk()
    assert 512 <= peak <= 1024
    assert {room.status for room in rooms} == {Status.SUCCESS}


def test_writes_from_a_lost_link_count_against_the_peers_1024():
    prefill, decode = Prefill(rule=DIRECT), Decode(slots=64, rule=DIRECT, withhold_limit=1)
    for room in range(1, 4):
        wire = Wire(prefill, decode)
        _, incoming = wire.offered(room, range(0, 2048, 2))
        prefill.start_writes()
        assert outstanding(prefill) <= 1024
        if room < 3:
            wire.cut()
    for write in list(prefill.writes):
        prefill.sender.wrote(write, "failed")
    wire.write_all()
    assert incoming.status is Status.SUCCESS
