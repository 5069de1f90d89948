"""A prefill rank: runs the sender's state machine against real sockets, kernels and Mooncake."""

import hmac
import logging
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import zmq
from numpy.typing import ArrayLike

from sgl_disagg_ext.addresses import is_ipv6, is_loopback, join_address, split_address
from sgl_disagg_ext.errors import ConfigError, DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.kernels.copier import Finished, Job
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel, lone_frame
from sgl_disagg_ext.protocol.limits import MAX_LINKS
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Cause, Failure, failure, lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.writes import Descriptors, Write
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import FRAMES_PER_TURN, Pollable, Reactor, control_socket
from sgl_disagg_ext.wire.sockets import connections_to

logger = logging.getLogger(__name__)

_BYTES_PER_TURN = 1 << 20


class Computed(NamedTuple):
    """KV that may be read once `event` has fired. The last of a request has `states`."""

    pages: ArrayLike
    tokens: int
    event: Pollable | None = None
    states: Sequence[ArrayLike | None] | None = None
    aux_index: int | None = None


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
        super().__init__("sgl-disagg-prefill")
        self.node = node
        self.sender = Sender(node.shard, node.addresses, node.staging, node.limits, node.metrics)
        self._links: dict[bytes, DecodeLink] = {}
        self._peers: dict[DecodeLink, Peer] = {}
        self._departed: deque[Departed] = deque()
        self._computed: dict[Outgoing, deque[Computed]] = {}
        self._socket = control_socket(self.context, zmq.ROUTER, node.limits.peer_timeout)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.IPV6, is_ipv6(node.host))
        self.record = RankRecord(node.shard.position, node.epoch, node.host, self._bind())
        if node.settings.token is None and not is_loopback(node.host):
            logger.warning("%s accepts any peer. Set SGL_DISAGG_TOKEN.", self.record.name)
        self.listen(self._socket, self._read)
        self.post(node.copier.bind_thread)
        self._thread.start()

    def open(self, room: int) -> Outgoing:
        outgoing = Outgoing(room)
        self.post(self.sender.open, outgoing)
        return outgoing

    def send(self, outgoing: Outgoing, computed: Computed) -> None:
        if outgoing.started is None:
            outgoing.started = time.monotonic()
        self.post(self._enqueue, outgoing, computed)

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        self.post(self.sender.fail, outgoing, why)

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
        raise ConfigError(
            f"Cannot listen for decode ranks on {self.node.host}: {reason}. "
            "Check SGLANG_HOST_IP and SGL_DISAGG_CONTROL_PORTS."
        )

    def _set_time(self) -> None:
        self.sender.now = self.now

    def _enqueue(self, outgoing: Outgoing, computed: Computed) -> None:
        queue = self._computed.setdefault(outgoing, deque())
        queue.append(computed)
        if len(queue) == 1:
            self._offer_in_order(outgoing)

    def _offer_in_order(self, outgoing: Outgoing) -> None:
        queue = self._computed[outgoing]
        try:
            while queue and not outgoing.ended:
                pages, tokens, event, states, aux_index = queue[0]
                if event is not None and not event.query():
                    resume = partial(self._offer_in_order, outgoing)
                    self.watch(event, resume, lambda _: self._offer_in_order(outgoing))
                    return
                queue.popleft()
                if aux_index is None:
                    self.sender.offer(outgoing, pages, tokens, states)
                else:
                    # Posted, so that an abort which freed the row meanwhile is seen first.
                    aux = self.node.aux.read(aux_index)
                    self.post(self._offer_last, outgoing, pages, tokens, states, aux)
        except Exception as error:
            self._crashed(outgoing, error)
        del self._computed[outgoing]

    def _offer_last(self, outgoing: Outgoing, *offered: Any) -> None:
        try:
            self.sender.offer(outgoing, *offered)
        except Exception as error:
            self._crashed(outgoing, error)

    def _crashed(self, outgoing: Outgoing, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", outgoing.room, exc_info=error)
        self.sender.fail(outgoing, failure("internal", repr(error), self.record.name))

    def _advance(self) -> bool:
        budget = _BYTES_PER_TURN
        self._flush()
        while budget > 0 and (write := self.sender.next_write()) is not None:
            budget -= sum(write.descriptors.lengths)
            try:
                self._gather(write)
            except Exception as error:
                self._abandon(write, error)
        self._flush()
        return budget <= 0

    def _gather(self, write: Write) -> None:
        copier, began = self.node.copier, time.monotonic()
        job: Job = Finished()
        if write.slot is not None:
            slot = write.descriptors.sources[0]
            job = copier.gather(write.pieces, write.rows, slot, write.grant.checksum)
        elif write.grant.checksum:
            job = copier.digest(write.pieces, write.rows)
        if job.query():
            self._transmit(write, job, began)
        else:
            self.watch(
                job, partial(self._transmit, write, job, began), partial(self._abandon, write)
            )

    def _transmit(self, write: Write, job: Job, began: float) -> None:
        gathered, digests = time.monotonic(), job.digests()
        self.node.metrics.count("stage_seconds", "gather", gathered - began)
        if write.link.closed or write.outgoing.ended:
            self.sender.skip(write)
            return
        pending = self.node.engine.write(self._peers[write.link].session, write.descriptors)

        def report() -> None:
            self.node.metrics.count("stage_seconds", "wire", time.monotonic() - gathered)
            self.sender.wrote(write, not pending.failed, digests)

        # If its end cannot be seen, the write is never reported and decode keeps withholding.
        self.watch(pending, report, partial(self._crashed, write.outgoing))

    def _abandon(self, write: Write, error: Exception) -> None:
        self._crashed(write.outgoing, error)
        self.sender.wrote(write, succeeded=False)

    def _read(self) -> None:
        for _ in range(FRAMES_PER_TURN):
            try:
                route, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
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
        if hello.transport != node.engine.transport:
            raise LayoutError(
                f"the transport differs: prefill has {node.engine.transport}, "
                f"decode has {hello.transport}"
            )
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
                f"prefill cannot write to decode's Mooncake engine at {hello.session}; check "
                "SGLANG_HOST_IP on decode, and that MC_MIN_RPC_PORT to MC_MAX_RPC_PORT are open"
            )
            self._refuse(route, m.Refuse(failure("write_failed", detail)))

        self.in_background(reach, conclude)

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
                pending = self.node.engine.hang_up(session, self.node.staging.spare)
                self.watch(pending, lambda: None, lambda _: None)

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
