"""Decode's links, one to each prefill process, and its search for proof that writes have ended."""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol._facts import LACKS_CHECKS
from sgl_disagg_ext.protocol._fences import Fences, TcpSocket
from sgl_disagg_ext.protocol._routing import Routes, RoutingIO
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Failure, failure, lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.withheld import Hold

logger = logging.getLogger(__name__)


class ConnectorIO(RoutingIO, Protocol):
    def knock(self, rank: RankRecord) -> None:
        """Blocks. Raises OSError unless the rank's control port accepts a connection."""

    def connect(
        self, link: PrefillLink, on_frame: Callable[[bytes], None], on_end: Callable[[], None]
    ) -> m.Hello:
        """Open the link's control connection, and return this rank's introduction."""

    def transmit(self, link: PrefillLink, frame: bytes) -> bool:
        """False if the connection has gone."""

    def disconnect(self, link: PrefillLink) -> None: ...

    def data_sockets(self) -> list[TcpSocket]:
        """The sockets through which writes can reach this rank."""

    def disconnect_adapters(self, peer_adapters: Sequence[str], /) -> None:
        """Blocks. Nothing that these RDMA adapters have sent can land after it."""


class Connector:
    def __init__(self, receiver: Receiver, io: ConnectorIO) -> None:
        self.links: dict[str, PrefillLink] = {}
        self.routes = Routes(receiver, io, self.link_to)
        self.fences = Fences(io.data_sockets)
        self._receiver = receiver
        self._io = io
        self._still_connected: list[Hold] = []

    def link_to(self, rank: RankRecord, source: Shard) -> PrefillLink:
        """The link to `rank`, which may not be open yet."""
        if rank.epoch not in self.links:
            link = PrefillLink(secrets.token_hex(8), rank, source, self._receiver.shard)
            self.links[rank.epoch] = link
            self._io.in_background(partial(self._io.knock, rank), partial(self._knocked, link))
        return self.links[rank.epoch]

    def send_unsent(self) -> None:
        self._receiver.send_unsent(self._io.transmit, self._drop)

    def tick(self, ping: bool) -> None:
        self._receiver.tick()
        self.routes.tick()
        if self.fences.pending:
            self._release_fenced()
        if ping:
            self._ask_silent_senders()
            for _ in range(len(self._still_connected)):
                self.start_fence(self._still_connected.pop(0))
            message = m.ListConnections(self.fences.census) if self.fences.pending else m.Ping()
            for link in self.links.values():
                if link.is_open:
                    self._receiver.send(link, message)

    def start_fence(self, hold: Hold) -> None:
        """On RDMA, packets may still be in the network. So decode first breaks the connection."""
        if hold.link.adapters:
            disconnect = partial(self._io.disconnect_adapters, hold.link.adapters)
            self._io.in_background(disconnect, partial(self._disconnected, hold))
        else:
            self.fences.start(hold)

    def complaint(self) -> str | None:
        return self._receiver.complaint(
            {link.server for link in self.links.values() if link.is_open}
        )

    def wind_down(self) -> None:
        for incoming in list(self._receiver.rooms):
            self._receiver.fail(incoming, failure("peer_lost", "decode is shutting down"))

    def _knocked(self, link: PrefillLink, error: Exception | None) -> None:
        if error is None:
            on_end = partial(self._drop, link, lost_peer(self._receiver.limits.peer_timeout))
            try:
                self._receiver.send(link, self._io.connect(link, partial(self._read, link), on_end))
                return
            except Exception as raised:
                error = raised
        self._drop(link, failure("unreachable", f"cannot connect to its control port: {error}"))
        if isinstance(error, ConnectionRefusedError):
            # Its host is up and nothing listens on the port, so the process has exited.
            self._receiver.withheld.sender_drained(link.epoch)

    def _read(self, link: PrefillLink, frame: bytes, *ignored: bytes) -> None:
        try:
            for message in link.channel.open(frame):
                self._hear(link, message)
                if isinstance(message, m.Refuse):
                    self._drop(link, message.failure)
                    return
        except Exception as error:
            if not isinstance(error, DisaggError):
                logger.exception("Could not handle a control message")
            self._drop(link, failure("protocol", error))

    def _hear(self, link: PrefillLink, message: m.Message) -> None:
        if isinstance(message, m.ConnectionList):
            self.fences.claim(link.epoch, message.census, message.connections)
            return
        self._receiver.handle(link, message)
        if isinstance(message, m.Welcome):
            self.fences.claim(link.epoch, 0, message.connections)
            if not message.compares_facts:
                logger.warning(LACKS_CHECKS, link.name)
            self.routes.link_opened()

    def _drop(self, link: PrefillLink, why: Failure) -> None:
        del self.links[link.epoch]
        self._io.disconnect(link)
        self._receiver.lose_link(link, why)
        self._lost(link, why)

    def _lost(self, link: PrefillLink, why: Failure) -> None:
        self.routes.link_lost(link, why)
        if link.state == "lost":
            logger.warning("Lost %s: %s", link.name, why.detail)
            self._release_fenced()
            self._ask_silent_senders()

    def _ask_silent_senders(self) -> None:
        """On a new link the sender can say that its writes have ended. A refusal shows it too."""
        for hold in self._receiver.withheld.awaiting_sender():
            self.link_to(hold.link.rank, hold.link.source).server = hold.link.server

    def _disconnected(self, hold: Hold, error: Exception | None) -> None:
        if error is None:
            self.fences.start(hold)
        else:
            logger.warning("Cannot fence off %s yet: %s", hold.link.name, error)
            self._still_connected.append(hold)

    def _release_fenced(self) -> None:
        for hold in self.fences.passed():
            self._receiver.withheld.release(hold)
