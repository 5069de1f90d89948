"""Decode's control connections: one to each prefill process, kept for as long as both live."""

import logging
import secrets
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from sgl_disagg_ext.addresses import is_ipv6, join_address
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Failure, failure, lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import FRAMES_PER_TURN, Reactor, control_socket, has_frame

logger = logging.getLogger(__name__)


class Dialer:
    def __init__(
        self,
        reactor: Reactor,
        node: Node,
        receiver: Receiver,
        on_message: Callable[[PrefillLink, m.Message], None],
        on_lost: Callable[[PrefillLink, Failure], None],
    ) -> None:
        self.links: dict[str, PrefillLink] = {}
        self._reactor = reactor
        self._node = node
        self._receiver = receiver
        self._on_message = on_message
        self._on_lost = on_lost
        self._sockets: dict[PrefillLink, tuple[Any, Any]] = {}

    def link_to(self, rank: RankRecord, source: Shard) -> PrefillLink:
        """The link to `rank`, which may not be open yet."""
        if rank.epoch not in self.links:
            link = PrefillLink(secrets.token_hex(8), rank, source, self._node.shard)
            self.links[rank.epoch] = link
            self._reactor.in_background(partial(self._knock, rank), partial(self._connect, link))
        return self.links[rank.epoch]

    def flush(self) -> None:
        while self._receiver.unsent:
            link, _ = self._receiver.unsent.popitem()
            try:
                for frame in link.channel.seal():
                    self._sockets[link][0].send(frame, zmq.NOBLOCK)
            except zmq.ZMQError:
                self._hang_up(link)

    def _knock(self, rank: RankRecord) -> None:
        """ZeroMQ does not say why it cannot connect, and a refusal shows that a process is gone."""
        timeout = self._node.limits.peer_timeout / 3
        socket.create_connection((rank.host, rank.port), timeout).close()

    def _connect(self, link: PrefillLink, error: Exception | None) -> None:
        if error is not None:
            self._drop(link, failure("unreachable", f"cannot connect to its control port: {error}"))
            if isinstance(error, ConnectionRefusedError):
                self._receiver.withheld.sender_drained(link.epoch)
            return
        dealer = control_socket(self._reactor.context, zmq.DEALER, self._node.limits.peer_timeout)
        dealer.setsockopt(zmq.IPV6, is_ipv6(link.rank.host))
        ended = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        monitor = dealer.get_monitor_socket(ended, f"inproc://monitor-{link.id}")
        self._sockets[link] = dealer, monitor
        self._reactor.listen(dealer, partial(self._read, link))
        self._reactor.listen(monitor, partial(self._hang_up, link))
        dealer.connect(f"tcp://{join_address(link.rank.host, link.rank.port)}")
        self._receiver.send(link, self._hello(link))

    def _hello(self, link: PrefillLink) -> m.Hello:
        node = self._node
        return m.Hello(
            link=link.id,
            token=node.settings.token or "",
            target=link.epoch,
            epoch=node.epoch,
            name=f"decode {node.shard.position} at {node.engine.session}",
            shard=node.shard,
            regions=node.addresses.regions,
            staging=node.staging,
            session=node.engine.session,
            transport=node.engine.assumed_transport,
            protocol=node.engine.protocol,
            data_port=node.engine.data_port,
        )

    def _read(self, link: PrefillLink) -> None:
        dealer, _ = self._sockets[link]
        try:
            for _ in range(FRAMES_PER_TURN):
                if not has_frame(dealer):
                    return
                for message in link.channel.open(dealer.recv(zmq.NOBLOCK)):
                    self._on_message(link, message)
                    if isinstance(message, m.Refuse):
                        self._drop(link, message.failure)
                        return
        except Exception as error:
            if not isinstance(error, DisaggError):
                logger.exception("Could not handle a control message")
            self._drop(link, failure("protocol", error))

    def _hang_up(self, link: PrefillLink) -> None:
        self._drop(link, lost_peer(self._node.limits.peer_timeout))

    def _drop(self, link: PrefillLink, why: Failure) -> None:
        if link.slot_bytes:
            logger.warning("Lost %s: %s", link.name, why.detail)
        del self.links[link.epoch]
        if link in self._sockets:
            dealer, monitor = self._sockets.pop(link)
            dealer.monitor(None, 0)
            self._reactor.discard(monitor)
            self._reactor.discard(dealer)
        self._receiver.lose_link(link, why)
        self._on_lost(link, why)
