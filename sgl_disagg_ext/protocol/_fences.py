"""Decides when nothing from a drained sender can still be inside one of decode's TCP connections.

A write that failed on the sender, or whose sender died, may sit in a socket's buffer and land
later. It cannot once Mooncake has closed that socket here. So decode takes a census, in which each
sender claims its live connections, and a fence waits until all the others have closed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sgl_disagg_ext.protocol.withheld import Hold


class TcpSocket(NamedTuple):
    inode: str
    port: int
    local: str
    # Empty for a listener, and after a reset, when unread bytes may still be in the socket.
    peer: str
    peer_port: int
    listening: bool
    has_backlog: bool


@dataclass
class Fence:
    # The first census that began after the hold's sender had drained. In an earlier one, that
    # sender may have claimed the very connection on which its write then failed.
    census: int
    # The sockets that were open when the fence first looked, and that nobody has claimed since.
    suspects: set[str] | None = None


class Fences:
    def __init__(self, data_sockets: Callable[[], list[TcpSocket]]) -> None:
        self.census = 0
        self.pending: dict[Hold, Fence] = {}
        self._data_sockets = data_sockets
        self._claims: dict[str, tuple[int, frozenset[str]]] = {}

    def start(self, hold: Hold) -> None:
        self.census += 1
        self.pending[hold] = Fence(self.census)

    def claim(self, epoch: str, census: int, connections: Iterable[str]) -> None:
        self._claims[epoch] = census, frozenset(connections)

    def passed(self) -> list[Hold]:
        """Take the holds that can be released. Also forgets senders with no connection left."""
        sockets = self._data_sockets()
        # A connection that Mooncake has yet to accept can hold bytes too.
        if any(found.has_backlog for found in sockets):
            return []
        accepted = {found.inode: found.peer for found in sockets if not found.listening}
        peers = set(accepted.values())
        self._claims = {e: claim for e, claim in self._claims.items() if claim[1] & peers}
        for hold, fence in self.pending.items():
            cleared = {
                peer
                for epoch, (census, claimed) in self._claims.items()
                if epoch != hold.link.epoch or census >= fence.census
                for peer in claimed
            }
            unclaimed = {inode for inode, peer in accepted.items() if peer not in cleared}
            fence.suspects = unclaimed if fence.suspects is None else fence.suspects & unclaimed
        passed = [hold for hold, fence in self.pending.items() if not fence.suspects]
        for hold in passed:
            hold.on("fence_passed")
            del self.pending[hold]
        return passed
