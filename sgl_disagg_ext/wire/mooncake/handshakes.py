"""Breaks off Mooncake's handshakes with a peer that hangs.

Mooncake waits a minute for each answer. On RDMA it waits on a thread that carries other peers'
writes too, and for a first contact it holds a lock of the whole engine.
"""

import time
from collections.abc import Iterable

from sgl_disagg_ext.addresses import join_address, split_address
from sgl_disagg_ext.wire.guards.sockets import own_tcp_sockets, shut_down

_PATIENCE_SECONDS = 1.0


class Handshakes:
    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}

    def cut_slow(self, sessions: Iterable[str]) -> None:
        """Call this again and again while `sessions` are suspect."""
        peers, now = {join_address(*split_address(s)) for s in sessions}, time.monotonic()
        inodes = (found.inode for found in own_tcp_sockets() if found.peer in peers)
        self._first_seen = {inode: self._first_seen.get(inode, now) for inode in inodes}
        shut_down({i for i, seen in self._first_seen.items() if now > seen + _PATIENCE_SECONDS})
