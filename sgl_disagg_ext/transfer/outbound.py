"""Runs a sender against real sockets, kernels and a wire."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Measure, Message, Recompute, Speed
from sgl_disagg_ext.protocol.outgoing import Outgoing, Uplink, Upload
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.uplinks import Uplinks
from sgl_disagg_ext.transfer.carrier import Carrier
from sgl_disagg_ext.transfer.control.connection import Connection
from sgl_disagg_ext.transfer.control.listener import Listener
from sgl_disagg_ext.transfer.link_survey import LinkSurvey
from sgl_disagg_ext.transfer.node import End
from sgl_disagg_ext.transfer.reactor import Reactor
from sgl_disagg_ext.transfer.speed_test import measure
from sgl_disagg_ext.transfer.workers import Workers
from sgl_disagg_ext.wire.base import Peer

logger = logging.getLogger(__name__)

# Enough for four receivers at full speed. More are started when they are needed.
_KEPT_WRITERS = 16
_DRAIN_SECONDS = 5.0


class Outbound:
    """`port` is the bound control port. The methods from `attach` to `detach` are `UplinkIO`."""

    def __init__(self, reactor: Reactor, end: End, port: socket.socket) -> None:
        node, links = reactor.node, reactor.links
        self._reactor, (self._local, self._wire) = reactor, end
        self.sender = Sender(end.local)
        self.record = RankRecord(node.shard.position, node.epoch, node.host, port.getsockname()[1])
        self.on_recompute: Callable[[Upload, Recompute], None] | None = None
        self._writers = Workers(
            "sgl-disagg-writer", node.copier.bind_thread, reactor.post, _KEPT_WRITERS
        )
        # A receiver looks for this rank's epoch in its test write.
        node.copier.write([(end.local.staging.probe_cell(0), node.epoch.encode())])
        self._peers: WeakKeyDictionary[Uplink, Peer] = WeakKeyDictionary()
        self.uplinks = Uplinks(links, self.sender, self, end.wire.transport)
        self._carrier = Carrier(reactor, self.sender, self._peers, self._writers, self.crashed)
        self.survey = LinkSurvey(self.uplinks.open, self._time_link)
        self._listener = Listener(
            reactor.connections, port, self.record, node.settings.token, links.read, links.ended
        )

    def advance(self) -> None:
        self._carrier.start_all()

    def tick(self) -> None:
        self._listener.resume()
        self.uplinks.tick()

    def crashed(self, outgoing: Outgoing, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", outgoing.room, exc_info=error)
        name = self.record.name_as(self._local.sender)
        self.sender.fail(outgoing, failure("internal", repr(error), name))

    def close(self, stop_reactor: Callable[[], None]) -> None:
        """A receiver takes a closed control port to mean that no write is left. So if one is, the
        port stays open, and the reactor runs, until the process exits.
        """
        if self._reactor.is_running:
            wound_down, deadline = threading.Event(), time.monotonic() + _DRAIN_SECONDS
            self._reactor.post(self.uplinks.wind_down)
            self._reactor.post(wound_down.set)
            wound_down.wait(_DRAIN_SECONDS)
            while self.sender.writing.writes and time.monotonic() < deadline:
                time.sleep(0.01)
        if not self.sender.writing.writes:
            stop_reactor()
            self._listener.close()
        self._wire.close()
        self._writers.close()

    def attach(self, link: Uplink) -> None:
        connection = cast(Connection, link.control.connection)
        self._peers[link] = self._wire.connect(link.hello, self._local.limits, connection.peer_host)
        self._listener.trust(connection)

    def approach(self, link: Uplink, then: Callable[[bytes | Exception], None]) -> None:
        self._writers.run(self._peers[link].approach, then)

    def probe(self, link: Uplink, then: Callable[[bytes | Exception], None]) -> None:
        cells = self._local.staging.probe_cell(0), link.hello.staging.probe_cell(link.hello.probe)
        self._writers.run(
            partial(self._peers[link].probe, Copy.of_bytes(*cells, PROBE_BYTES)), then
        )

    def answer(self, link: Uplink, question: bytes) -> bytes:
        return self._peers[link].answer(question)

    def measure(self, asked: Measure, reply: Callable[[Message], None]) -> None:
        self.survey.answer(asked, reply)

    def recompute(self, upload: Upload, asked: Recompute) -> None:
        if self.on_recompute is None:
            raise ProtocolError(f"{self._local.sender} does not recompute")
        self.on_recompute(upload, asked)

    def detach(self, link: Uplink) -> None:
        def report(error: Exception | None) -> None:
            if error is not None:
                logger.warning("Could not clean up after %s: %r", name, error)

        name = link.name
        self._writers.run(self._peers[link].close, report)

    def _time_link(self, link: Uplink, then: Callable[[Speed | Exception], None]) -> None:
        write = self._peers[link].write
        self._writers.run(partial(measure, self._local.staging, link.hello, write), then)
