"""Programs that were written against release 0.1.0 still work."""

import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest
from sgl_disagg_ext.transfer.dialer import Dialer
from sgl_disagg_ext.transfer.fences import Fences
from sgl_disagg_ext.transfer.routing import FIND_DP_RANK, Route, Routing

from bench.bare import await_status
from bench.release import export_release
from sgl_disagg_ext.kernels.copier import Finished
from sgl_disagg_ext.protocol import incoming, outgoing
from sgl_disagg_ext.protocol.states import Room, Status, failure
from sgl_disagg_ext.protocol.withheld import Hold
from tests.compat.history import needs_history
from tests.protocol.wiring import DIRECT, Decode, Prefill, Wire
from tests.transfer.conftest import own_environment as own_environment
from tests.transfer.conftest import ranks as ranks
from tests.waiting import wait_for


@pytest.mark.slow
@needs_history
def test_the_releases_own_tests_pass_on_todays_code(tmp_path):
    export_release(tmp_path, "tests", "bench", "pyproject.toml")
    (tmp_path / "sgl_disagg_ext").symlink_to(Path(__file__).parents[2] / "sgl_disagg_ext")
    folders = ("bootstrap", "decode", "layout", "loadtest", "protocol", "verify", "workload")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow and not matrix"]
    # That release refused a chunk that is larger than one slot, which is now served.
    command += ["-k", "not (test_a_bad_grant and bad4)"]

    finished = subprocess.run(
        [*command, *(f"tests/{name}" for name in folders)], cwd=tmp_path, capture_output=True
    )

    assert finished.returncode == 0, finished.stdout.decode()[-4000:]


def test_the_flags_of_a_request_follow_its_states():
    wire = Wire(Prefill(rule=DIRECT), Decode(rule=DIRECT))
    sent, received = wire.offered(1, range(8))
    (leg,), (member,), (arrival,) = received.legs, sent.members, wire.to_prefill.arrivals.values()
    (write,) = wire.prefill.start_writes()

    assert (arrival.leg, leg.heard_last, received.writers) == (leg, True, 1)
    assert (wire.to_decode.writing, wire.to_decode.seats) == (1, {(0, 0)})
    assert (arrival.landing, arrival.landed, member.done) == (False, False, False)
    wire.prefill.sender.wrote(write, True)
    wire.talk()
    assert (arrival.landing, arrival.landed, member.done, received.writers) == (True, True, True, 0)


def test_records_take_their_released_arguments():
    queue = deque()
    leg = incoming.Leg(None, None, True, False, {"kv": 3}, queue)
    arrival = incoming.Arrival(
        1, leg=leg, chunk=0, failures=0, slot=2, pieces=0, rows=0, landing=True
    )

    assert (leg.matched, leg.heard_last, leg.offered, leg.queue) == (True, False, {"kv": 3}, queue)
    assert (arrival.member, arrival.state) == (leg, "landing")
    assert outgoing.Member(None, 1, 2, None, None, True).may_go
    assert Hold(None, [arrival], sender_drained=True).sender_drained
    with pytest.raises(TypeError):
        Hold(None, [], drained=True)


@pytest.mark.parametrize("kind", [Room, incoming.Incoming])
def test_a_room_can_be_advanced_by_status(kind):
    room, failing = kind(1), kind(2)
    for status in (Status.WAITING_FOR_INPUT, Status.TRANSFERRING):
        room.advance(status)
        failing.advance(status)

    room.succeed(0)
    failing.fail(failure("aborted", "why"))

    assert (room.status, failing.failure.stage) == (Status.SUCCESS, "transfer")
    with pytest.raises(RuntimeError, match="SUCCESS cannot become FAILED"):
        room.advance(Status.FAILED)


def test_a_fence_passes_on_a_transport_without_sockets():
    fences, hold = Fences(data_port=0), Hold(None, [])
    fences.start(hold)

    assert fences.passed() == [hold]


def test_a_dialer_and_a_routing_of_ones_own_reach_a_real_prefill(ranks):
    (prefill,), (decode,) = ranks.pair()
    rank, room = decode.rank, incoming.Incoming(7)

    def hear(link, message):
        rank.receiver.handle(link, message)
        routing.link_opened()

    dialer = Dialer(rank, rank.node, rank.receiver, hear, lambda link, why: None)
    routing = Routing(rank, rank.node, rank.receiver, rank.client, dialer.link_to)
    rank._advance = dialer.flush
    rank.post(routing.add, Route(room, prefill.address, FIND_DP_RANK))

    assert await_status(room, Status.WAITING_FOR_INPUT) is Status.WAITING_FOR_INPUT
    assert list(dialer.links) == [prefill.node.epoch]


def test_a_watch_reports_its_end_or_its_error(ranks):
    (decode,), seen = ranks.decodes(), []

    decode.rank.watch(Finished(), lambda: seen.append("ended"), seen.append)
    decode.rank.watch(Finished(), lambda: 1 / 0, lambda error: seen.append(type(error)))

    wait_for(lambda: set(seen) == {"ended", ZeroDivisionError})
