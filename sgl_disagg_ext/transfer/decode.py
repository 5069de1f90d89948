"""A decode rank: runs the receiver's state machine against real sockets and kernels."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, PrefillLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.withheld import Hold
from sgl_disagg_ext.transfer.dialer import Dialer
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import Reactor
from sgl_disagg_ext.transfer.routing import Route, Routing
from sgl_disagg_ext.wire.fences import Fences

logger = logging.getLogger(__name__)


class DecodeRank(Reactor):
    """`on_health` is told why the rank has become unhealthy, or None when it has recovered."""

    def __init__(self, node: Node, on_health: Callable[[str | None], None] | None = None) -> None:
        super().__init__("sgl-disagg-decode", node.copier.bind_thread)
        self.node = node
        self.client = BootstrapClient(node.settings, node.limits.peer_timeout / 3)
        self.receiver = Receiver(
            node.shard, node.addresses, node.staging, node.limits, node.metrics, self
        )
        self._dialer = Dialer(self, node, self.receiver, self._hear, self._lost)
        self._routing = Routing(self, node, self.receiver, self.client, self._dialer.link_to)
        self._fences = Fences(node.engine.data_port)
        self._on_health = on_health
        self._healthy = True
        # TCP acknowledges a write to a GPU while its last copy may still be on the default stream.
        self._lands_late = node.engine.copies_through_host
        self._thread.start()

    def connect(self, route: Route) -> None:
        self.post(self._routing.add, route)

    def request(
        self,
        incoming: Incoming,
        pages: ArrayLike,
        states: Sequence[ArrayLike | None],
        prefix: int,
        aux_index: int | None,
    ) -> None:
        incoming.aux_index = aux_index
        self.post(self._request, incoming, pages, states, prefix)

    def fail(self, incoming: Incoming, why: Failure) -> None:
        self.post(self.receiver.fail, incoming, why)

    def land(self, arrival: Arrival) -> None:
        if arrival.slot is None and not arrival.leg.link.checksum and not self._lands_late:
            self.receiver.landed(arrival)
        else:
            self.waiters.run(partial(self._scatter, arrival), partial(self._scattered, arrival))

    def store_aux(self, incoming: Incoming) -> bool:
        if incoming.aux_index is None:
            return False
        write = partial(self.node.aux.write, incoming.aux_index, incoming.aux)
        if self.node.aux.blocks:
            self.waiters.run(write, partial(self._stored_aux, incoming))
            return True
        try:
            write()
        except Exception as error:
            self._crashed(incoming, error)
        return False

    def start_fence(self, hold: Hold) -> None:
        self._fences.start(hold)

    def _scatter(self, arrival: Arrival) -> bytes:
        """Runs on a waiter. Returns the digests of what is in the pool, if the link wants them."""
        node, checksum, began = self.node, arrival.leg.link.checksum, time.monotonic()
        job: Job = node.copier.follow_default_stream() if self._lands_late else Finished()
        if arrival.slot is not None:
            slot = node.staging.address(arrival.slot)
            job = node.copier.scatter(arrival.pieces, arrival.rows, slot, checksum)
        elif checksum:
            job = node.copier.digest(arrival.pieces, arrival.rows)
        block_until(job)
        node.metrics.count("stage_seconds", "scatter", time.monotonic() - began)
        return job.digests()

    def _scattered(self, arrival: Arrival, digests: bytes | Exception) -> None:
        if isinstance(digests, Exception):
            self._crashed(arrival.leg.incoming, digests)
            digests = b""
        self.receiver.landed(arrival, digests)

    def _stored_aux(self, incoming: Incoming, error: Exception | None) -> None:
        if error is not None:
            self._crashed(incoming, error)
        self.receiver.stored_aux(incoming)

    def _request(
        self, incoming: Incoming, pages: ArrayLike, states: Sequence[ArrayLike | None], prefix: int
    ) -> None:
        try:
            self.receiver.request(incoming, pages, states, prefix)
        except Exception as error:
            self._crashed(incoming, error)

    def _crashed(self, incoming: Incoming, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", incoming.room, exc_info=error)
        self.receiver.fail(incoming, failure("internal", repr(error)))

    def _hear(self, link: PrefillLink, message: m.Message) -> None:
        if isinstance(message, m.ConnectionList):
            self._fences.claim(link.epoch, message.census, message.connections)
            return
        self.receiver.handle(link, message)
        if isinstance(message, m.Welcome):
            self._fences.claim(link.epoch, 0, message.connections)
            self._routing.link_opened()

    def _lost(self, link: PrefillLink, why: Failure) -> None:
        self._routing.link_lost(link, why)
        if link.slot_bytes:
            self._release_fenced()
            self._ask_silent_senders()

    def _set_time(self) -> None:
        self.receiver.now = self.now

    def _advance(self) -> bool:
        self.receiver.grant()
        self._dialer.flush()
        return False

    def _tick(self, ping: bool) -> None:
        self.receiver.tick()
        self._routing.tick()
        links = [link for link in self._dialer.links.values() if link.is_open]
        if self._fences.pending:
            self._release_fenced()
        if ping:
            self._ask_silent_senders()
            census = m.ListConnections(self._fences.census)
            for link in links:
                self.receiver.send(link, census if self._fences.pending else m.Ping())
        self._report(len(links))

    def _ask_silent_senders(self) -> None:
        """A new link brings word that the sender has drained, or shows that it is gone."""
        for hold in self.receiver.withheld.awaiting_sender():
            self._dialer.link_to(hold.link.rank, hold.link.source)

    def _release_fenced(self) -> None:
        for hold in self._fences.passed():
            self.receiver.withheld.release(hold)

    def _report(self, peers: int) -> None:
        receiver, withheld = self.receiver, self.receiver.withheld
        tokens = withheld.rows * self.node.shard.layout.streams[0].row_tokens
        healthy = not receiver.over_withhold_limit and withheld.slots <= receiver.slots.count // 2
        self.node.metrics.set(
            rooms=len(receiver.rooms),
            peers=peers,
            slots_in_use=receiver.slots.in_use,
            slots_withheld=withheld.slots,
            tokens_withheld=tokens,
            healthy=healthy,
        )
        if healthy == self._healthy:
            return
        self._healthy, reason = healthy, None
        if not healthy:
            senders = ", ".join(sorted({hold.link.name for hold in withheld.holds}))
            reason = (
                f"{tokens} KV tokens and {withheld.slots} staging slots are withheld because "
                f"{senders} may still write to them. Resume or kill it, or restart this server."
            )
        logger.warning(reason or "Withheld memory is back under its limit.")
        if self._on_health is not None:
            self._on_health(reason)
