"""What TCP on host memory forgives, and RDMA and CUDA would not."""

import random
import time

import pytest

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.messages import PROBE_BYTES
from sgl_disagg_ext.protocol.states import Status
from tests.transfer.ranks import Gate, begin
from tests.waiting import wait_for

# Long enough for a rank that did not wait to have gone ahead.
WHILE = 0.3
# 24 MiB, in slots of 1 MiB of which each rank has 7.
LARGE = {"head_bytes": 2048, "pages": 2048}
LARGE_PAGES = range(1536)


def inside(span, regions):
    return any(span.start in region and span.stop <= region.stop for region in regions)


@pytest.mark.parametrize("path", ["packed", "direct"])
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (1, 2), (2, 1)])
def test_both_ends_of_every_descriptor_are_registered(ranks, path, prefill_tp, decode_tp):
    prefills, decodes = ranks.pair(prefill_tp, decode_tp, path=path, pages=1500)
    shuffled = random.Random(0).sample(range(1500), 1500)

    begin(prefills, decodes, range(1500), range(1500)).assert_arrives()
    begin(prefills, decodes, range(1500), shuffled).assert_arrives()

    registered = {decode.node.wire.address: decode.spy.registered for decode in decodes}
    for prefill in prefills:
        assert prefill.metric("chunks_total", path=path) >= 2
        assert max(prefill.spy.batches) * CHUNKS_IN_FLIGHT <= 1024
        for session, source, target in prefill.spy.writes:
            assert inside(source, prefill.spy.registered)
            assert inside(target, registered[session])


def test_the_first_tokens_metadata_does_not_travel_through_mooncake(ranks):
    prefills, decodes = ranks.pair(path="direct")

    begin(prefills, decodes).assert_arrives()

    for rank in prefills + decodes:
        assert not any(rank.first_tokens.ctypes.data in region for region in rank.spy.registered)


@pytest.mark.parametrize("path", ["packed", "direct", "mapped", "nixl-packed", "nixl-direct"])
def test_sending_waits_for_sglangs_event(ranks, path):
    prefills, decodes = ranks.pair(path=path)
    event = Gate()

    transfer = begin(prefills, decodes, range(40), event=event)
    time.sleep(WHILE)
    prefills[0].fill(transfer.room, list(range(40)))
    event.is_open = True

    transfer.assert_arrives()


def test_a_request_behind_an_event_holds_up_no_other(ranks):
    prefills, decodes = ranks.pair()
    event = Gate()
    held = begin(prefills, decodes, range(100, 140), event=event)

    begin(prefills, decodes).assert_arrives()

    assert held.incoming[0].status is Status.TRANSFERRING
    event.is_open = True


def test_the_wire_waits_for_the_gather(ranks):
    prefills, decodes = ranks.pair(path="packed", **LARGE)
    gate = Gate().delay(prefills[0].copier, "gather")

    transfer = begin(prefills, decodes, LARGE_PAGES)
    wait_for(lambda: gate.jobs)
    time.sleep(WHILE)
    sizes = {len(source) for _, source, _ in prefills[0].spy.writes}
    gate.is_open = True

    assert sizes == {PROBE_BYTES}
    transfer.assert_arrives()


def test_slot_reuse_and_success_wait_for_the_scatter(ranks):
    prefills, decodes = ranks.pair(path="packed", **LARGE)
    gate = Gate().delay(decodes[0].copier, "scatter")

    small = begin(prefills, decodes, range(2000, 2010))
    large = begin(prefills, decodes, LARGE_PAGES)
    wait_for(lambda: len(gate.jobs) > 1)
    time.sleep(WHILE)
    slots = [target.start for _, _, target in prefills[0].spy.writes if len(target) > PROBE_BYTES]

    assert len(slots) == len(set(slots))
    assert small.incoming[0].status is small.outgoing[0].status is Status.TRANSFERRING
    gate.is_open = True
    small.assert_arrives()
    large.assert_arrives()
    # The reported time covers the wait, so bytes over time cannot exceed the link's speed.
    assert small.outgoing[0].seconds > WHILE
    assert small.outgoing[0].bytes == 10 * 2 * 4 * 2048


def test_aborted_pages_are_held_until_their_scatter_has_run(ranks):
    prefills, decodes = ranks.pair(path="packed")
    gate = Gate().delay(decodes[0].copier, "scatter")
    transfer = begin(prefills, decodes)
    wait_for(lambda: gate.jobs)

    decodes[0].rank.fail(transfer.incoming[0], failure("aborted", "by the test"))

    assert [why.cause for why in transfer.outcomes()] == ["aborted", "aborted"]
    assert not transfer.incoming[0].settled
    gate.is_open = True
    wait_for(lambda: transfer.incoming[0].settled)
