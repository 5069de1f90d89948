"""A prefill rank: runs the sender's state machine against real sockets, kernels and a wire."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import zmq

from sgl_disagg_ext.addresses import is_ipv6, is_loopback, join_address
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.kernels.copier import Pollable, block_until
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.protocol.acceptor import Acceptor
from sgl_disagg_ext.protocol.ahead import Forecast
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Speed
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.carrier import Carrier
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.offers import Computed, Offers
from sgl_disagg_ext.transfer.reactor import (
    OnHealth,
    Reactor,
    control_socket,
    read_frames,
    send_frames,
)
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

    def __init__(self, node: Node, on_health: OnHealth | None = None) -> None:
        super().__init__("sgl-disagg-prefill", node.copier.bind_thread)
        self.node, self._on_health = node, on_health
        self.sender = Sender(node.shard, node.addresses, node.staging, node.limits, node.reports)
        self._writers = Workers("sgl-disagg-writer", self._bind_thread, self.post, _KEPT_WRITERS)
        # One thread waits for all the layers' events, which keeps them in order.
        self._layers = Workers("sgl-disagg-layers", self._bind_thread, self.post, kept=0, most=1)
        self._socket = control_socket(self.context, zmq.ROUTER, node.limits.peer_timeout)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.IPV6, is_ipv6(node.host))
        self.record = RankRecord(node.shard.position, node.epoch, node.host, self._bind())
        if node.settings.token is None and not is_loopback(node.host):
            logger.warning("%s accepts any peer. Set SGL_DISAGG_TOKEN.", self.record.name)
        # Decode looks for this rank's epoch in its test write.
        node.copier.write([(node.staging.probe_cell(0), node.epoch.encode())])
        self._peers: WeakKeyDictionary[DecodeLink, Peer] = WeakKeyDictionary()
        identity = node.epoch, node.settings.token or "", node.wire.transport
        self._acceptor = Acceptor(self.sender, self, *identity)
        self._carrier = Carrier(
            node, self.sender, self._acceptor, self._peers, self._writers, self._crashed
        )
        self._offers = Offers(self, self.sender, node.aux, self._crashed)
        self.listen(self._socket, partial(read_frames, self._socket, self._acceptor.read))
        self._thread.start()

    def open(self, room: int | Outgoing, facts: Facts | None = None) -> Outgoing:
        outgoing = room if isinstance(room, Outgoing) else Outgoing(room)
        outgoing.facts = facts or {}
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
        self.node.wire.close()
        self._writers.close()
        self._layers.close()

    def transmit(self, route: bytes, frame: bytes) -> bool:
        return send_frames(self._socket, route, frame)

    def attach(self, link: DecodeLink) -> None:
        self._peers[link] = self.node.wire.connect(link.hello, self.node.limits)

    def probe(self, link: DecodeLink, then: Callable[[bytes | Exception], None]) -> None:
        cells = self.node.staging.probe_cell(0), link.hello.staging.probe_cell(link.hello.probe)
        self._writers.run(
            partial(self._peers[link].probe, Copy.of_bytes(*cells, PROBE_BYTES)), then
        )

    def answer(self, link: DecodeLink, question: bytes) -> bytes:
        return self._peers[link].answer(question)

    def time_link(self, link: DecodeLink, then: Callable[[Speed | Exception], None]) -> None:
        def write(copies: list[Copy]) -> bool:
            trusted = link.is_open and time.monotonic() <= self._acceptor.links_trusted_until
            return trusted and peer.write(copies)

        peer = self._peers[link]
        self._writers.run(partial(measure, self.node.staging, link.hello, write), then)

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

    def _bind(self) -> int:
        for port in self.node.settings.control_port_range() or [0]:
            try:
                self._socket.bind(f"tcp://{join_address(self.node.host, port or '*')}")
            except zmq.ZMQError as error:
                reason = error
            else:
                return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        # An open socket would keep the process from exiting.
        self.context.destroy(linger=0)
        self.close()
        fix = "Check SGLANG_HOST_IP and SGL_DISAGG_CONTROL_PORTS."
        raise ConfigError(f"Cannot listen for decode ranks on {self.node.host}: {reason}", fix=fix)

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
