"""Decode's control sockets and HTTP look-ups, as `protocol/connector.py` asks for them."""

import itertools
import socket
import time
from collections.abc import Callable

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Hello
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.control.connection import Connection
from sgl_disagg_ext.transfer.control.dialing import dial
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import Reactor

_REQUERY_SECONDS = 0.01


class DecodeIO:
    def __init__(self, reactor: Reactor, node: Node, client: BootstrapClient) -> None:
        self.in_background = reactor.in_background
        self.topology = client.topology
        self._reactor, self._node, self._client = reactor, node, client
        self._connections: dict[PrefillLink, Connection] = {}
        self._probe_numbers = itertools.count()
        self._probes: dict[PrefillLink, int] = {}

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]:
        ranks = self._client.query_dp_ranks(address, rooms)
        if not ranks:
            time.sleep(_REQUERY_SECONDS)
        return ranks

    def dial(self, rank: RankRecord) -> socket.socket:
        seconds = min(self._node.limits.peer_timeout, GRACE_SECONDS)
        return dial(rank, self._node.settings.token, seconds)

    def connect(
        self,
        link: PrefillLink,
        dialed: socket.socket,
        on_frame: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> Hello:
        node, connection = self._node, Connection(self._reactor.connections, dialed)
        connection.on_frame, connection.on_end = on_frame, lambda error: on_end()
        connection.trust()
        self._connections[link] = connection
        self._probes[link], about = next(self._probe_numbers), node.limits.about
        return Hello(
            link=link.id,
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
        return self._connections[link].send(frame)

    def admit(self, link: PrefillLink, note: bytes) -> None:
        self._node.wire.admit(link.id, note)

    def disconnect(self, link: PrefillLink) -> None:
        self._probes.pop(link, None)
        if link in self._connections:
            self._connections.pop(link).close()
            self._node.wire.dismiss(link.id)
