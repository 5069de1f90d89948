"""CPU time of the transfer thread's own code at one and at ten times the load.

It runs the shipped `protocol/` without sockets, and moves no bytes. It exits with 1 if ten times
the load takes more than 12 times the time.
"""

import gc
import logging
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import numpy as np

from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.routing import FIND_DP_RANK
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.wire.costs import RDMA_COSTS
from tests.protocol.fleet import Fleet
from tests.protocol.wiring import AUX, DIRECT, Decode, Prefill, Wire

MOST_GROWTH, ROUNDS = 12, 5
Work = Callable[[], None]


def requests_before_their_links(count: int) -> Work:
    def work() -> None:
        rooms = [fleet.request(1, room) for room in range(1, count + 1)]
        fleet.wait(0.5)
        assert rooms[-1].status is Status.WAITING_FOR_INPUT

    fleet = Fleet()
    return work


def requests_before_their_dp_rank(count: int) -> Work:
    def work() -> None:
        rooms = [fleet.request(FIND_DP_RANK, room) for room in range(2, count + 2)]
        fleet.wait(1)
        assert not rooms[-1].ended

    fleet = Fleet()
    fleet.request(FIND_DP_RANK)
    fleet.wait(0.5)
    return work


def requests_in_line(count: int) -> Work:
    def work() -> None:
        for outgoing, incoming in [wire.requested(room, range(32)) for room in range(1, count + 1)]:
            wire.prefill.offer_all(outgoing, range(32))
            wire.write_all()
            assert incoming.status is Status.SUCCESS

    wire = Wire(Prefill(rule=DIRECT), Decode(rule=DIRECT))
    return work


def busy_links(count: int) -> Work:
    """Eight links belong to each server. At both sizes, there are more links than slots."""

    def work() -> None:
        rooms = [wire.offered(1, range(512))[1] for wire in wires]
        due.update({wire: wire for wire in wires})
        while due:
            if (wire := due.popitem(last=False)[0]).write_once():
                due[wire] = wire
        assert all(room.status is Status.SUCCESS for room in rooms)

    def note_frames(wire: Wire) -> None:
        send = (end := wire.downlink.control.connection).send
        end.send = lambda frame: (due.setdefault(wire, wire), send(frame))[1]

    decode, due = Decode(slots=127), OrderedDict()
    abouts = (About(server=str(number // 8)) for number in range(count))
    wires = [Wire(Prefill(slots=31, about=about), decode) for about in abouts]
    for wire in wires:
        note_frames(wire)
    return work


def fragmented_tokens(count: int, rule: str) -> Work:
    """The prompt comes in passes of 2,048 tokens, on shuffled pages of one."""

    def work() -> None:
        outgoing, incoming = wire.requested(1, theirs)
        for start in range(0, count, 2048):
            last = ([], AUX) if start + 2048 == count else ()
            wire.prefill.sender.offer(outgoing, ours[start : start + 2048], 2048, *last)
            wire.write_all()
        assert incoming.status is Status.SUCCESS

    terms = {"rule": RDMA_COSTS.rule(rule), "chunks": RDMA_COSTS.chunks, "rows": count}
    wire = Wire(Prefill(slots=1016, **terms), Decode(slots=1016, **terms))
    ours, theirs = (np.random.default_rng(seed).permutation(count) for seed in (0, 1))
    return work


def failed_rooms(count: int) -> Work:
    def work() -> None:
        for room in range(1, count + 1):
            prefill.sender.fail(prefill.open(room), failure("aborted", "gone"))
        prefill.tick(1e9)
        assert not len(prefill.sender.lobby)

    prefill = Prefill()
    return work


CASES = {
    "Requests that come before their links": (requests_before_their_links, 250),
    "Requests that await their DP rank": (requests_before_their_dp_rank, 300),
    "Requests in line for early grants": (requests_in_line, 250),
    "Busy links": (busy_links, 208),
    "Fragmented tokens, packed": (partial(fragmented_tokens, rule="packed"), 50 * 2048),
    "Fragmented tokens, direct": (partial(fragmented_tokens, rule="direct"), 50 * 2048),
    "Failed rooms": (failed_rooms, 13_000),
}


def seconds_of(work: Work) -> float:
    """Python's collector is off, because its passes grow with all that the process holds."""
    gc.collect()
    began = time.process_time()
    work()
    return time.process_time() - began


def main() -> bool:
    logging.disable(logging.WARNING)
    gc.disable()
    missed = False
    for name, (prepare, count) in CASES.items():
        rounds = [[seconds_of(prepare(n)) for n in (count, 10 * count)] for _ in range(ROUNDS)]
        small, large = np.median(rounds, axis=0)
        missed |= large > MOST_GROWTH * small
        print(
            f"{name}: {count:,} take {small * 1e3:.1f} ms, and ten times as many "
            f"{large * 1e3:.0f} ms ({large / small:.1f}×)",
            flush=True,
        )
    return missed


if __name__ == "__main__":
    sys.exit(bool(main()))
