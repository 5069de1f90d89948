"""Decode grants as it names its pages, so that prefill can write without asking."""

import pytest

from sgl_disagg_ext.layout.chunks import PathRule
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import (
    AUX,
    DIRECT,
    LARGE,
    MAPPED,
    PACKED,
    ROWS,
    TOKEN_BYTES,
    TOKENS_PER_SLOT,
    Decode,
    Prefill,
    Wire,
    descriptors,
    rows_of,
    shard,
)

ABORTED = failure("aborted", "the client went away")
PATHS = pytest.mark.parametrize("rule", [PACKED, DIRECT], ids=["packed", "direct"])


def early_wire(rule, page_size=1, **decode):
    own = shard(page_size=page_size)
    prefill = Prefill(own, 32, rule, **LARGE)
    return Wire(prefill, Decode(own, 32, rule, **LARGE, **decode))


def kinds(messages):
    return [type(message).__name__ for message in messages]


@PATHS
def test_a_short_request_is_one_chunk_and_one_round_trip(rule):
    wire = early_wire(rule)
    outgoing, incoming = wire.requested(1, range(0, 200, 2))
    assert wire.prefill.start_writes() == []

    wire.prefill.offer_all(outgoing, range(100))
    (write,) = wire.prefill.start_writes()
    wire.prefill.sender.wrote(write, "done")
    wire.talk()

    assert kinds(wire.heard) == ["Open", "Request", "Grant", "Offer", "Written", "Done"]
    assert outgoing.status is incoming.status is Status.SUCCESS


def test_decode_is_woken_once_however_many_direct_writes_there_are():
    wire = early_wire(DIRECT)
    outgoing, incoming = wire.requested(1, range(0, 4096, 2))
    sender, writes = wire.prefill.sender, 0

    wire.prefill.offer_all(outgoing, range(2048))
    while wire.prefill.start_writes() or wire.prefill.writes:
        assert not wire.prefill.links.unsent
        sender.wrote(next(iter(wire.prefill.writes)), "done")
        writes += 1
    wire.talk()

    assert writes == 4
    assert kinds(wire.heard[-3:]) == ["Offer", "Written", "Done"]
    assert (incoming.status, incoming.bytes) == (Status.SUCCESS, 2048 * TOKEN_BYTES)


def test_a_chunked_prefill_writes_each_part_as_soon_as_it_has_it():
    wire = early_wire(DIRECT)
    outgoing, incoming = wire.requested(1, range(100))

    wire.prefill.sender.offer(outgoing, range(60), 60)
    (first,) = wire.write_once()
    wire.prefill.sender.offer(outgoing, range(60, 100), 40, [], AUX)
    (second,) = wire.write_once()

    assert (rows_of(first), rows_of(second)) == ([*range(60)], [*range(60, 100)])
    assert incoming.status is Status.SUCCESS


@PATHS
def test_only_the_filled_part_of_the_last_page_is_sent(rule):
    wire = early_wire(rule, page_size=16)
    outgoing, incoming = wire.requested(1, [5, 2], length=19)

    wire.prefill.sender.offer(outgoing, [0, 1], 19, [], AUX)
    (write,) = wire.write_once()

    assert sum(descriptors(write).lengths) == incoming.bytes == 19 * TOKEN_BYTES
    assert wire.decode.landings[0].target.rows.tolist() == [*range(80, 96), 32, 33, 34]


@PATHS
@pytest.mark.parametrize("tokens", [40, 60])
def test_prompts_of_different_lengths_are_a_mismatch_on_both_sides(rule, tokens):
    wire = early_wire(rule)
    outgoing, incoming = wire.requested(1, range(50))

    wire.prefill.offer_all(outgoing, range(tokens))
    for write in wire.prefill.start_writes():
        assert len(rows_of(write)) <= 50
        wire.prefill.sender.wrote(write, "done")
    wire.talk()

    assert outgoing.failure.cause == incoming.failure.cause == "mismatch"
    assert incoming.settled and not wire.decode.slots.in_use


@PATHS
@pytest.mark.parametrize("prefill_has_it", [True, False])
def test_an_abort_before_the_prefill_frees_what_was_granted(rule, prefill_has_it):
    wire = early_wire(rule)
    if prefill_has_it:
        wire.prefill.open(1)
    incoming = wire.decode.open(1, wire, pages=range(8))
    wire.talk()
    receiver = wire.decode.receiver

    receiver.end(incoming, ABORTED)
    assert wire.decode.slots.in_use or not incoming.settled
    wire.talk()

    assert incoming.settled and not wire.decode.slots.in_use


@PATHS
def test_requests_that_wait_for_their_prefill_hold_up_no_other_and_expose_little(rule):
    wire = early_wire(rule, withhold_limit=0)
    waiting = [wire.requested(room, range(TOKENS_PER_SLOT))[1] for room in range(1, 41)]

    _, incoming = wire.offered(99, range(20 * TOKENS_PER_SLOT))
    wire.write_all()
    wire.cut()

    assert incoming.status is Status.SUCCESS
    withheld = sum(not each.settled for each in waiting) + wire.decode.slots.withheld
    assert withheld == 4


def test_decodes_transfer_time_covers_a_write_that_it_heard_of_late():
    wire = early_wire(DIRECT)
    outgoing, incoming = wire.requested(1, range(8))
    outgoing.started, wire.decode.local.now = 10.0, 500.0

    wire.prefill.offer_all(outgoing, range(8))
    wire.prefill.local.now = 12.5
    wire.write_all()

    assert incoming.seconds == 2.5


def mapped_wire(**decode):
    return Wire(Prefill(**MAPPED), Decode(**MAPPED, **decode))


def grants_heard(wire):
    return [message.generation for message in wire.heard if isinstance(message, m.Grant)]


@pytest.mark.parametrize(
    ("limits", "pinned"),
    [({}, ROWS // 8 // 32), ({"most_requests": 48}, 6), ({"most_requests": 8}, 4)],
)
def test_a_frozen_prefill_pins_half_of_the_withhold_limit_or_four_requests(limits, pinned):
    wire = mapped_wire(**limits)
    waiting = [wire.requested(room, range(32))[1] for room in range(1, 41)]

    wire.cut()

    assert [not each.settled for each in waiting] == [True] * pinned + [False] * (40 - pinned)


def test_requests_in_line_have_their_grants_before_their_turn_to_be_computed():
    wire = mapped_wire(most_requests=8)
    queue = [wire.requested(room, range(32)) for room in range(1, 21)]

    for outgoing, incoming in queue:
        assert incoming.generation in grants_heard(wire)
        wire.prefill.offer_all(outgoing, range(64, 0, -2))
        assert len(wire.write_all()) == 1
        assert incoming.status is Status.SUCCESS
    assert len(grants_heard(wire)) == 20


def test_without_staging_and_past_the_withhold_limit_each_grant_waits_for_its_offer():
    decode = Decode(withhold_limit=0.01, **MAPPED)
    frozen = Wire(Prefill(**MAPPED), decode)
    frozen.requested(1, range(100))
    frozen.cut()
    wire = Wire(Prefill(**MAPPED), decode)

    outgoing, incoming = wire.requested(2, range(200, 208))
    assert grants_heard(wire) == []
    wire.prefill.offer_all(outgoing, range(8))
    wire.write_all()

    assert incoming.status is Status.SUCCESS


@pytest.mark.parametrize(("pages", "gathered"), [(range(512), False), (range(0, 1024, 2), True)])
def test_contiguous_pages_on_decode_need_no_round_trip_wherever_prefills_lie(pages, gathered):
    wire = early_wire(PathRule(min_run_bytes=64 << 10))
    outgoing, incoming = wire.requested(1, range(512))

    wire.prefill.offer_all(outgoing, pages)
    writes = wire.prefill.start_writes()
    for write in writes:
        wire.prefill.sender.wrote(write, "done")
    wire.talk()

    assert {(write.direct, write.gather is not None) for write in writes} == {(True, gathered)}
    assert sum(len(descriptors(write).lengths) for write in writes) <= 8
    assert incoming.status is Status.SUCCESS
    assert not wire.decode.slots.in_use
