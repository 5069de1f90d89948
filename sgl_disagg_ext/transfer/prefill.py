"""A prefill rank: runs the sender's state machine against real sockets, kernels and a wire."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.kernels.copier import Pollable, block_until
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.protocol.acceptor import Acceptor
from sgl_disagg_ext.protocol.ahead import Forecast
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Recompute, Speed
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.carrier import Carrier
from sgl_disagg_ext.transfer.control.connection import Connection
from sgl_disagg_ext.transfer.control.listener import Listener, bind
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.offers import Computed, Offers
from sgl_disagg_ext.transfer.reactor import OnHealth, Reactor
from sgl_disagg_ext.transfer.recompute import OwnServer
from sgl_disagg_ext.transfer.speed_test import measure
from sgl_disagg_ext.transfer.workers import Workers
from sgl_disagg_ext.wire.base import Peer

logger = logging.getLogger(__name__)

# Enough for four decode ranks at full speed. More are started when they are needed.
_KEPT_WRITERS = 16
_DRAIN_SECONDS = 5.0

Forecasts = list[tuple[Outgoing, Forecast]]


class PrefillRank(Reactor):
    """The scheduler calls the methods from `open` to `close`. The others are `AcceptorIO`."""

    def __init__(
        self, node: Node, on_health: OnHealth | None = None, server: OwnServer | None = None
    ) -> None:
        port = bind(node.host, node.settings.control_port_range())
        super().__init__("sgl-disagg-prefill", node.limits.peer_timeout, node.copier.bind_thread)
        self.node, self._on_health, self._server = node, on_health, server
        self.sender = Sender(node.shard, node.addresses, node.staging, node.limits, node.reports)
        self._writers = Workers("sgl-disagg-writer", self._bind_thread, self.post, _KEPT_WRITERS)
        # One thread waits for all the layers' events, which keeps them in order.
        self._layers = Workers("sgl-disagg-layers", self._bind_thread, self.post, kept=0, most=1)
        self.record = RankRecord(node.shard.position, node.epoch, node.host, port.getsockname()[1])
        # Decode looks for this rank's epoch in its test write.
        node.copier.write([(node.staging.probe_cell(0), node.epoch.encode())])
        self._peers: WeakKeyDictionary[DecodeLink, Peer] = WeakKeyDictionary()
        self._acceptor = acceptor = Acceptor(self.sender, self, node.epoch, node.wire.transport)
        self._carrier = Carrier(node, self.sender, self._peers, self._writers, self._crashed)
        self._offers = Offers(self, self.sender, node.aux, self._crashed)
        self._listener = Listener(
            self.connections, port, self.record, node.settings.token, acceptor.read, acceptor.ended
        )
        self._thread.start()

    def open(self, room: int | Outgoing, facts: Facts) -> Outgoing:
        outgoing = room if isinstance(room, Outgoing) else Outgoing(room)
        outgoing.facts = facts
        self.post(self.sender.open, outgoing)
        return outgoing

    def send(self, outgoing: Outgoing, computed: Computed) -> None:
        if outgoing.started is None:
            outgoing.started = time.monotonic()
        self.post(self._offers.add, outgoing, computed)

    def send_ahead(self, requests: Forecasts, below: int, event: Pollable) -> None:
        """Once `event` has fired, the layers before `below` are final for these requests."""
        offer = partial(self._offer_ahead, requests, below)
        self._layers.run(partial(block_until, event), offer)

    def distrust_forecasts(self, outgoing: Outgoing) -> None:
        self.post(self.sender.distrust_forecasts, outgoing)

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        self.post(self.sender.fail, outgoing, why)

    def close(self) -> None:
        """Decode takes a closed control port to mean that no write is left. So if one is, the
        port stays open until the process exits.
        """
        if self._thread.is_alive():
            wound_down, deadline = threading.Event(), time.monotonic() + _DRAIN_SECONDS
            self.post(self._acceptor.wind_down)
            self.post(wound_down.set)
            wound_down.wait(_DRAIN_SECONDS)
            while self.sender.writes and time.monotonic() < deadline:
                time.sleep(0.01)
        if not self.sender.writes:
            super().close()
            self._listener.close()
        self.node.wire.close()
        self._writers.close()
        self._layers.close()

    def transmit(self, route: Connection, frame: bytes) -> bool:
        return route.send(frame)

    def hang_up(self, route: Connection) -> None:
        route.close()

    def attach(self, link: DecodeLink) -> None:
        origin = link.route.peer_host
        self._peers[link] = self.node.wire.connect(link.hello, self.node.limits, origin)
        self._listener.trust(link.route)

    def approach(self, link: DecodeLink, then: Callable[[bytes | Exception], None]) -> None:
        self._writers.run(self._peers[link].approach, then)

    def probe(self, link: DecodeLink, then: Callable[[bytes | Exception], None]) -> None:
        cells = self.node.staging.probe_cell(0), link.hello.staging.probe_cell(link.hello.probe)
        self._writers.run(
            partial(self._peers[link].probe, Copy.of_bytes(*cells, PROBE_BYTES)), then
        )

    def answer(self, link: DecodeLink, question: bytes) -> bytes:
        return self._peers[link].answer(question)

    def time_link(self, link: DecodeLink, then: Callable[[Speed | Exception], None]) -> None:
        write = self._peers[link].write
        self._writers.run(partial(measure, self.node.staging, link.hello, write), then)

    def recompute(
        self, link: DecodeLink, asked: Recompute, then: Callable[[Exception | None], None]
    ) -> None:
        if self._server is None:
            then(DisaggError("this rank belongs to no HTTP server"))
        else:
            work = partial(self._server.recompute, asked, self.record, link.hello.link)
            self.in_background(work, then)

    def detach(self, link: DecodeLink) -> None:
        def report(error: Exception | None) -> None:
            if error is not None:
                logger.warning("Could not clean up after a decode rank: %r", error)

        self._writers.run(self._peers[link].close, report)

    def _offer_ahead(self, requests: Forecasts, below: int, error: Exception | None) -> None:
        for outgoing, forecast in requests:
            try:
                if error is not None:
                    raise error
                self.sender.offer_ahead(outgoing, forecast, below)
            except Exception as raised:
                self._crashed(outgoing, raised)

    def _crashed(self, outgoing: Outgoing, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", outgoing.room, exc_info=error)
        self.sender.fail(outgoing, failure("internal", repr(error), self.record.name))

    def _set_time(self) -> None:
        self.sender.now = self.now

    def _advance(self) -> None:
        self._carrier.start_all()
        self._acceptor.send_unsent()
        self.node.reports.publish()

    def _tick(self, ping: bool) -> None:
        self._listener.resume()
        self._acceptor.tick(ping)
        self.node.reports.tick()
        sender = self.sender
        self._report_health(self._acceptor.complaint(), self._on_health)
        self.node.metrics.set(
            rooms=len(sender.rooms),
            peers=len(sender.links),
            slots_in_use=sender.slots.in_use,
            mapped_bytes=self.node.wire.mapped_bytes,
            healthy=not self._complaint,
        )
