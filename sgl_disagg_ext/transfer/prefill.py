"""A prefill rank: runs the sender's state machine against real sockets, kernels and Mooncake."""

import hmac
import logging
import time
from collections import deque
from functools import partial
from typing import NamedTuple

import zmq

from sgl_disagg_ext.addresses import is_ipv6, is_loopback, join_address, split_address
from sgl_disagg_ext.errors import ConfigError, DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.kernels.copier import block_until
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel, lone_frame
from sgl_disagg_ext.protocol.limits import MAX_LINKS
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Cause, Failure, failure, lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.writes import Descriptors
from sgl_disagg_ext.transfer.carrier import Carrier
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.offers import Computed, Offers
from sgl_disagg_ext.transfer.reactor import FRAMES_PER_TURN, Reactor, control_socket, has_frame
from sgl_disagg_ext.transfer.workers import Workers
from sgl_disagg_ext.wire.sockets import connections_to

logger = logging.getLogger(__name__)

# Enough for four decode ranks at full speed. More are started when they are needed.
_KEPT_WRITERS = 16


class Peer(NamedTuple):
    route: bytes
    session: str


class Departed(NamedTuple):
    """A decode rank whose data connections are closed at `due`, unless it has come back."""

    due: float
    session: str
    address: tuple[str, int]


def _data_address(link: DecodeLink) -> tuple[str, int]:
    return split_address(link.hello.session)[0], link.hello.data_port


class PrefillRank(Reactor):
    def __init__(self, node: Node) -> None:
        super().__init__("sgl-disagg-prefill", node.copier.bind_thread)
        self.node = node
        self.sender = Sender(node.shard, node.addresses, node.staging, node.limits, node.metrics)
        self._links: dict[bytes, DecodeLink] = {}
        self._peers: dict[DecodeLink, Peer] = {}
        self._departed: deque[Departed] = deque()
        self._socket = control_socket(self.context, zmq.ROUTER, node.limits.peer_timeout)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.IPV6, is_ipv6(node.host))
        self.record = RankRecord(node.shard.position, node.epoch, node.host, self._bind())
        if node.settings.token is None and not is_loopback(node.host):
            logger.warning("%s accepts any peer. Set SGL_DISAGG_TOKEN.", self.record.name)
        self.listen(self._socket, self._read)
        self._writers = Workers(
            "sgl-disagg-writer", node.copier.bind_thread, self.post, _KEPT_WRITERS
        )
        self._carrier = Carrier(node, self.sender, self._writers, self._crashed)
        self._offers = Offers(self, self.sender, node.aux, self._crashed)
        self._thread.start()

    def open(self, room: int) -> Outgoing:
        outgoing = Outgoing(room)
        self.post(self.sender.open, outgoing)
        return outgoing

    def send(self, outgoing: Outgoing, computed: Computed) -> None:
        if outgoing.started is None:
            outgoing.started = time.monotonic()
        self.post(self._offers.add, outgoing, computed)

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        self.post(self.sender.fail, outgoing, why)

    def close(self) -> None:
        super().close()
        self.node.engine.close()
        self._writers.close()

    def _bind(self) -> int:
        ports = self.node.settings.control_port_range() or [0]
        for port in ports:
            try:
                self._socket.bind(f"tcp://{join_address(self.node.host, port or '*')}")
            except zmq.ZMQError as error:
                reason = error
            else:
                return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        # An open socket would keep the process from exiting.
        self.context.destroy(linger=0)
        self.waiters.close()
        raise ConfigError(
            f"Cannot listen for decode ranks on {self.node.host}: {reason}. "
            "Check SGLANG_HOST_IP and SGL_DISAGG_CONTROL_PORTS."
        )

    def _set_time(self) -> None:
        self.sender.now = self.now

    def _crashed(self, outgoing: Outgoing, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", outgoing.room, exc_info=error)
        self.sender.fail(outgoing, failure("internal", repr(error), self.record.name))

    def _advance(self) -> bool:
        self._carrier.start_all(lambda link: self._peers[link].session)
        self._flush()
        return False

    def _read(self) -> None:
        for _ in range(FRAMES_PER_TURN):
            if not has_frame(self._socket):
                return
            route, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            link = self._links.get(route)
            channel = Channel(FROM_DECODE) if link is None else link.channel
            try:
                for message in channel.open(frames[0]):
                    self._dispatch(route, channel, message)
            except Exception as error:
                if not isinstance(error, DisaggError):
                    logger.exception("Could not handle a control message")
                cause: Cause = "mismatch" if isinstance(error, LayoutError) else "protocol"
                self._refuse(route, m.Refuse(failure(cause, error)))

    def _dispatch(self, route: bytes, channel: Channel, message: m.Message) -> None:
        link = self._links.get(route)
        if link is None and isinstance(message, m.Hello | m.Reject):
            if not hmac.compare_digest(
                message.token.encode(), (self.node.settings.token or "").encode()
            ):
                detail = "SGL_DISAGG_TOKEN differs between prefill and decode"
                self._refuse(route, m.Refuse(failure("mismatch", detail)))
            elif isinstance(message, m.Reject):
                why = failure("rejected", message.failure.detail, message.side)
                self.sender.lobby.reject(message.room, message.side, why, self.now)
            else:
                self._greet(route, channel, message)
        elif link is None or self.sender.links.get(link.hello.link) is not link:
            raise ProtocolError(f"{type(message).__name__} came without an open link")
        elif isinstance(message, m.ListConnections):
            listed = m.ConnectionList(message.census, connections_to(link.hello.data_port))
            self.sender.send(link, listed)
        else:
            self.sender.handle(link, message)

    def _greet(self, route: bytes, channel: Channel, hello: m.Hello) -> None:
        node = self.node
        if hello.target != node.epoch:
            self._refuse(route, m.Refuse(failure("peer_lost", "prefill has restarted"), True))
            return
        ours = node.engine.protocol if hello.protocol else node.engine.assumed_transport
        if (theirs := hello.protocol or hello.transport) != ours:
            raise LayoutError(f"the transport differs: prefill has {ours}, decode has {theirs}")
        if len(self._links) >= MAX_LINKS:
            raise ProtocolError(f"{MAX_LINKS} decode ranks are already connected")
        link = DecodeLink(node.shard, hello, channel)
        session = node.engine.session_for(hello.session, hello.epoch)
        self._links[route], self._peers[link] = link, Peer(route, session)
        greeting = Descriptors([node.staging.spare], [hello.staging.spare], [m.SPARE_BYTES])

        def reach() -> m.Connections | None:
            reached = node.engine.greet(session, greeting, node.limits.peer_timeout / 2)
            return connections_to(hello.data_port) if reached else None

        def conclude(connections: object) -> None:
            if link.closed:
                return
            if isinstance(connections, tuple) and hello.link not in self.sender.links:
                self.sender.add_link(link, connections)
                return
            detail = (
                f"prefill cannot write to decode's Mooncake engine at {hello.session}; "
                + node.engine.why_unreachable()
            )
            self._refuse(route, m.Refuse(failure("write_failed", detail)))

        self._writers.run(reach, conclude)

    def _refuse(self, route: bytes, refusal: m.Refuse) -> None:
        logger.warning("Refused a decode rank: %s", refusal.failure.detail)
        self._transmit_frame(route, lone_frame(refusal))
        if route in self._links:
            self._drop(self._links[route], refusal.failure)

    def _drop(self, link: DecodeLink, why: Failure) -> None:
        route, session = self._peers.pop(link)
        del self._links[route]
        if link.hello.link in self.sender.links and link.hello.data_port:
            # Not soon: across a partition it would stall the connections that the peer needs next.
            due = self.now + self.node.limits.bootstrap_timeout
            self._departed.append(Departed(due, session, _data_address(link)))
        self.sender.lose_link(link, why)

    def _close_data_connections(self) -> None:
        while self._departed and self._departed[0].due <= self.now:
            _, session, address = self._departed.popleft()
            if all(_data_address(link) != address for link in self._peers):
                self._writers.run(partial(self._hang_up, session), lambda _: None)

    def _hang_up(self, session: str) -> None:
        block_until(self.node.engine.hang_up(session, self.node.staging.spare))

    def _flush(self) -> None:
        while self.sender.unsent:
            link, _ = self.sender.unsent.popitem()
            route = self._peers[link].route
            if not all(self._transmit_frame(route, frame) for frame in link.channel.seal()):
                logger.info("Lost %s", link.hello.name)
                self._drop(link, lost_peer(self.node.limits.peer_timeout))

    def _transmit_frame(self, route: bytes, frame: bytes) -> bool:
        try:
            self._socket.send_multipart([route, frame], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _tick(self, ping: bool) -> None:
        sender = self.sender
        sender.tick()
        for link, why in sender.stalled_links().items():
            self._refuse(self._peers[link].route, m.Refuse(why))
        for link in [link for link in self._peers if link.closed]:
            self._drop(link, lost_peer(self.node.limits.peer_timeout))
        self._close_data_connections()
        if ping:
            # A send is also how a ROUTER socket reports that a connection has gone.
            for link in sender.links.values():
                sender.send(link, m.Ping())
        self.node.metrics.set(
            rooms=len(sender.rooms), peers=len(sender.links), slots_in_use=sender.slots.in_use
        )
