"""Shows that nothing from a drained sender is still inside one of our TCP connections.

A write that failed on the sender, or whose sender died, may sit in a socket's buffer and land
later. It cannot once Mooncake has closed that socket here. Senders tell us which connections are
theirs and alive; a fence waits for all the others to close.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sgl_disagg_ext.protocol.withheld import Hold
from sgl_disagg_ext.wire.sockets import own_tcp_sockets


@dataclass
class Fence:
    # The sender's own lists count only from this census on, being made after it drained.
    census: int
    suspects: set[str] | None = None


class Fences:
    def __init__(self, data_port: int) -> None:
        self.census = 0
        self.pending: dict[Hold, Fence] = {}
        self._data_port = data_port
        self._claims: dict[str, tuple[int, frozenset[str]]] = {}

    def start(self, hold: Hold) -> None:
        self.census += 1
        self.pending[hold] = Fence(self.census)

    def claim(self, epoch: str, census: int, connections: Iterable[str]) -> None:
        self._claims[epoch] = census, frozenset(connections)

    def passed(self) -> list[Hold]:
        """Take the holds that can be released. Also forgets senders with no connection left."""
        # RDMA has no data port, and no buffer between the wire and memory.
        ours = [s for s in own_tcp_sockets() if self._data_port and s.port == self._data_port]
        if any(found.has_backlog for found in ours):
            return []
        accepted = {found.inode: found.peer for found in ours if not found.listening}
        peers = set(accepted.values())
        self._claims = {e: claim for e, claim in self._claims.items() if claim[1] & peers}
        passed = []
        for hold, fence in self.pending.items():
            cleared = {
                peer
                for epoch, (census, claimed) in self._claims.items()
                if epoch != hold.link.epoch or census >= fence.census
                for peer in claimed
            }
            unclaimed = {inode for inode, peer in accepted.items() if peer not in cleared}
            fence.suspects = unclaimed if fence.suspects is None else fence.suspects & unclaimed
            if not fence.suspects:
                passed.append(hold)
        for hold in passed:
            del self.pending[hold]
        return passed
