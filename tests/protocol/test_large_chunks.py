"""A chunk takes as many neighbouring slots as its share allows, and shrinks rather than wait."""

import itertools
import random

import pytest

from sgl_disagg_ext.protocol.slots import DpRank, Holder, Slots
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import (
    LARGE,
    MIB,
    TOKEN_BYTES,
    Decode,
    Prefill,
    Wire,
    descriptors,
    shard,
)

# A piece of 256 tokens fills a slot, and there are four pieces.
PAGES = range(1024)
SERVERS = itertools.count()


def large_wire(prefill=None, decode=None):
    return Wire(prefill or Prefill(slots=24, **LARGE), decode or Decode(slots=24, **LARGE))


def take(slots, count):
    """As a server of its own, which is sure to get a slot while there is one."""
    return slots.take(Holder(DpRank(str(next(SERVERS))), 1), count * slots.slot_bytes)


def test_runs_never_overlap_and_one_is_found_while_any_slot_is_free():
    draw, pool, held = random.Random(0), Slots(20, 1), []
    for _ in range(2000):
        if held and (not pool.free or draw.random() < 0.45):
            pool.give_back(held.pop(draw.randrange(len(held))))
        else:
            wanted = draw.randint(1, 8)
            held.append(take(pool, wanted))
            assert 1 <= held[-1].count <= wanted
        taken = [slot for run in held for slot in range(run.start, run.start + run.count)]
        assert len(taken) == len(set(taken)) == pool.in_use
        assert set(taken) <= set(range(20))


def test_chunks_grow_with_the_staging():
    wire = large_wire()

    _, incoming = wire.offered(1, PAGES)

    assert [descriptors(write).lengths for write in wire.write_all()] == [[4 * MIB]] * 4
    assert incoming.status is Status.SUCCESS


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_fragmented_staging_makes_smaller_writes_of_the_same_bytes(side):
    wire = large_wire()
    slots, other = getattr(wire, side).slots, Holder(DpRank("other"), 1)
    for run in [slots._take(other, 1, "moving") for _ in range(24)][::2]:
        slots.give_back(run)

    _, incoming = wire.offered(1, PAGES)
    writes = wire.write_all()

    assert [descriptors(write).lengths for write in writes] == [[MIB]] * 16
    assert (incoming.status, incoming.bytes) == (Status.SUCCESS, len(PAGES) * TOKEN_BYTES)
    assert slots.in_use == 12


def test_the_ranks_of_a_frozen_prefill_hold_at_most_half_of_decodes_slots():
    decode = Decode(slots=48, **LARGE)
    wires = [large_wire(Prefill(shard(4, rank), 48, **LARGE), decode) for rank in range(4)]
    outgoing = [wire.prefill.open(1) for wire in wires]
    decode.open(1, *wires, pages=range(4096))

    for wire, each in zip(wires, outgoing, strict=True):
        wire.talk()
        wire.prefill.offer_all(each, range(4096))
        wire.talk()

    assert 16 <= decode.slots.in_use <= 24


def test_a_frozen_decode_leaves_prefill_slots_for_another():
    prefill = Prefill(slots=24, **LARGE)
    frozen, healthy = large_wire(prefill), large_wire(prefill)
    frozen.offered(1, range(4096))
    prefill.start_writes()

    _, incoming = healthy.offered(2, PAGES)

    assert {write.size for write in healthy.write_all()} == {4 * MIB}
    assert incoming.status is Status.SUCCESS


def test_a_lost_links_slots_are_reused_only_after_their_gather():
    wire = large_wire()
    wire.offered(1, range(512))
    on_the_wire, gathering = wire.prefill.start_writes()
    wire.prefill.sender.writing.left_staging(on_the_wire)

    wire.cut()

    assert (on_the_wire.run, wire.prefill.slots.in_use) == (None, gathering.run.count)
