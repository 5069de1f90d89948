"""What prefill has for the client reaches decode whole, a part at a time, and only if wanted."""

import random

import pytest

from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import Decode, Prefill, Wire

FIRST, PART = m.OFFERED_REPLY_BYTES, m.FETCHED_REPLY_BYTES
WANTS = {"logprobs": "all"}


@pytest.fixture
def wire():
    return Wire(Prefill(), Decode())


def offered(wire, room, size, wants=WANTS):
    """The offer has been sent, and has not been delivered."""
    outgoing, incoming = wire.prefill.open(room), wire.decode.open(room, wire)
    incoming.wants = wants
    wire.decode.receiver.request(incoming, [room], [], 0)
    wire.talk()
    outgoing.reply = random.Random(room).randbytes(size)
    return outgoing, incoming


@pytest.mark.parametrize("size", [0, 1, FIRST, FIRST + 1, FIRST + PART, FIRST + 2 * PART + 1])
def test_a_reply_of_any_size_arrives_whole(wire, size):
    outgoing, incoming = offered(wire, 1, size)

    wire.prefill.offer_all(outgoing, [1])
    wire.write_all()

    assert (incoming.status, outgoing.status) == (Status.SUCCESS, Status.SUCCESS)
    assert incoming.reply == outgoing.reply
    assert any(isinstance(each, m.Fetch) for each in wire.heard) == (size > FIRST)


def test_none_is_sent_unless_it_is_wanted(wire):
    outgoing, incoming = offered(wire, 1, 100, wants={})

    wire.prefill.offer_all(outgoing, [1])
    wire.write_all()

    assert (incoming.status, incoming.reply) == (Status.SUCCESS, b"")
    assert not wire.tell(wire.prefill, m.Fetch(offered(wire, 2, 9, {})[1].generation, 0))


def test_a_link_fetches_one_part_at_a_time_and_gets_past_a_request_that_fails(wire):
    requests = [offered(wire, room, 3 * PART) for room in (1, 2, 3)]
    for outgoing, _ in requests:
        wire.prefill.offer_all(outgoing, [outgoing.room])

    wire.prefill.sender.fail(requests[0][0], failure("aborted", "no reason"))
    wire.write_all()

    assert [bytes(x.reply) for _, x in requests[1:]] == [x.reply for x, _ in requests[1:]]
    assert [x.status for _, x in requests] == [Status.FAILED, Status.SUCCESS, Status.SUCCESS]
    kinds = [type(x) for x in wire.heard if isinstance(x, m.Fetch | m.Fetched) and x.generation]
    assert kinds == [m.Fetch, m.Fetched] * 6
    assert not wire.downlink.fetching


def test_a_part_that_was_not_offered_ends_the_link(wire):
    _, incoming = offered(wire, 1, 0)

    assert not wire.tell(wire.decode, m.Fetched(incoming.generation, b"x"))
    assert incoming.status is Status.FAILED
