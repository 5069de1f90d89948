"""What a write may still reach stays out of use until there is evidence that it cannot."""

from sgl_disagg_ext.layout.chunks import PathRule
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import (
    DIRECT,
    ROWS,
    Decode,
    Prefill,
    Wire,
    descriptors,
)

ABORTED = failure("aborted", "the client went away")


def direct_wire(decode=None):
    return Wire(Prefill(rule=DIRECT), decode or Decode(rule=DIRECT))


def test_an_aborted_requests_pages_settle_only_when_its_direct_write_ends():
    wire = direct_wire()
    _, incoming = wire.offered(1, range(8))
    (write,) = wire.prefill.start_writes()
    wire.decode.receiver.end(incoming, ABORTED)
    wire.talk()
    assert incoming.ended and not incoming.settled
    wire.prefill.sender.wrote(write, "done")
    wire.talk()
    assert incoming.settled


def test_an_aborted_packed_request_settles_at_once_and_is_never_scattered():
    wire = Wire(Prefill(), Decode())
    _, incoming = wire.offered(1, range(8))
    (write,) = wire.prefill.start_writes()
    wire.decode.receiver.end(incoming, ABORTED)
    assert incoming.settled and wire.decode.slots.in_use == 1
    wire.prefill.sender.wrote(write, "done")
    wire.talk()
    assert (wire.decode.landings, wire.decode.slots.in_use) == ([], 0)


def test_after_a_lost_link_pages_need_the_senders_word_and_a_fence_and_no_timer():
    wire = direct_wire()
    receiver = wire.decode.receiver
    _, incoming = wire.offered(1, range(8))
    (write,) = wire.prefill.start_writes()
    wire.cut()
    wire.decode.tick(1e9)
    again = Wire(wire.prefill, wire.decode)
    assert m.Flush(wire.downlink.id) in again.handshake
    assert not wire.decode.fences
    wire.prefill.sender.wrote(write, "failed")
    again.talk()
    (hold,) = wire.decode.fences
    assert not incoming.settled
    receiver.withheld.release(hold)
    assert incoming.settled


def test_a_flush_that_comes_late_on_a_dying_link_does_not_displace_the_next_links():
    wire = direct_wire()
    wire.offered(1, range(8))
    (write,) = wire.prefill.start_writes()
    wire.cut()
    dying = Wire(wire.prefill, wire.decode)
    dying.cut(wire.decode)
    again = Wire(wire.prefill, wire.decode)

    dying.tell(wire.prefill, m.Flush(wire.downlink.id))
    wire.prefill.sender.wrote(write, "failed")
    again.talk()

    assert len(wire.decode.fences) == 1


def test_a_failed_packed_write_is_sent_again_into_another_slot():
    wire = Wire(Prefill(), Decode())
    _, incoming = wire.offered(1, range(8))
    (failed,) = wire.write_once("failed")
    (repeated,) = wire.write_once()
    assert descriptors(repeated).targets != descriptors(failed).targets
    assert incoming.status is Status.SUCCESS
    assert wire.decode.slots.withheld == 1


def test_retries_are_bounded_and_the_next_request_succeeds():
    wire = Wire(Prefill(), Decode())
    rooms = wire.offered(1, range(8))
    assert [len(wire.write_once("failed")) for _ in range(4)] == [1, 1, 1, 0]
    assert [room.failure.cause for room in rooms] == ["write_failed"] * 2
    _, incoming = wire.offered(2, range(8))
    wire.write_all()
    assert incoming.status is Status.SUCCESS


def test_a_chunk_that_keeps_failing_its_checksum_names_the_buffer():
    wire = Wire(Prefill(checksum=True), Decode())
    receiver = wire.decode.receiver
    wire.decode.land = lambda arrival: receiver.landed(arrival, bytes(24) + b"damaged!")
    _, incoming = wire.offered(1, range(8))
    for _ in range(3):
        (write,) = wire.prefill.start_writes()
        wire.prefill.sender.wrote(write, "done", [bytes(32)])
        wire.talk()
    assert incoming.failure.cause == "checksum"
    assert "kv/v of layer 1, positions 0 to 8" in incoming.failure.detail


def test_past_the_cap_the_direct_path_is_off_until_the_pages_return():
    wire = direct_wire(Decode(rule=DIRECT, withhold_limit=0.1))
    receiver = wire.decode.receiver

    def paths(room):
        wire.offered(room, range(8))
        return {write.direct for write in wire.write_all()}

    for room, over in ((1, False), (2, True)):
        wire.offered(room, range(ROWS // 16))
        wire.write_once("failed")
        assert receiver.withheld.rows == room * ROWS // 16
        assert receiver.withheld.is_over_limit is over
        assert paths(10 + room) == {not over}
    receiver.withheld.release(wire.decode.fences[0])
    assert paths(20) == {True}


def test_with_every_slot_withheld_packed_requests_fail_and_direct_ones_go_on():
    decode, scattered = Decode(slots=2, rule=PathRule(16 << 10)), range(0, 128, 2)
    for _ in range(2):
        silent = Wire(Prefill(), decode)
        silent.offered(1, scattered)
        silent.cut()
    _, packed = Wire(Prefill(), decode).offered(2, scattered)
    wire = direct_wire(decode)
    _, direct = wire.offered(3, range(2048))
    decode.receiver.tick()
    wire.write_all()
    assert packed.failure.cause == "no_slots"
    assert direct.status is Status.SUCCESS
