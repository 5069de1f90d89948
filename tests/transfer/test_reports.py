"""The log line and the peers' metrics, from timelines whose times are given."""

import logging

import pytest

from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.timeline import TRANSFER_PHASES, Step, seconds_covered
from sgl_disagg_ext.transfer.metrics import Metrics
from sgl_disagg_ext.transfer.peer_metrics import MAX_PEERS, MAX_STRANGERS
from sgl_disagg_ext.transfer.reports import LINES_A_WINDOW, WINDOW_SECONDS, Reports
from tests.protocol.wiring import AUX, DIRECT, PACKED, Decode, Prefill, Wire


class Rank:
    def __init__(self):
        self.now, self.metrics = 0.0, Metrics("prefill", "TP0", "tcp")
        self.reports = Reports("prefill", self.metrics, 1.0, lambda: self.now)

    def end(self, peer, *steps, offered=None, cause=None, met=True, rid="r"):
        room = Outgoing(7)
        room.rid, room.peer, room.met_peer, room.bytes = rid, peer, met, 64
        room.timeline.steps += steps
        room.timeline.offered = offered
        if cause:
            room.end(failure(cause, "why"), self.now)
        self.reports.ended(room)
        self.reports.publish()

    def counted(self, outcome):
        samples = (s for family in self.metrics.registry.collect() for s in family.samples)
        ours = (s for s in samples if s.name == "sgl_disagg_peer_transfers_total" and s.value)
        return {s.labels["peer"]: s.value for s in ours if s.labels["outcome"] == outcome}


@pytest.fixture
def rank(caplog):
    caplog.set_level(logging.INFO)
    return Rank()


def test_a_slow_transfer_gets_one_line_with_the_time_of_each_phase(rank, caplog):
    rank.now = 14.5
    rank.end(
        "d:1",
        Step("wait_peer", 0, 2),
        Step("compute", 2, 10),
        Step("wire", 10, 10.25, "TP0", "direct", 16),
        Step("pack", 10.5, 11, "TP1", "packed", 24),
        Step("wire", 11, 13, "TP1", "packed", 24),
        Step("wire", 12, 14, "TP1", "packed", 24),
        offered=10,
        rid="a b\n",
    )

    assert caplog.messages == [
        "Slow transfer: rid='a b\\n' room=7 peer='d:1' link='TP1' path=direct+packed bytes=64 "
        "transfer=4.500s wait_peer=2.000s compute=8.000s wait_grant=0.500s pack=0.500s "
        "wire=3.250s confirm=0.500s"
    ]
    assert rank.counted("slow") == {"d:1": 1}


def test_queues_and_the_prefill_of_later_chunks_do_not_make_a_transfer_slow(rank, caplog):
    rank.now = 60.2
    writes = (Step("wire", at, at + 0.1, "TP0") for at in (40, 60))
    rank.end("d:1", Step("wait_peer", 0, 20), Step("compute", 20, 60), *writes, offered=60)

    assert (caplog.messages, rank.counted("ok")) == ([], {"d:1": 1})


@pytest.mark.parametrize("rule", [PACKED, DIRECT], ids=["packed", "direct"])
@pytest.mark.parametrize("early_requests", [0, 4])
def test_decode_does_not_book_the_compute_after_a_cached_prefix_as_transfer(rule, early_requests):
    decode = Decode(slots=32, rule=rule, early_requests=early_requests, withhold_limit=0)
    wire = Wire(Prefill(rule=rule), decode)
    outgoing, incoming = wire.requested(1, range(100))
    wire.prefill.sender.offer(outgoing, range(60), 60)
    wire.write_all()

    wire.prefill.local.now = decode.local.now = 6.0
    wire.prefill.sender.offer(outgoing, range(60, 100), 40, [], AUX)
    wire.write_all()

    steps = incoming.timeline.close(6.0, succeeded=True, confirmed=False)
    assert seconds_covered(step for step in steps if step.phase == "compute") == 6
    assert seconds_covered(step for step in steps if step.phase in TRANSFER_PHASES) == 0


def test_a_flood_of_failures_is_counted_and_hides_no_other_peer(rank, caplog):
    rank.reports.tick()
    for _ in range(LINES_A_WINDOW + 500):
        rank.end("bad:1", cause="timeout")
    rank.end("other:1", cause="checksum")
    rank.end("bad:1", cause="aborted")

    assert len(caplog.messages) == LINES_A_WINDOW + 2
    assert [record.levelname for record in caplog.records[-2:]] == ["WARNING", "INFO"]
    rank.now += WINDOW_SECONDS
    rank.reports.tick()
    rank.end("bad:1", cause="timeout")
    assert caplog.messages[-2] == "500 more failed transfers with bad:1 were not logged."
    assert caplog.messages[-1].startswith("Failed transfer: rid='r' room=7 peer='bad:1' cause=ti")


def test_made_up_addresses_cannot_use_up_the_names_of_real_peers(rank):
    for number in range(300):
        rank.end(f"nobody{number}\ud800", cause="unreachable", met=False)
    for number in range(300):
        rank.end(f"real{number}")

    failed, served = rank.counted("failed"), rank.counted("ok")
    assert (len(failed), failed["other"]) == (MAX_STRANGERS + 1, 300 - MAX_STRANGERS)
    assert len(served) == MAX_PEERS - MAX_STRANGERS + 1
    assert sum(served.values()) == 300
