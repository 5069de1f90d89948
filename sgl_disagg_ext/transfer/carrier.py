"""Carries each write, from its gather to its end on the wire, on a thread of its own."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.writes import Write
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.workers import Workers


class Carried(NamedTuple):
    arrived: bool
    digests: bytes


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

    def start(self, write: Write, session: str) -> None:
        self._workers.run(partial(self._carry, write, session), partial(self._report, write))

    def _carry(self, write: Write, session: str) -> Carried | None:
        """None if the write was no longer wanted, and never reached the wire."""
        node, began = self._node, time.monotonic()
        job: Job = Finished()
        if write.slot is not None:
            slot = write.descriptors.sources[0]
            job = node.copier.gather(write.pieces, write.rows, slot, write.grant.checksum)
        elif write.grant.checksum:
            job = node.copier.digest(write.pieces, write.rows)
        block_until(job)
        gathered, digests = time.monotonic(), job.digests()
        node.metrics.count("stage_seconds", "gather", gathered - began)
        write.gathered = True
        if write.link.closed or write.outgoing.ended:
            return None
        arrived = node.engine.deliver(session, write.descriptors)
        node.metrics.count("stage_seconds", "wire", time.monotonic() - gathered)
        return Carried(arrived, digests)

    def _report(self, write: Write, result: Carried | Exception | None) -> None:
        if isinstance(result, Carried):
            self._sender.wrote(write, *result)
            return
        if result is not None:
            self._on_error(write.outgoing, result)
        # After an error on the wire nobody knows when the write ends. It then stays unanswered
        # and runs into its deadline, so that decode withholds its target.
        if result is None or not write.gathered:
            self._sender.skip(write)
