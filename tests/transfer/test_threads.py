"""What may block stays off the thread that owns the state machine, and is bound to the GPU."""

import threading
import time

import numpy as np
import pytest

from sgl_disagg_ext.kernels.copier import Finished
from sgl_disagg_ext.kernels.host_copier import HostCopier
from sgl_disagg_ext.protocol.links import Link
from sgl_disagg_ext.protocol.messages import WireAnswer, WireQuestion
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.transfer import workers
from sgl_disagg_ext.transfer.aux_rows import AuxRows
from sgl_disagg_ext.wire.costs import RDMA_COSTS
from tests.transfer.ranks import Gate, begin
from tests.waiting import wait_for

PATHS = pytest.mark.parametrize("path", ["packed", "direct"])
# Long enough for a rank that did not wait to have gone ahead.
WHILE = 0.3


@pytest.fixture
def unblock():
    event = threading.Event()
    yield event
    event.set()


def block_writes_to(prefill, decode, unblock):
    regions = decode.spy.registered
    prefill.spy.before_write = lambda source, target, length: (
        any(target in region for region in regions) and not unblock.wait(60)
    )


def test_calls_and_messages_grow_with_chunks_and_not_with_descriptors(ranks, monkeypatch):
    prefills, decodes = ranks.pair(path="direct", limits={"chunks": RDMA_COSTS.chunks})
    begin(prefills, decodes).assert_arrives()
    messages, put = [], Link.send
    monkeypatch.setattr(
        Link, "send", lambda *given, **more: (messages.append(given[1]), put(*given, **more))
    )

    def steps(pages):
        del messages[:], prefills[0].spy.batches[:]
        begin(prefills, decodes, range(pages)).assert_arrives()
        return sorted(prefills[0].spy.batches), sum(
            not isinstance(m, WireQuestion | WireAnswer) for m in messages
        )

    assert [steps(pages) for pages in (2, 1000, 2000)] == [([4], 6), ([2000], 6), ([1952, 2048], 6)]


@PATHS
def test_a_submit_that_blocks_holds_up_only_its_own_peer(ranks, unblock, path):
    (prefill,), slow = ranks.pair(path=path)
    healthy = ranks.decodes(path=path)
    block_writes_to(prefill, slow[0], unblock)
    held = [begin([prefill], slow, [page]) for page in range(100, 108)]

    begin([prefill], healthy).assert_arrives()

    assert {transfer.incoming[0].status for transfer in held} == {Status.TRANSFERRING}
    unblock.set()
    for transfer in held:
        transfer.assert_arrives()


@PATHS
def test_a_write_past_its_deadline_fails_and_its_target_is_withheld(ranks, unblock, path):
    (prefill,), (decode,) = pair = ranks.pair(path=path, limits={"write_timeout": 0.5})
    withheld = decode.rank.receiver.withheld
    block_writes_to(prefill, decode, unblock)

    failed = begin(*pair)

    for why in failed.outcomes():
        assert (why.cause, "SGL_DISAGG_WRITE_TIMEOUT" in why.detail) == ("write_failed", True)
    prefill.spy.before_write = lambda *_: None
    begin(*pair, range(100, 140)).assert_arrives()
    time.sleep(1.5)
    assert withheld.local.slots.withheld if path == "packed" else not failed.incoming[0].settled
    unblock.set()
    wait_for(lambda: not withheld.holds and failed.incoming[0].settled)


def test_only_bound_threads_touch_the_gpu_or_the_wire_and_never_the_reactor(ranks, monkeypatch):
    bound, seen = set(), {}
    monkeypatch.setattr(HostCopier, "bind_thread", lambda _: bound.add(threading.current_thread()))
    (prefill,), (decode,) = pair = ranks.pair(path="packed")

    def watch(owner, name):
        call = getattr(owner, name)
        noting = lambda *a: (seen.setdefault(name, threading.current_thread()), call(*a))[1]  # noqa: E731
        setattr(owner, name, noting)

    for name in ("send_probe", "transfer_submit_write", "batch_transfer_async_write"):
        watch(prefill.spy, name)
    for rank, kernel, aux in ((prefill, "gather", "read"), (decode, "scatter", "write")):
        watch(rank.copier, kernel)
        watch(rank.node.aux, aux)
        rank.node.aux.blocks = True

    begin(*pair).assert_arrives()

    reactors = {prefill.rank._thread, decode.rank._thread}
    assert len(seen) == 7
    assert set(seen.values()) <= bound - reactors
    assert reactors <= bound


@PATHS
def test_over_tcp_a_gpus_pages_count_only_after_the_default_stream(ranks, path):
    prefills, (decode,) = ranks.pair(path=path)
    begin(prefills, [decode]).assert_arrives()
    decode.rank.inbound._lands_late, order = True, []
    gate = Gate().delay(decode.copier, "follow_default_stream" if path == "direct" else "scatter")
    follow = decode.copier.follow_default_stream
    decode.copier.follow_default_stream = lambda: (order.append(len(gate.jobs)), follow())[1]

    transfer = begin(prefills, [decode])
    wait_for(lambda: gate.jobs)
    time.sleep(WHILE)

    assert (order, transfer.incoming[0].status) == ([0], Status.TRANSFERRING)
    gate.is_open = True
    transfer.assert_arrives()


def test_page_indices_are_read_only_after_their_own_event(ranks):
    (prefill,), decodes = ranks.pair()
    transfer, copied = begin([prefill], decodes, range(3, 43), send=False), Gate()
    computed = prefill.computed(transfer.room, [0] * 40, Finished())

    prefill.rank.send(transfer.outgoing[0], computed._replace(indices_event=copied))
    time.sleep(WHILE)
    computed.pages[:] = range(3, 43)
    copied.is_open = True

    transfer.assert_arrives()


def test_the_flag_of_the_first_tokens_metadata_is_written_last():
    order = []

    class Noting(dict):
        def __getitem__(self, name):
            order.append(name)
            return super().__getitem__(name)

    names = ["bootstrap_room", "cached_tokens", "output_ids"]
    buffers = Noting({name: np.zeros((2, 4), np.uint8) for name in names})

    AuxRows(buffers).write(1, dict.fromkeys(names, b"abcd"))

    assert order == [*names[1:], "bootstrap_room"]
    assert [rows.tobytes() for rows in buffers.values()] == [b"\0\0\0\0abcd"] * 3


def test_extra_workers_start_when_all_are_blocked_and_retire_when_idle(unblock, monkeypatch):
    monkeypatch.setattr(workers, "_LINGER_SECONDS", 0.1)
    results = []
    pool = workers.Workers("counted", lambda: None, lambda then, r: then(r), kept=2, most=5)

    def threads():
        return sum(thread.name == "counted" for thread in threading.enumerate())

    for _ in range(7):
        pool.run(unblock.wait, results.append)
    assert threads() == 5
    unblock.set()

    wait_for(lambda: results == [True] * 7 and threads() == 2)
    pool.close()
    assert threads() == 0
