"""Keeps strangers from the ports of Mooncake and UCX, which ask for no password.

We open a second listener on each port, and have the kernel give it every connection from a host
that is not admitted. It tells the caller why, and hangs up. None of this needs any privilege.
"""

import contextlib
import ctypes
import ipaddress
import logging
import re
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from sgl_disagg_ext.addresses import plain_host
from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.guards.claims import Claim
from sgl_disagg_ext.wire.guards.sockets import (
    TcpSocket,
    confine,
    duplicate_of,
    inode_of,
    own_tcp_sockets,
    share_port,
    shut_down,
    sockets_of,
)
from sgl_disagg_ext.wire.guards.sorting import Address, Sorter

logger = logging.getLogger(__name__)

_SO_ATTACH_REUSEPORT_CBPF = 51
_INSTRUCTION_BYTES = 8
_NOTICE = "sgl-disagg: this port does not admit {}\n"
_ASKING_SECONDS = 1.0
_SECONDS_BETWEEN_WARNINGS = 10.0
_NAP_SECONDS = 0.01


class Gate:
    """Stands before one port of `library`. Raises OSError if it cannot.

    With `is_local`, other hosts find the port closed. With `calls_itself`, the connections that
    this process has already made to it are kept.
    """

    def __init__(
        self,
        library: str,
        listener: TcpSocket,
        *,
        is_local: bool = False,
        calls_itself: bool = False,
    ) -> None:
        self._library, self._theirs, self._sorter = library, listener, Sorter()
        self._calls_itself, self._is_closed = calls_itself, False
        self._admitted: dict[object, list[Address | Network]] = {}
        self._counts: Counter[Address | Network] = Counter()
        self._lock = threading.Lock()
        with duplicate_of(listener) as theirs:
            self._ours = self._listen_beside(theirs)
            with contextlib.suppress(OSError):
                for each in (self._ours, theirs) if is_local else ():
                    confine(each)
        self.inode = inode_of(self._ours)
        self._expel_early_callers()
        threading.Thread(target=self._turn_away, name="sgl-disagg-gate", daemon=True).start()

    def admit(self, holder: object, hosts: Iterable[str], networks: Sequence[Network] = ()) -> None:
        """Each stays admitted until all who have admitted it have been dismissed."""
        try:
            addresses = [ipaddress.ip_address(plain_host(x).partition("%")[0]) for x in hosts]
        except ValueError as error:
            raise ProtocolError(f"the peer's wire gives a bad address: {error}") from None
        with self._lock:
            sources: list[Address | Network] = [*addresses, *networks]
            earlier = Counter(self._admitted.get(holder, ()))
            try:
                self._change_to(self._counts - earlier + Counter(sources))
                self._admitted[holder] = sources
            except OSError as error:
                raise ProtocolError(
                    f"{self._library}'s port {self._theirs.port} cannot admit more than "
                    f"{len(self._counts)} hosts ({error.strerror}); see net.core.optmem_max"
                ) from None

    def dismiss(self, holder: object) -> None:
        """Connections that are open stay so, and the fences deal with them."""
        with self._lock:
            self._change_to(self._counts - Counter(self._admitted.pop(holder, ())))

    def close(self) -> None:
        """The library must have closed its own listener, which would otherwise get every caller."""
        with self._lock, contextlib.suppress(OSError):
            self._is_closed = True
            self._ours.shutdown(socket.SHUT_RDWR)

    def _listen_beside(self, theirs: socket.socket) -> socket.socket:
        deadline = time.monotonic() + _ASKING_SECONDS
        # A connection that the library has yet to accept is in the way, and cannot be reached.
        while self._calls_itself and time.monotonic() < deadline:
            share_port(self._theirs)
            with contextlib.suppress(OSError):
                return listen_beside(theirs)
            time.sleep(_NAP_SECONDS)
        return listen_beside(theirs)

    def _change_to(self, counts: Counter[Address | Network]) -> None:
        if counts.keys() != self._counts.keys() and not self._is_closed:
            hosts = [each for each in counts if isinstance(each, Address)]
            networks = [each for each in counts if isinstance(each, Network)]
            _install(self._ours, self._sorter.compile(hosts, networks))
        self._counts = counts

    def _expel_early_callers(self) -> None:
        """Ends the connections that the library took before the gate stood."""
        deadline = time.monotonic() + _ASKING_SECONDS
        while True:
            found = sockets_of(self._theirs, but=self.inode)
            own = {each.local for each in own_tcp_sockets()} if self._calls_itself else set()
            shut_down({x.inode for x in found if not x.listening and x.peer not in own})
            if not any(each.has_backlog for each in found) or time.monotonic() > deadline:
                return
            time.sleep(_NAP_SECONDS)

    def _turn_away(self) -> None:
        next_warning = 0.0
        while not self._is_closed:
            try:
                caller, (host, *_) = self._ours.accept()
            except OSError:
                time.sleep(_NAP_SECONDS)
                continue
            with caller, contextlib.suppress(OSError):
                caller.send(_NOTICE.format(plain_host(host)).encode(), socket.MSG_DONTWAIT)
            if (now := time.monotonic()) >= next_warning:
                next_warning = now + _SECONDS_BETWEEN_WARNINGS
                text = "Kept %s from %s's port %d, because it has no link to this rank."
                logger.warning(text, plain_host(host), self._library, self._theirs.port)
        self._ours.close()


def listen_beside(theirs: socket.socket) -> socket.socket:
    """The new listener gets every connection. The kernel pairs only those that are bound alike."""
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    family = socket.AddressFamily(theirs.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN))
    both_families = family == socket.AF_INET6 and not theirs.getsockopt(
        socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
    )
    ours = socket.create_server(
        theirs.getsockname()[:2], family=family, reuse_port=True, dualstack_ipv6=both_families
    )
    try:
        _install(ours, Sorter().compile((), ()))
    except OSError:
        ours.close()
        raise
    return ours


def _install(listener: socket.socket, program: bytes) -> None:
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, header)


def source_towards(host: str, port: int) -> str:
    """The one of this host's addresses that a connection would come from. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as unused:
        unused.connect(address)
        return str(unused.getsockname()[0])


def kept_out_as(host: str, port: int) -> str | None:
    """The address under which that port's gate turns this host away, if it does."""
    with (
        contextlib.suppress(OSError),
        socket.create_connection((host, port), _ASKING_SECONDS) as gate,
    ):
        # The library itself would wait for us to speak.
        with contextlib.suppress(OSError):
            gate.shutdown(socket.SHUT_WR)
        notice = gate.recv(256).decode(errors="replace")
        if said := re.fullmatch(_NOTICE.format(r"([\w.:%]+)"), notice):
            return said[1]
    return None


def kernel_can_guard(library: str) -> bool:
    try:
        with socket.create_server(("127.0.0.1", 0)) as trial:
            listen_beside(trial).close()
        with contextlib.closing(Claim(["trial"], "")) as claim:
            claim.take()
    except OSError as error:
        logger.warning(
            "This kernel cannot guard %s's ports (%s). Any host that reaches them can read "
            "and write decode's KV cache, and a frozen prefill's write can reach a decode that "
            "restarts on the same port. Firewall them, or set SGL_DISAGG_TRANSPORT=mapped.",
            library,
            error,
        )
        return False
    return True


def why_kept_out(stated: str, seen: str) -> str:
    return (
        f"its data ports keep this host out. They expect it at {stated}, and see it at {seen}. "
        f"If a NAT lies between the two, add {seen} to SGL_DISAGG_NAT_HOSTS on decode"
    )
