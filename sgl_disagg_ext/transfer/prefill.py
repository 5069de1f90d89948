"""A prefill rank: runs the sender against real sockets, kernels and a wire."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

from sgl_disagg_ext.kernels.copier import Pollable, block_until
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.protocol.doors import LobbyWatch, Question, Verdicts
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Measure, Message, Recompute, Speed
from sgl_disagg_ext.protocol.outgoing import Outgoing, Uplink, Upload
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.source import Forecast
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.uplinks import Uplinks
from sgl_disagg_ext.transfer.carrier import Carrier
from sgl_disagg_ext.transfer.control.connection import Connection
from sgl_disagg_ext.transfer.control.listener import Listener, bind
from sgl_disagg_ext.transfer.link_survey import LinkSurvey
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.offers import Computed, Offers
from sgl_disagg_ext.transfer.reactor import OnHealth, Reactor
from sgl_disagg_ext.transfer.recompute import OwnServer, Recomputes
from sgl_disagg_ext.transfer.speed_test import measure
from sgl_disagg_ext.transfer.workers import Workers
from sgl_disagg_ext.wire.base import Peer

logger = logging.getLogger(__name__)

# Enough for four decode ranks at full speed. More are started when they are needed.
_KEPT_WRITERS = 16
_DRAIN_SECONDS = 5.0

Forecasts = list[tuple[Outgoing, Forecast]]


class PrefillRank(Reactor):
    """The scheduler calls the methods from `open` to `close`. The others are `UplinkIO`."""

    def __init__(self, node: Node, on_health: OnHealth | None = None) -> None:
        port = bind(node.host, node.settings.control_port_range())
        super().__init__(node, on_health)
        self.sender = Sender(node.local)
        self._writers = Workers("sgl-disagg-writer", self._bind_thread, self.post, _KEPT_WRITERS)
        # One thread waits for all the layers' events, which keeps them in order.
        self._layers = Workers("sgl-disagg-layers", self._bind_thread, self.post, kept=0, most=1)
        self.record = RankRecord(node.shard.position, node.epoch, node.host, port.getsockname()[1])
        # Decode looks for this rank's epoch in its test write.
        node.copier.write([(node.staging.probe_cell(0), node.epoch.encode())])
        self._peers: WeakKeyDictionary[Uplink, Peer] = WeakKeyDictionary()
        self.uplinks = Uplinks(self.links, self.sender, self, node.wire.transport)
        self._carrier = Carrier(self, self.sender, self._peers, self._writers, self._crashed)
        self._offers = Offers(self, self.sender, node.aux, self._crashed)
        self._survey = LinkSurvey(self.uplinks.open, self._time_link)
        self._recomputes = Recomputes(self.sender, self.record, self.post)
        self._lobby_watch: LobbyWatch | None = None
        token, links = node.settings.token, self.links
        self._listener = Listener(
            self.connections, port, self.record, token, links.read, links.ended
        )
        self._thread.start()

    def join(self, server: OwnServer) -> None:
        """From now on, it asks that server about one-sided requests, and hands it recomputes."""

        def ask(question: Question, then: Callable[[Verdicts | Exception], None]) -> None:
            self.in_background(partial(server.client.ask_doors, server.address, question), then)

        self._lobby_watch, self._recomputes.server = LobbyWatch(self.sender, ask), server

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
        offer = partial(self._offer_layers, requests, below)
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
            self.post(self.uplinks.wind_down)
            self.post(wound_down.set)
            wound_down.wait(_DRAIN_SECONDS)
            while self.sender.writing.writes and time.monotonic() < deadline:
                time.sleep(0.01)
        if not self.sender.writing.writes:
            super().close()
            self._listener.close()
        self.node.wire.close()
        self._writers.close()
        self._layers.close()
        self._recomputes.close()

    def attach(self, link: Uplink) -> None:
        connection = cast(Connection, link.control.connection)
        self._peers[link] = self.node.wire.connect(
            link.hello, self.node.limits, connection.peer_host
        )
        self._listener.trust(connection)

    def approach(self, link: Uplink, then: Callable[[bytes | Exception], None]) -> None:
        self._writers.run(self._peers[link].approach, then)

    def probe(self, link: Uplink, then: Callable[[bytes | Exception], None]) -> None:
        cells = self.node.staging.probe_cell(0), link.hello.staging.probe_cell(link.hello.probe)
        self._writers.run(
            partial(self._peers[link].probe, Copy.of_bytes(*cells, PROBE_BYTES)), then
        )

    def answer(self, link: Uplink, question: bytes) -> bytes:
        return self._peers[link].answer(question)

    def measure(self, asked: Measure, reply: Callable[[Message], None]) -> None:
        self._survey.answer(asked, reply)

    def recompute(self, upload: Upload, asked: Recompute) -> None:
        self._recomputes.start(upload, asked)

    def detach(self, link: Uplink) -> None:
        def report(error: Exception | None) -> None:
            if error is not None:
                logger.warning("Could not clean up after a decode rank: %r", error)

        self._writers.run(self._peers[link].close, report)

    def _time_link(self, link: Uplink, then: Callable[[Speed | Exception], None]) -> None:
        write = self._peers[link].write
        self._writers.run(partial(measure, self.node.staging, link.hello, write), then)

    def _offer_layers(self, requests: Forecasts, below: int, error: Exception | None) -> None:
        for outgoing, forecast in requests:
            try:
                if error is not None:
                    raise error
                self.sender.offer_layers(outgoing, forecast, below)
            except Exception as raised:
                self._crashed(outgoing, raised)

    def _crashed(self, outgoing: Outgoing, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", outgoing.room, exc_info=error)
        self.sender.fail(outgoing, failure("internal", repr(error), self.record.name))

    def _advance(self) -> None:
        self._carrier.start_all()

    def _tick(self, once_a_second: bool) -> None:
        self._listener.resume()
        self.uplinks.tick()
        self._recomputes.tick()
        if self._lobby_watch is not None:
            self._lobby_watch.tick()
        self.node.reports.tick()
        self._report_health(self.uplinks.unhealthy_reason())
        self.node.metrics.set(
            rooms=len(self.sender.rooms),
            peers=len(self.uplinks.open),
            slots_in_use=self.node.local.slots.in_use,
            mapped_bytes=self.node.wire.mapped_bytes,
        )
