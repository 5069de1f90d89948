"""A DP rank of prefill fails alone, and a request that no DP rank got ends promptly."""

import pytest

from sgl_disagg_ext.protocol.doors import DoorReport, Rejection
from sgl_disagg_ext.protocol.routing import FIND_DP_RANK
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.fleet import Fleet


@pytest.mark.parametrize("was_linked", [True, False])
def test_a_frozen_dp_rank_fails_only_its_own_requests_and_serves_again_later(was_linked):
    fleet = Fleet()
    if was_linked:
        fleet.request(0), fleet.request(1)
        fleet.wait(1)
        fleet.wires[0].cut()
    fleet.live = {1}

    lost, spared = fleet.request(0), fleet.request(1)
    fleet.wait(11)
    assert "DP rank 0 has not renewed its lease" in lost.failure.detail
    assert spared.status is Status.WAITING_FOR_INPUT

    fetches, next_one = fleet.fetches, fleet.request(1)
    assert (next_one.status, fleet.fetches) == (Status.WAITING_FOR_INPUT, fetches)

    fleet.live, again = {0, 1}, fleet.request(0)
    fleet.wait(1)
    assert again.status is Status.WAITING_FOR_INPUT


def test_requests_for_a_dead_dp_rank_do_not_keep_others_from_finding_theirs():
    fleet = Fleet()
    fleet.live, fleet.taken = {1}, {2: 1}
    fleet.request(0)
    fleet.wait(1)

    incoming = fleet.request(FIND_DP_RANK, room=2)
    fleet.wait(1)

    assert incoming.status is Status.WAITING_FOR_INPUT


@pytest.mark.parametrize(
    ("report", "seconds", "cause"),
    [
        (None, 12, "peer_lost"),
        (DoorReport("prefill", rejected=[Rejection(1, "too long")]), 2, "rejected"),
        (DoorReport("prefill", inside=[1]), 301, "timeout"),
    ],
)
def test_a_request_that_no_dp_rank_takes_ends_by_what_prefills_door_says(report, seconds, cause):
    fleet = Fleet()
    incoming = fleet.request(FIND_DP_RANK)

    fleet.wait(seconds - 2, report)
    assert not incoming.ended
    fleet.wait(2, report)

    assert incoming.failure.cause == cause
