"""This process's own TCP sockets, Mooncake's among them, which Mooncake does not report.

psutil reads the kernel's table instead, which drops a socket that was reset with bytes unread.
"""

import contextlib
import multiprocessing.connection
import os
import socket
from collections.abc import Iterator

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.protocol._fences import TcpSocket

# A peer's kernel answers these probes even if its process is frozen. A host that has rebooted, or
# that gave the connection up during a partition, answers with a reset, and Mooncake then closes it.
_PROBING = (
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 3),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 15_000),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
)


def own_tcp_sockets(probed_port: int = 0) -> Iterator[TcpSocket]:
    for descriptor in os.listdir("/proc/self/fd"):
        # Another thread may close a descriptor at any moment.
        with contextlib.suppress(OSError):
            inode = os.readlink(f"/proc/self/fd/{descriptor}")
            if inode.startswith("socket:") and (
                found := _inspect(int(descriptor), inode, probed_port)
            ):
                yield found


def sockets_on(port: int) -> list[TcpSocket]:
    """The listener on `port` and what it has accepted. RDMA and NVLink have port 0, and none.

    From here on the kernel probes those connections, so that a half-open one cannot stay for ever.
    """
    return [found for found in own_tcp_sockets(port) if port and found.port == port]


def connections_to(port: int) -> tuple[str, ...]:
    """Our ends of the live connections to `port`."""
    return tuple(found.local for found in own_tcp_sockets() if port and found.peer_port == port)


def _inspect(descriptor: int, inode: str, probed_port: int) -> TcpSocket | None:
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
        local, peer = copy.getsockname(), None
        with contextlib.suppress(OSError):
            peer = copy.getpeername()
        if peer and local[1] == probed_port and not copy.getsockopt(*_PROBING[-1][:2]):
            for option in _PROBING:
                copy.setsockopt(*option)
        listening = bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        backlog = listening and bool(multiprocessing.connection.wait([copy], 0))
        remote, port = (_spell(peer), peer[1]) if peer else ("", 0)
        return TcpSocket(inode, local[1], _spell(local), remote, port, listening, backlog)


def _spell(address: tuple[str, int]) -> str:
    return join_address(address[0].removeprefix("::ffff:"), address[1])
