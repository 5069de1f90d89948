"""Carries each write, from its gather to its end on the wire, on a writer thread."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from sgl_disagg_ext.kernels.copier import Job, block_until
from sgl_disagg_ext.protocol.messages import Outcome
from sgl_disagg_ext.protocol.outgoing import Outgoing, Uplink
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.timeline import Step, path_name
from sgl_disagg_ext.protocol.writes import Write
from sgl_disagg_ext.transfer.reactor import Reactor
from sgl_disagg_ext.transfer.workers import Workers
from sgl_disagg_ext.wire.base import Peer

Carried = tuple[Outcome, list[bytes]]


@dataclass(eq=False)
class Carrier:
    reactor: Reactor
    sender: Sender
    peers: Mapping[Uplink, Peer]
    workers: Workers
    on_error: Callable[[Outgoing, Exception], None]

    def start_all(self) -> None:
        for write in iter(self.sender.writing.next_write, None):
            carry = partial(self._carry, write, self.peers[write.link])
            self.workers.run(carry, partial(self._report, write))

    def _carry(self, write: Write, peer: Peer) -> Carried:
        began, jobs = time.monotonic(), self._launch_kernels(write)
        for job in jobs:
            block_until(job)
        gathered, digests = time.monotonic(), [job.digests() for job in jobs]
        if not write.is_wanted:
            return "skipped", []
        self.reactor.post_quietly(self.sender.writing.left_staging, write)
        self._count_early_bytes(write)
        arrived = not write.copies or peer.write(write.copies)
        self._note_times(write, began, gathered, time.monotonic())
        return "done" if arrived else "failed", digests

    def _launch_kernels(self, write: Write) -> list[Job]:
        copier = self.reactor.node.copier
        if write.gather is None:
            return [copier.digest(*selection) for selection in write.digested]
        return [copier.gather(*write.gather, write.staged_at, bool(write.digested))]

    def _count_early_bytes(self, write: Write) -> None:
        for _, part in write.parts:
            if part.forecast is not None and not part.forecast.has_ended():
                self.reactor.node.metrics.early_bytes.inc(part.size)

    def _note_times(self, write: Write, began: float, gathered: float, end: float) -> None:
        self.sender.local.observer.worked("gather", gathered - began)
        self.sender.local.observer.worked("wire", end - gathered)
        steps = write.outgoing.timeline.steps
        where = write.link.hello.name, path_name(write.direct), write.size
        if write.gather is not None:
            steps.append(Step("pack", began, gathered, *where))
        steps.append(Step("wire", began if write.gather is None else gathered, end, *where))

    def _report(self, write: Write, result: Carried | Exception) -> None:
        if isinstance(result, tuple):
            self.sender.wrote(write, *result)
            return
        self.on_error(write.outgoing, result)
        # If the wire raised, nobody can say when the write ends. It is then never answered, and
        # after its deadline decode withholds its target until this process exits.
        if not write.is_on_wire:
            self.sender.wrote(write, "skipped")
