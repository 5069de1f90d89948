"""A server's door reports to a real bootstrap service."""

import asyncio
import itertools
import time

import pytest

from sgl_disagg_ext.protocol.doors import REPORT_SECONDS, DoorLog, Missing, Rejection
from sgl_disagg_ext.transfer.door import Door
from tests.transfer.ranks import ROOMS, spec
from tests.waiting import wait_for


@pytest.fixture
def reports(monkeypatch):
    heard, note = [], DoorLog.note
    monkeypatch.setattr(DoorLog, "note", lambda *given: (heard.append(given[1]), note(*given)))
    return heard


def test_no_rejection_of_a_burst_is_dropped_even_without_a_whole_topology(ranks):
    (prefill,), (decode,) = ranks.pair()
    prefill.lease.stop()
    door, rooms = Door("decode", spec().settings), range(10**6, 10**6 + 8000)
    first = prefill.open(next(ROOMS))

    for room in [*rooms, first.room]:
        door.reject(prefill.address, room, "too long")

    assert wait_for(lambda: first.failure).detail == "decode turned the request down: too long"
    verdicts = decode.rank.ask_doors(prefill.address, [Missing(x, "decode", 0, 0) for x in rooms])
    assert len(verdicts) == len(rooms)


def test_only_prefills_own_door_can_speak_for_it(ranks, reports):
    (prefill,) = ranks.prefills()

    Door("prefill", spec().settings, "another key").reject(prefill.address, 1, "no")
    time.sleep(0.3)
    Door("prefill", spec().settings, "bare").reject(prefill.address, 2, "no")

    assert [report.rejected for report in wait_for(lambda: reports)] == [[Rejection(2, "no")]]


def test_a_stream_of_rejections_does_not_crowd_out_the_reports(ranks, reports, monkeypatch):
    monkeypatch.setattr("sgl_disagg_ext.transfer.door.REPORT_SECONDS", 0.1)
    (prefill,) = ranks.prefills()
    door, rooms = Door("decode", spec().settings), itertools.count(2)
    door._client.report_door = lambda address, report: (reports.append(report), time.sleep(0.02))

    async def serve():
        with door.holding(lambda: [(prefill.address, 1)]):
            for _ in range(500):
                door.reject(prefill.address, next(rooms), "no")
                await asyncio.sleep(0.002)

    asyncio.run(serve())

    assert sum(report.inside == [1] for report in reports) >= 6


@pytest.mark.slow
def test_it_reports_what_stays_inside_and_when_it_cannot_see(ranks, reports):
    (prefill,) = ranks.prefills()
    door, blind = Door("decode", spec().settings), Door("prefill", spec().settings, "bare")
    blind.cannot_see(prefill.address)

    batch = [(prefill.address, 1)]

    async def serve():
        with door.holding(lambda: batch), door.holding(lambda: [(prefill.address, 2)]) as leave:
            batch.append((prefill.address, 3))
            leave()
            time.sleep(2 * REPORT_SECONDS + 1)

    asyncio.run(serve())

    assert {(x.role, *x.inside, x.is_blocked) for x in reports[-2:]} == {
        ("decode", 1, 3, True),
        ("prefill", True),
    }
