"""Decode's control sockets and HTTP look-ups, as `protocol/connector.py` asks for them."""

import itertools
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from sgl_disagg_ext.addresses import is_ipv6, join_address
from sgl_disagg_ext.bootstrap.client import CONNECT_SECONDS, BootstrapClient
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Hello
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import Reactor, control_socket, read_frames, send_frames

_REQUERY_SECONDS = 0.01


class DecodeIO:
    def __init__(self, reactor: Reactor, node: Node, client: BootstrapClient) -> None:
        self.in_background = reactor.in_background
        self.topology = client.topology
        self._reactor, self._node, self._client = reactor, node, client
        self._sockets: dict[PrefillLink, tuple[Any, Any]] = {}
        self._probe_numbers = itertools.count()
        self._probes: dict[PrefillLink, int] = {}

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]:
        ranks = self._client.query_dp_ranks(address, rooms)
        if not ranks:
            time.sleep(_REQUERY_SECONDS)
        return ranks

    def knock(self, rank: RankRecord) -> None:
        """This is a plain connection, because ZeroMQ does not say why it cannot connect."""
        timeout = min(self._node.limits.peer_timeout / 3, CONNECT_SECONDS)
        socket.create_connection((rank.host, rank.port), timeout).close()

    def connect(
        self, link: PrefillLink, on_frame: Callable[[bytes], None], on_end: Callable[[], None]
    ) -> Hello:
        node, reactor = self._node, self._reactor
        dealer = control_socket(reactor.context, zmq.DEALER, node.limits.peer_timeout)
        ended = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        monitor = dealer.get_monitor_socket(ended, f"inproc://monitor-{link.id}")
        self._sockets[link] = dealer, monitor
        reactor.listen(dealer, partial(read_frames, dealer, on_frame))
        reactor.listen(monitor, on_end)
        dealer.setsockopt(zmq.IPV6, is_ipv6(link.rank.host))
        dealer.connect(f"tcp://{join_address(link.rank.host, link.rank.port)}")
        self._probes[link], about = next(self._probe_numbers), node.limits.about
        return Hello(
            link=link.id,
            token=node.settings.token or "",
            target=link.epoch,
            epoch=node.epoch,
            name=f"decode {node.shard.position} at {node.wire.address}",
            shard=node.shard,
            regions=node.addresses.regions,
            staging=node.staging,
            transport=node.wire.transport,
            wire=node.wire.metadata(),
            probe=self._probes[link],
            server=about.server or node.epoch,
            address=about.address or node.host,
            facts=dict(about.model),
        )

    def read_probe(self, link: PrefillLink, then: Callable[[bytes | Exception], None]) -> None:
        def read() -> bytes:
            if node.wire.lands_on_default_stream:
                node.copier.follow_default_stream()
            return node.copier.read([(cell, PROBE_BYTES)])

        node, cell = self._node, self._node.staging.probe_cell(self._probes[link])
        self._reactor.waiters.run(read, then)

    def transmit(self, link: PrefillLink, frame: bytes) -> bool:
        return send_frames(self._sockets[link][0], frame)

    def disconnect(self, link: PrefillLink) -> None:
        self._probes.pop(link, None)
        if link in self._sockets:
            dealer, monitor = self._sockets.pop(link)
            dealer.monitor(None, 0)
            self._reactor.discard(monitor)
            self._reactor.discard(dealer)
