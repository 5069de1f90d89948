"""Control connections between ranks. On each, KV flows to the rank that dialed it."""

import logging
from types import UnionType
from typing import Protocol

from sgl_disagg_ext.errors import DisaggError, ProtocolError
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.plan import make_plan
from sgl_disagg_ext.layout.staircase import in_layer_order
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import Failure, failure_from, lost_peer
from sgl_disagg_ext.protocol.frames import frames_of, lone_frame, messages_in
from sgl_disagg_ext.protocol.slots import DpRank, Holder
from sgl_disagg_ext.protocol.states import LinkState, Stateful

logger = logging.getLogger(__name__)


class Connection(Protocol):
    """Its other end has proved the token. Neither method may block."""

    def send(self, frame: bytes) -> bool:
        """False if the connection has gone."""

    def close(self) -> None: ...


class Link:
    def __init__(self, unsent: dict["Link", None]) -> None:
        self.connection: Connection | None = None
        self.closed = False
        self.outbox: list[m.Message] = []
        self._unsent = unsent

    def send(self, message: m.Message, urgent: bool = True) -> None:
        """One that is not urgent goes with the next that is, so that the peer wakes only once."""
        self.outbox.append(message)
        if urgent:
            self.send_waiting()

    def send_waiting(self) -> None:
        if self.outbox and not self.closed:
            self._unsent[self] = None


class Direction(Stateful):
    """One end of a link, with the plan that both ends have made for it."""

    def __init__(self, control: Link, source: Shard, target: Shard) -> None:
        self.control, self.state = control, LinkState.NEW
        # For each band, `layers` has the layer of each piece.
        self.plan, self.layers = in_layer_order(make_plan(source, target), source.layout)
        self.streams = {band.stream for band in self.plan}

    @property
    def is_open(self) -> bool:
        return self.state is LinkState.OPEN

    @property
    def closed(self) -> bool:
        return self.control.closed

    def send(self, message: m.Message, urgent: bool = True) -> None:
        self.control.send(message, urgent)

    def lose(self) -> None:
        self.become(LinkState.LOST if self.is_open else LinkState.NEVER_OPENED)


def holder_for(server: str, peer: Shard, siblings: int) -> Holder:
    return Holder(DpRank(server, peer.position.dp_rank, peer.position.dp_size), siblings)


class Side(Protocol):
    """A rank's uplinks, or its downlinks."""

    def hear(self, link: Link, message: m.Message) -> None:
        """Raises a DisaggError if the link can no longer be trusted."""

    def lost(self, link: Link, why: Failure, replaced: bool) -> None: ...


class Links:
    def __init__(self, peer_timeout: float) -> None:
        self.by_connection: dict[Connection, Link] = {}
        self.unsent: dict[Link, None] = {}
        self._lost_peer = lost_peer(peer_timeout)
        self._sides: list[tuple[UnionType, Side]] = []

    def serve(self, kinds: UnionType, side: Side) -> None:
        self._sides.append((kinds, side))

    def attach(self, link: Link, connection: Connection) -> Link:
        link.connection, self.by_connection[connection] = connection, link
        return link

    def read(self, connection: Connection, frame: bytes) -> None:
        link = self.by_connection.get(connection) or self.attach(Link(self.unsent), connection)
        try:
            for message in messages_in(frame):
                if not link.closed:
                    self._hear(link, message)
        except Exception as error:
            if not isinstance(error, DisaggError):
                logger.exception("Could not handle a control message")
            self.refuse(link, failure_from(error))

    def ended(self, connection: Connection) -> None:
        """The connection has gone, or its other end has fallen silent."""
        if connection in self.by_connection:
            self.drop(self.by_connection[connection])

    def send_unsent(self) -> None:
        while self.unsent:
            link, _ = self.unsent.popitem()
            messages, link.outbox = link.outbox, []
            if not (link.connection and all(map(link.connection.send, frames_of(messages)))):
                self.drop(link)

    def refuse(self, link: Link, why: Failure, replaced: bool = False) -> None:
        logger.warning("Refused a peer: %s", why.detail)
        self.say_last(link, m.Refuse(why, replaced), why)

    def say_last(self, link: Link, message: m.Message, why: Failure | None = None) -> None:
        if link.connection is not None:
            link.connection.send(lone_frame(message))
        self.drop(link, why)

    def drop(self, link: Link, why: Failure | None = None, replaced: bool = False) -> None:
        """With `replaced`, the process at the other end is known to have exited."""
        if link.closed:
            return
        link.closed = True
        self.unsent.pop(link, None)
        if link.connection is not None:
            del self.by_connection[link.connection]
            link.connection.close()
        for _, side in self._sides:
            side.lost(link, why or self._lost_peer, replaced)

    def _hear(self, link: Link, message: m.Message) -> None:
        if isinstance(message, m.Refuse):
            self.drop(link, message.failure, message.replaced)
            return
        for kinds, side in self._sides:
            if isinstance(message, kinds):
                side.hear(link, message)
                return
        raise ProtocolError(f"{type(message).__name__} is out of place here")
