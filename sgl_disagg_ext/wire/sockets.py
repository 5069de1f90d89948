"""This process's own TCP sockets, Mooncake's among them, which Mooncake does not report."""

import contextlib
import os
import select
import socket
from collections.abc import Iterator
from typing import NamedTuple

from sgl_disagg_ext.addresses import join_address


class TcpSocket(NamedTuple):
    inode: str
    port: int
    local: str
    # Empty for a listener, and after a reset, when unread bytes may still be in the socket.
    peer: str
    peer_port: int
    listening: bool
    has_backlog: bool


def own_tcp_sockets() -> Iterator[TcpSocket]:
    for descriptor in os.listdir("/proc/self/fd"):
        # Another thread may close a descriptor at any moment.
        with contextlib.suppress(OSError):
            inode = os.readlink(f"/proc/self/fd/{descriptor}")
            if inode.startswith("socket:") and (found := _inspect(int(descriptor), inode)):
                yield found


def listening_ports() -> set[int]:
    return {found.port for found in own_tcp_sockets() if found.listening}


def connections_to(port: int) -> tuple[str, ...]:
    """Our ends of the live connections to `port`."""
    return tuple(found.local for found in own_tcp_sockets() if port and found.peer_port == port)


def _inspect(descriptor: int, inode: str) -> TcpSocket | None:
    # With this type Python leaves the blocking mode, which the copy shares, as it is.
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    duplicate = os.dup(descriptor)
    try:
        copy = socket.socket(socket.AF_INET6, kind, 0, duplicate)
    except OSError:
        os.close(duplicate)
        raise
    with copy:
        if copy.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) != socket.IPPROTO_TCP:
            return None
        local = copy.getsockname()
        if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            waiting = select.poll()
            waiting.register(copy, select.POLLIN)
            return TcpSocket(inode, local[1], _spell(local), "", 0, True, bool(waiting.poll(0)))
        try:
            peer = copy.getpeername()
        except OSError:
            return TcpSocket(inode, local[1], _spell(local), "", 0, False, False)
        return TcpSocket(inode, local[1], _spell(local), _spell(peer), peer[1], False, False)


def _spell(address: tuple[str, int]) -> str:
    return join_address(address[0].removeprefix("::ffff:"), address[1])
