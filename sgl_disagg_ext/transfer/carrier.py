"""Carries each write, from its gather to its end on the wire, on a thread of its own."""

import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.writes import Descriptors, Write
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.workers import Workers

_SMALL_BYTES = 8 << 20


class Carried(NamedTuple):
    arrived: bool
    digests: bytes
    gather_seconds: float
    wire_seconds: float


class Carrier:
    def __init__(
        self,
        node: Node,
        sender: Sender,
        workers: Workers,
        on_error: Callable[[Outgoing, Exception], None],
    ) -> None:
        self._node = node
        self._sender = sender
        self._workers = workers
        self._on_error = on_error

    def start_all(self, session_of: Callable[[DecodeLink], str]) -> None:
        """Each starts while the next is prepared, except that small direct ones share a call."""
        small: dict[tuple[DecodeLink, Outgoing], list[Write]] = {}
        most = self._node.limits.chunks.descriptors // CHUNKS_IN_FLIGHT
        for write in iter(self._sender.next_write, None):
            plain = write.slot is None and not write.grant.checksum
            lengths = write.descriptors.lengths
            if plain and len(lengths) <= most and sum(lengths) <= _SMALL_BYTES:
                small.setdefault((write.link, write.outgoing), []).append(write)
            else:
                self._start([write], session_of(write.link))
        for (link, _), group in small.items():
            self._start(group, session_of(link))

    def _start(self, group: list[Write], session: str) -> None:
        self._workers.run(partial(self._carry, group, session), partial(self._report, group))

    def _carry(self, group: list[Write], session: str) -> Carried | None:
        """None if the writes were no longer wanted, and never reached the wire."""
        node, write, began = self._node, group[0], time.monotonic()
        job: Job = Finished()
        if write.slot is not None:
            slot = write.descriptors.sources[0]
            job = node.copier.gather(write.pieces, write.rows, slot, write.grant.checksum)
        elif write.grant.checksum:
            job = node.copier.digest(write.pieces, write.rows)
        block_until(job)
        gathered, digests = time.monotonic(), job.digests()
        write.gathered = True
        if write.link.closed or write.outgoing.ended:
            return None
        descriptors = Descriptors(*map(_joined, zip(*(w.descriptors for w in group), strict=True)))
        arrived = node.engine.deliver(session, descriptors)
        return Carried(arrived, digests, gathered - began, time.monotonic() - gathered)

    def _report(self, group: list[Write], result: Carried | Exception | None) -> None:
        if isinstance(result, Carried):
            for write in group:
                self._sender.wrote(write, result.arrived, result.digests)
            self._node.metrics.count("stage_seconds", "gather", result.gather_seconds)
            self._node.metrics.count("stage_seconds", "wire", result.wire_seconds)
            return
        if result is not None:
            self._on_error(group[0].outgoing, result)
        # After an error on the wire nobody knows when the writes end. They then stay unanswered
        # and run into their deadline, so that decode withholds their targets.
        if result is None or not group[0].gathered:
            for write in group:
                self._sender.skip(write)


def _joined(columns: tuple[list[int], ...]) -> list[int]:
    return columns[0] if len(columns) == 1 else list(chain.from_iterable(columns))
