import itertools

import pytest

from sgl_disagg_ext.protocol import lobby
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import Decode, Prefill, Wire, shard

ABORTED = failure("aborted", "the client went away")


@pytest.fixture
def wire():
    return Wire(Prefill(bootstrap_timeout=30), Decode())


@pytest.fixture
def wires():
    prefill = Prefill()
    return [Wire(prefill, Decode(shard(tp=2, tp_rank=rank))) for rank in range(2)]


def ask(wire, room, **request):
    incoming = wire.decode.open(room, wire, pages=[0, 1], **request)
    wire.talk()
    return incoming


@pytest.mark.parametrize("order", list(itertools.permutations(["prefill", 0, 1])))
def test_prefill_goes_on_once_everyone_has_come_in_any_order(wires, order):
    prefill, outgoing = wires[0].prefill, None
    for who in order:
        assert outgoing is None or outgoing.status is Status.BOOTSTRAPPING
        if who == "prefill":
            outgoing = prefill.open(7)
        else:
            ask(wires[who], 7)
    assert outgoing.status is Status.WAITING_FOR_INPUT
    assert len(prefill.sender.lobby) == 0


def test_prefill_waits_until_decode_has_pages(wire):
    outgoing, incoming = wire.prefill.open(7), wire.decode.open(7, wire)
    wire.talk()
    assert outgoing.status is Status.BOOTSTRAPPING
    wire.decode.receiver.request(incoming, [3], [], 0)
    wire.talk()
    assert outgoing.status is Status.WAITING_FOR_INPUT


def test_an_early_abort_on_one_decode_rank_reaches_every_latecomer(wires):
    wires[0].decode.receiver.end(ask(wires[0], 7), ABORTED)
    wires[0].talk()
    assert wires[0].prefill.open(7).failure.detail == ABORTED.detail
    assert ask(wires[1], 7).failure.detail == ABORTED.detail
    assert len(wires[0].prefill.sender.lobby) == 0


@pytest.mark.parametrize("first_ends_by", ["success", "abort", "reaching prefill only"])
def test_a_room_can_be_used_again(wire, first_ends_by):
    if first_ends_by == "reaching prefill only":
        outgoing = wire.prefill.open(7)
    else:
        outgoing, _ = wire.offered(7, [0, 1])
    if first_ends_by != "success":
        wire.prefill.sender.fail(outgoing, ABORTED)
    wire.write_all()
    rooms = wire.offered(7, [2, 3])
    wire.write_all()
    assert [room.status for room in rooms] == [Status.SUCCESS] * 2


def test_two_prefill_requests_in_one_room_both_fail(wire):
    rooms = [wire.prefill.open(7), wire.prefill.open(7), ask(wire, 7)]
    assert [room.failure.cause for room in rooms] == ["duplicate_room"] * 3


def test_two_decode_servers_in_one_room_both_fail(wire):
    other = Wire(wire.prefill, Decode())
    rooms = [ask(wire, 7), ask(other, 7), wire.prefill.open(7)]
    wire.talk()
    assert [room.failure.cause for room in rooms] == ["duplicate_room"] * 3


@pytest.mark.parametrize("order", ["PPDD", "DDPP", "PDDP", "DPPD", "PPPDDD", "DDPDPP"])
def test_every_request_that_shares_a_room_ends_at_once(wire, order):
    # Without pages a decode rank has not matched yet, so the room is still shared.
    rooms = []
    for side in order:
        rooms.append(wire.prefill.open(7) if side == "P" else wire.decode.open(7, wire))
        wire.talk()

    assert [room.failure.cause for room in rooms] == ["duplicate_room"] * len(order)
    assert len(wire.prefill.sender.lobby) == 0


def test_decode_ranks_must_agree_on_their_prefix(wires):
    outgoing = wires[0].prefill.open(7)
    ask(wires[0], 7, prefix=4)
    ask(wires[1], 7, prefix=8)
    assert "[(4, 6), (8, 10)]" in outgoing.failure.detail


def test_a_failure_that_nobody_comes_for_is_forgotten(wire):
    sender = wire.prefill.sender
    sender.fail(wire.prefill.open(7), ABORTED)
    for now, remembered in ((29, 1), (30, 0)):
        wire.prefill.tick(now)
        assert len(sender.lobby) == remembered


def test_the_lobby_is_bounded(wire, monkeypatch):
    monkeypatch.setattr(lobby, "MAX_ROOMS", 4)
    sender = wire.prefill.sender
    rooms = [wire.prefill.open(room) for room in range(6)]
    assert [room.failure and room.failure.cause for room in rooms] == [None] * 4 + ["rejected"] * 2
    assert ask(wire, 9).failure.cause == "rejected"
    sender.fail(rooms[0], ABORTED)
    for room in range(100, 200):
        sender.fail(wire.prefill.open(room), ABORTED)
    wire.prefill.open(200)
    assert len(sender.lobby) == 4 + 4
