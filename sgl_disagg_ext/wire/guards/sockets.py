"""This process's own TCP sockets, among them those that a wire's library does not report.

psutil reads the kernel's table instead, which drops a socket that was reset with bytes unread.
"""

import contextlib
import multiprocessing.connection
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator, Set
from typing import NamedTuple

from sgl_disagg_ext.addresses import is_ipv6, join_address, plain_host, split_address

_SCAN_SECONDS = 0.5
_EVERY_ADDRESS = ("0.0.0.0", "::")
# Linux's `tcp_info` as far as `tcpi_bytes_acked`.
_BYTES_ACKED = struct.Struct("120xQ")
# With this type Python leaves the blocking mode, which a duplicate shares, as it is.
_KIND = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
# A peer's kernel answers these probes even if its process is frozen. A host that has rebooted, or
# that gave the connection up during a partition, answers with a reset, which closes it.
_PROBING = (
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 3),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 15_000),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
)


class TcpSocket(NamedTuple):
    inode: str
    port: int
    local: str
    # Empty for a listener, and after a reset, when unread bytes may still be in the socket.
    peer: str
    peer_port: int
    listening: bool
    has_backlog: bool

    @property
    def host(self) -> str:
        return split_address(self.local)[0]

    def belongs_to(self, listener: "TcpSocket") -> bool:
        """Another service may have the same port number at an address that the listener lacks."""
        if self.port != listener.port:
            return False
        if listener.host == "0.0.0.0":
            return not is_ipv6(self.host)
        return listener.host in ("::", self.host)


def own_tcp_sockets() -> Iterator[TcpSocket]:
    return (found for found, _ in _each_socket())


def shut_down(inodes: Set[str]) -> None:
    """Whoever waits on one of these sockets is woken with an error."""
    for found, copy in _each_socket() if inodes else ():
        if found.inode in inodes:
            with contextlib.suppress(OSError):
                copy.shutdown(socket.SHUT_RDWR)


def listener_on(port: int) -> TcpSocket:
    """The one on every address, where Mooncake listens, comes before any other with that number."""
    if found := [each for each in own_tcp_sockets() if each.listening and each.port == port]:
        return max(found, key=lambda each: each.host in _EVERY_ADDRESS)
    raise OSError(f"this process has no listener on port {port}")


def duplicate_of(wanted: TcpSocket) -> socket.socket:
    """The caller closes it."""
    for found, copy in _each_socket():
        if found.inode == wanted.inode:
            return socket.socket(copy.family, _KIND, 0, os.dup(copy.fileno()))
    raise OSError(f"the socket on {wanted.local} has closed")


def share_port(listener: TcpSocket) -> None:
    """A second listener can bind a port only if every socket that is on it allows that."""
    for found, copy in _each_socket():
        if found.belongs_to(listener):
            copy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def bytes_sent_to(listeners: Collection[tuple[str, int]], own_listeners: Collection[str]) -> int:
    """Counts the connections to `listeners`, and those that their hosts made to `own_listeners`."""
    dialed, hosts, total = set(map(_spell, listeners)), {host for host, _ in listeners}, 0
    for found, copy in _each_socket():
        was_called = found.local in own_listeners and found.peer
        if found.peer in dialed or (was_called and split_address(found.peer)[0] in hosts):
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            total += _BYTES_ACKED.unpack(info)[0]
    return total


def confine_listeners() -> None:
    """Those that listen on every address then take connections only from this host."""
    for found, copy in _each_socket():
        if found.listening and found.host in _EVERY_ADDRESS:
            confine(copy)


def confine(listener: socket.socket) -> None:
    """Linux before 5.7 allows this only to root, and later ones allow it only once."""
    if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def inode_of(stream: socket.socket) -> str:
    return f"socket:[{os.fstat(stream.fileno()).st_ino}]"


def sockets_of(listener: TcpSocket, but: str = "") -> list[TcpSocket]:
    """The listener, and what it has accepted.

    From here on the kernel probes those connections, so that a half-open one cannot stay for ever.
    """
    ours = []
    for found, copy in _each_socket():
        if found.belongs_to(listener) and found.inode != but:
            ours.append(found)
            if found.peer and not copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
                for option in _PROBING:
                    copy.setsockopt(*option)
    return ours


class OwnConnections:
    """Our ends of the live connections, by the peer's port. Many peers can share one scan."""

    def __init__(self) -> None:
        self._by_port: dict[int, list[str]] = {}
        self._good_until = 0.0
        self._failures = self._failures_at_scan = 0

    def note_failure(self) -> None:
        """A connection on which a write has failed must not be reported from an earlier scan."""
        self._failures += 1

    def to(self, port: int) -> tuple[str, ...]:
        if port and (
            time.monotonic() > self._good_until or self._failures != self._failures_at_scan
        ):
            self._failures_at_scan, self._by_port = self._failures, {}
            for found in own_tcp_sockets():
                self._by_port.setdefault(found.peer_port, []).append(found.local)
            self._good_until = time.monotonic() + _SCAN_SECONDS
        return tuple(self._by_port.get(port, ())) if port else ()


def _each_socket() -> Iterator[tuple[TcpSocket, socket.socket]]:
    """With each comes a duplicate, which is open until the next."""
    for descriptor in os.listdir("/proc/self/fd"):
        # Another thread may close a descriptor, and reuse its number, at any moment.
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with contextlib.ExitStack() as stack:
                    stack.callback(os.close, duplicate := os.dup(int(descriptor)))
                    copy = socket.socket(socket.AF_INET6, _KIND, 0, duplicate)
                    stack.callback(copy.detach)
                    if copy.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                        yield _inspect(copy), copy


def _inspect(copy: socket.socket) -> TcpSocket:
    inode, local, peer = inode_of(copy), copy.getsockname(), None
    with contextlib.suppress(OSError):
        peer = copy.getpeername()
    listening = bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    backlog = listening and bool(multiprocessing.connection.wait([copy], 0))
    remote, port = (_spell(peer), peer[1]) if peer else ("", 0)
    return TcpSocket(inode, local[1], _spell(local), remote, port, listening, backlog)


def _spell(address: tuple[str, int]) -> str:
    return join_address(plain_host(address[0]), address[1])
