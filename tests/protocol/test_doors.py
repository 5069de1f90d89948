"""A request that reached only one server ends promptly, and one that is merely slow does not."""

import pytest

from sgl_disagg_ext.protocol.doors import REPORT_SECONDS, DoorLog, DoorReport, LobbyWatch, Rejection
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import Decode, Prefill, Wire

ROLES = pytest.mark.parametrize("absent", ["prefill", "decode"])
TICK = 0.25


class Pair:
    def __init__(self):
        self.wire, self.log, self.now = Wire(Prefill(), Decode()), DoorLog(), 0.0
        self.watch = LobbyWatch(self.wire.prefill.sender, self._ask)
        self.questions = 0

    def submit(self, role, pages=(0, 1)):
        wire = self.wire
        room = wire.prefill.open(7) if role == "prefill" else wire.decode.open(7, wire, pages=pages)
        wire.talk()
        return room

    def all_but(self, absent, **request):
        return self.submit("decode" if absent == "prefill" else "prefill", **request)

    def wait(self, seconds, report=None):
        for _ in range(int(seconds / TICK)):
            self.now += TICK
            if report is not None and self.now % REPORT_SECONDS == 0:
                self.log.note(report, self.now)
            self.wire.prefill.tick(self.now)
            self.watch.tick()
            self.wire.talk()

    def _ask(self, question, then):
        self.questions += 1
        then(self.log.judge(question, self.now))


@ROLES
def test_one_that_never_reached_the_other_door_ends_after_ten_seconds(absent):
    pair = Pair()
    room = pair.all_but(absent)

    pair.wait(10)
    assert not room.ended
    pair.wait(1.5)

    assert room.failure.cause == "peer_lost"
    assert f"did not reach {absent} within 10 s" in room.failure.detail
    assert len(pair.wire.prefill.sender.lobby) == 0


@ROLES
@pytest.mark.parametrize("news", [{"inside": [7]}, {"is_blocked": True}])
def test_one_that_is_behind_the_other_door_may_take_minutes(absent, news):
    pair = Pair()
    room = pair.all_but(absent)

    pair.wait(200, DoorReport(absent, **news))
    latecomer = pair.submit(absent)

    assert {room.status, latecomer.status} == {Status.WAITING_FOR_INPUT, Status.TRANSFERRING}


@ROLES
def test_it_ends_once_the_other_server_has_stopped_reporting(absent):
    pair = Pair()
    room = pair.all_but(absent)

    pair.wait(30, DoorReport(absent, [7]))
    pair.wait(11.5)

    assert room.failure.cause == "peer_lost"


def test_a_recompute_may_wait_for_its_pages():
    pair = Pair()
    incoming = pair.submit("decode", pages=None)

    pair.wait(200)

    assert not incoming.ended


@ROLES
@pytest.mark.parametrize("rejected_first", [True, False])
def test_a_rejection_ends_it_with_the_reason_and_frees_the_room(absent, rejected_first):
    pair, report = Pair(), DoorReport(absent, rejected=[Rejection(7, "the prompt is too long")])
    if rejected_first:
        pair.log.note(report, pair.now)
        pair.wait(100)
    room = pair.all_but(absent, pages=None)
    if not rejected_first:
        pair.wait(2)
        pair.log.note(report, pair.now)

    pair.wait(1.25)

    assert room.failure.detail == f"{absent} turned the request down: the prompt is too long"
    again = pair.all_but(absent)
    pair.wait(2)
    assert not (again.ended or pair.submit(absent).ended)


def test_a_request_that_both_turned_down_leaves_nothing_behind():
    pair = Pair()
    for role in ("prefill", "decode"):
        pair.log.note(DoorReport(role, rejected=[Rejection(7, "too long")]), 0)
    room = pair.submit("prefill")

    pair.wait(5)

    assert not room.ended


def test_a_service_that_was_held_up_waits_for_the_reports_that_it_has_missed():
    pair = Pair()
    room = pair.submit("prefill")
    pair.wait(2)

    pair.now += 60
    pair.wait(5)

    assert not room.ended


def test_a_request_whose_halves_meet_at_once_costs_no_question():
    pair = Pair()
    pair.submit("prefill")
    pair.submit("decode", pages=None)

    pair.wait(20)

    assert pair.questions == 0
