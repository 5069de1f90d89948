"""A decode rank: runs the receiver's state machine against real sockets and kernels."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.protocol.connector import Connector
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming
from sgl_disagg_ext.protocol.messages import MAX_RECOMPUTE_BYTES, Recompute
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.routing import Route
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.withheld import Hold
from sgl_disagg_ext.transfer.decode_io import DecodeIO
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import OnHealth, Reactor
from sgl_disagg_ext.transfer.recompute import key_proof

logger = logging.getLogger(__name__)


class DecodeRank(Reactor):
    """The scheduler calls the methods from `connect` to `close`. The others are `ReceiverIO`."""

    def __init__(self, node: Node, on_health: OnHealth | None = None) -> None:
        super().__init__("sgl-disagg-decode", node.limits.peer_timeout, node.copier.bind_thread)
        self.node = node
        self.client = BootstrapClient(node.settings, node.limits.peer_timeout / 3, guarded=True)
        self._fence = node.wire.fence(self.in_background)
        self.receiver = Receiver(
            node.shard, node.addresses, node.staging, node.limits, node.reports, self
        )
        self._connector = Connector(self.receiver, DecodeIO(self, node, self.client), self._fence)
        self._on_health = on_health
        self._lands_late = node.wire.lands_on_default_stream
        self._thread.start()

    def connect(self, route: Route) -> None:
        self.post(self._connector.routes.add, route)

    def request(
        self,
        incoming: Incoming,
        pages: ArrayLike,
        states: Sequence[ArrayLike | None],
        prefix: int,
        aux_index: int | None,
    ) -> None:
        incoming.aux_index = aux_index
        self.post(self._try, incoming, self.receiver.request, incoming, pages, states, prefix)

    def recompute(self, incoming: Incoming, body: bytes, api_key: str | None) -> None:
        """Has the request's prefill run `body`. Call this once the request has its links."""
        self.post(self._try, incoming, self._ask_to_recompute, incoming, body, api_key)

    def fail(self, incoming: Incoming, why: Failure) -> None:
        self.post(self.receiver.fail, incoming, why)

    def close(self) -> None:
        self.post(self._connector.wind_down)
        super().close()

    def land(self, arrival: Arrival) -> None:
        if arrival.slot is None and not arrival.member.link.checksum and not self._lands_late:
            self.receiver.landed(arrival)
        else:
            self.waiters.run(partial(self._scatter, arrival), partial(self._scattered, arrival))

    def store_aux(self, incoming: Incoming) -> bool:
        if incoming.aux_index is None:
            return False
        write = partial(self.node.aux.write, incoming.aux_index, incoming.aux)
        if self.node.aux.blocks:
            self.waiters.run(write, partial(self._stored_aux, incoming))
        else:
            self._try(incoming, write)
        return self.node.aux.blocks

    def start_fence(self, hold: Hold) -> None:
        self._fence.start(hold)

    def _ask_to_recompute(self, incoming: Incoming, body: bytes, api_key: str | None) -> None:
        if len(body) > MAX_RECOMPUTE_BYTES:
            detail = f"a request to recompute may have {MAX_RECOMPUTE_BYTES} bytes, not {len(body)}"
            self.receiver.fail(incoming, failure("recompute", detail))
        elif not incoming.ended:
            link = incoming.members[0].link
            proof = key_proof(api_key, link.rank, link.id)
            self.receiver.send(link, Recompute(incoming.generation, body, proof))

    def _scatter(self, arrival: Arrival) -> bytes:
        """Runs on a waiter. Returns the digests of what is in the pool, if the link wants them."""
        node, checksum, began = self.node, arrival.member.link.checksum, time.monotonic()
        job: Job = node.copier.follow_default_stream() if self._lands_late else Finished()
        if arrival.slot is not None:
            slot = node.staging.address(arrival.slot)
            job = node.copier.scatter(arrival.pieces, arrival.rows, slot, checksum)
        elif checksum:
            job = node.copier.digest(arrival.pieces, arrival.rows)
        block_until(job)
        ended = time.monotonic()
        node.metrics.count("stage_seconds", "scatter", ended - began)
        arrival.note("scatter", began, ended)
        return job.digests()

    def _scattered(self, arrival: Arrival, digests: bytes | Exception) -> None:
        if isinstance(digests, Exception):
            self._crashed(arrival.member.incoming, digests)
            digests = b""
        self.receiver.landed(arrival, digests)

    def _stored_aux(self, incoming: Incoming, error: Exception | None) -> None:
        if error is not None:
            self._crashed(incoming, error)
        self.receiver.stored_aux(incoming)

    def _try(self, incoming: Incoming, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._crashed(incoming, error)

    def _crashed(self, incoming: Incoming, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", incoming.room, exc_info=error)
        self.receiver.fail(incoming, failure("internal", repr(error)))

    def _set_time(self) -> None:
        self.receiver.now = self.now

    def _advance(self) -> None:
        self.receiver.grant()
        self._connector.send_unsent()
        self.node.reports.publish()

    def _tick(self, ping: bool) -> None:
        self._connector.tick(ping)
        self.node.reports.tick()
        receiver = self.receiver
        self._report_health(self._connector.complaint(), self._on_health)
        self.node.metrics.set(
            rooms=len(receiver.rooms),
            peers=sum(link.is_open for link in self._connector.links.values()),
            slots_in_use=receiver.slots.in_use,
            slots_withheld=receiver.withheld.slots,
            tokens_withheld=receiver.withheld_tokens,
            healthy=not self._complaint,
        )
