"""Carries each write, from its gather to its end on the wire, on a writer thread."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.protocol._acceptor import Acceptor
from sgl_disagg_ext.protocol._timeline import Step, path_name
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.writes import Descriptors, Write
from sgl_disagg_ext.transfer._workers import Workers
from sgl_disagg_ext.transfer.node import Node

_SMALL_BYTES = 8 << 20
_RECHECK_NAP_SECONDS = 0.05


@dataclass(eq=False)
class Carrier:
    node: Node
    sender: Sender
    acceptor: Acceptor
    workers: Workers
    on_error: Callable[[Outgoing, Exception], None]

    def start_all(self) -> None:
        """Start each write as soon as it is prepared. Small direct ones wait, to share a call."""
        small: dict[tuple[DecodeLink, Outgoing], list[Write]] = {}
        most = self.node.limits.chunks.descriptors // CHUNKS_IN_FLIGHT
        for write in iter(self.sender.next_write, None):
            plain = write.slot is None and not write.grant.checksum
            lengths = write.descriptors.lengths
            if plain and len(lengths) <= most and sum(lengths) <= _SMALL_BYTES:
                small.setdefault((write.link, write.outgoing), []).append(write)
            else:
                self._start([write])
        for group in small.values():
            self._start(group)

    def _start(self, group: list[Write]) -> None:
        self.workers.run(partial(self._carry, group), partial(self._report, group))

    def _carry(self, group: list[Write]) -> tuple[bool, bytes] | None:
        """Whether the writes arrived, and their digests. None if they were no longer wanted."""
        node, write, began = self.node, group[0], time.monotonic()
        job: Job = Finished()
        if write.slot is not None:
            slot = write.descriptors.sources[0]
            job = node.copier.gather(write.pieces, write.rows, slot, write.grant.checksum)
        elif write.grant.checksum:
            job = node.copier.digest(write.pieces, write.rows)
        block_until(job)
        gathered, digests = time.monotonic(), job.digests()
        self._wait_until_links_are_trusted(write)
        if not write.depart():
            return None
        descriptors = Descriptors(*map(_joined, zip(*(w.descriptors for w in group), strict=True)))
        self._count_early_bytes(group)
        arrived = node.engine.deliver(write.link.session, descriptors)
        self._note_times(write, sum(descriptors.lengths), began, gathered, time.monotonic())
        return arrived, digests

    def _count_early_bytes(self, group: list[Write]) -> None:
        for write in group:
            chunk, ahead = write.grant.chunk, write.outgoing.ahead
            if chunk.ahead and ahead and ahead.is_in_time(write.link.plan[chunk.band], chunk):
                self.node.metrics.early_bytes.inc(sum(write.descriptors.lengths))

    def _note_times(
        self, write: Write, size: int, began: float, gathered: float, end: float
    ) -> None:
        self.node.metrics.count("stage_seconds", "gather", gathered - began)
        self.node.metrics.count("stage_seconds", "wire", end - gathered)
        direct, steps = write.grant.chunk.direct, write.outgoing.timeline.steps
        where = write.link.hello.name, path_name(direct), size
        if not direct:
            steps.append(Step("pack", began, gathered, *where))
        steps.append(Step("wire", began if direct else gathered, end, *where))

    def _wait_until_links_are_trusted(self, write: Write) -> None:
        """This waits only after the process has been frozen, when its decode may be another."""
        while time.monotonic() > self.acceptor.links_trusted_until and not write.outgoing.ended:
            time.sleep(_RECHECK_NAP_SECONDS)

    def _report(self, group: list[Write], result: tuple[bool, bytes] | Exception | None) -> None:
        if isinstance(result, tuple):
            for write in group:
                self.sender.wrote(write, *result)
            return
        if result is not None:
            self.on_error(group[0].outgoing, result)
        self.sender.not_carried(group)


def _joined(columns: tuple[list[int], ...]) -> list[int]:
    return columns[0] if len(columns) == 1 else list(chain.from_iterable(columns))
