"""Decides, for each of Mooncake's transports, when a drained sender's writes can no longer land.

Mooncake cannot cancel a write, and reports one as failed while its bytes may still be on their
way. Like `protocol/`, this has no clock, thread or socket, so the simulation runs it as it is.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Meta, Struct

from sgl_disagg_ext.layout.geometry import Name
from sgl_disagg_ext.protocol.incoming import Downlink
from sgl_disagg_ext.protocol.withheld import Fence, Hold
from sgl_disagg_ext.wire.base import InBackground, read_from_peer
from sgl_disagg_ext.wire.guards.sockets import TcpSocket

logger = logging.getLogger(__name__)

Names = Annotated[tuple[Name, ...], Meta(max_length=1024)]


class Note(Struct, frozen=True):
    """What a sender says of itself: as a link opens, and in answer to each numbered census."""

    census: int
    # Its ends of its TCP data connections to this rank, as `host:port`.
    connections: Names
    # On RDMA, Mooncake's names for its adapters.
    adapters: Names
    # Whether any write to this rank has ever failed.
    has_failed: bool


@dataclass
class _Wait:
    # The first census that began after the hold's sender had drained. Its answers to earlier ones
    # may be older than the failure.
    census: int
    # The sockets that were open when the fence first looked, and that nobody has claimed since.
    suspects: set[str] | None = None


class _Census(Fence):
    """Asks every sender for a fresh note for as long as a hold waits."""

    def __init__(self) -> None:
        self._census = 0
        self._waits: dict[Hold, _Wait] = {}

    def start(self, hold: Hold) -> None:
        self._census += 1
        self._waits[hold] = _Wait(self._census)

    def question(self) -> bytes | None:
        return msgspec.msgpack.encode(self._census) if self._waits else None

    def _take(self, has_passed: Callable[[Hold, _Wait], bool]) -> list[Hold]:
        passed = [hold for hold, wait in self._waits.items() if has_passed(hold, wait)]
        for hold in passed:
            del self._waits[hold]
        return passed


class ConnectionFence(_Census):
    """On TCP, a failed write may sit in a socket's buffer until Mooncake closes that socket here.

    So each sender claims its live connections, and a hold waits until all the others have closed.
    """

    def __init__(self, data_sockets: Callable[[], list[TcpSocket]]) -> None:
        super().__init__()
        self._data_sockets = data_sockets
        self._claims: dict[str, Note] = {}
        self._has_news = self._has_newcomer = False

    def hear(self, link: Downlink, note: bytes) -> None:
        self._claims[link.epoch], self._has_news = read_from_peer(note, Note), True
        self._has_newcomer |= not link.is_open

    def question(self) -> bytes | None:
        """A new link's first note claims nothing. Unless it is asked once, and if it then
        freezes, its connections would hold up the fences of other senders.
        """
        has_newcomer, self._has_newcomer = self._has_newcomer, False
        return msgspec.msgpack.encode(self._census) if has_newcomer else super().question()

    def passed(self) -> list[Hold]:
        """Also forgets the senders that have no connection left, whenever one has been added."""
        if not (self._waits or self._has_news):
            return []
        sockets = self._data_sockets()
        # A connection that Mooncake has yet to accept can hold bytes too.
        if any(found.has_backlog for found in sockets):
            return []
        accepted = {found.inode: found.peer for found in sockets if not found.listening}
        peers, self._has_news = set(accepted.values()), False
        self._claims = {e: x for e, x in self._claims.items() if peers.intersection(x.connections)}
        for hold, wait in self._waits.items():
            cleared = {
                peer
                for epoch, claim in self._claims.items()
                if epoch != hold.link.epoch or claim.census >= wait.census
                for peer in claim.connections
            }
            unclaimed = {inode for inode, peer in accepted.items() if peer not in cleared}
            wait.suspects = unclaimed if wait.suspects is None else wait.suspects & unclaimed
        return self._take(lambda _, wait: not wait.suspects)


class CleanRecordFence(_Census):
    """For EFA, and any transport on which decode can neither see nor stop a failed write.

    A hold passes if its sender has never had a write to this rank fail, or else once it has exited.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cleared: set[Hold] = set()

    def hear(self, link: Downlink, note: bytes) -> None:
        said = read_from_peer(note, Note)
        for hold, wait in self._waits.items():
            if hold.link.epoch == link.epoch and said.census >= wait.census and not said.has_failed:
                self._cleared.add(hold)

    def passed(self) -> list[Hold]:
        cleared, self._cleared = self._cleared, set()
        return self._take(lambda hold, _: hold.sender_exited or hold in cleared)


class QueuePairFence(Fence):
    """On RDMA, packets may still be in the network. So decode breaks the sender's queue pairs."""

    def __init__(
        self, disconnect: Callable[[Sequence[str]], None], in_background: InBackground
    ) -> None:
        self._disconnect, self._in_background = disconnect, in_background
        self._adapters: WeakKeyDictionary[Downlink, Sequence[str]] = WeakKeyDictionary()
        self._still_connected: list[Hold] = []
        self._disconnected: list[Hold] = []

    def start(self, hold: Hold) -> None:
        disconnect = partial(self._disconnect, self._adapters[hold.link])
        self._in_background(disconnect, partial(self._tried, hold))

    def passed(self) -> list[Hold]:
        passed, self._disconnected = self._disconnected, []
        return passed

    def question(self) -> None:
        """There is none, but this is asked once a second, which is the time to try again."""
        for _ in range(len(self._still_connected)):
            self.start(self._still_connected.pop(0))

    def hear(self, link: Downlink, note: bytes) -> None:
        self._adapters[link] = read_from_peer(note, Note).adapters

    def _tried(self, hold: Hold, error: Exception | None) -> None:
        if error is None:
            self._disconnected.append(hold)
        else:
            logger.warning("Cannot fence off %s yet: %s", hold.link.name, error)
            self._still_connected.append(hold)
