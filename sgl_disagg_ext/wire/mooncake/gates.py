"""Keeps strangers from Mooncake's ports, which listen on every address and ask for no password.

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
from collections.abc import Sequence

from sgl_disagg_ext.addresses import is_loopback, plain_host
from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.mooncake.sockets import (
    confine,
    inode_of,
    listener_on,
    shut_down,
    sockets_on,
)
from sgl_disagg_ext.wire.mooncake.sorting import Address, Sorter

logger = logging.getLogger(__name__)

_SO_ATTACH_REUSEPORT_CBPF = 51
_INSTRUCTION_BYTES = 8
_NOTICE = "sgl-disagg: this port does not admit {}\n"
_ASKING_SECONDS = 1.0
_SECONDS_BETWEEN_WARNINGS = 10.0
_NAP_SECONDS = 0.01


class Gate:
    """Stands before one port until the process exits. Raises OSError if it cannot.

    `host` is the rank's own address.
    """

    def __init__(self, host: str, port: int) -> None:
        self._port, self._sorter = port, Sorter()
        self._admitted: dict[object, list[Address | Network]] = {}
        self._counts: Counter[Address | Network] = Counter()
        self._lock = threading.Lock()
        with listener_on(port) as theirs:
            self._ours = listen_beside(theirs)
            # Other hosts then find the port closed.
            with contextlib.suppress(OSError):
                for listener in (self._ours, theirs) if is_loopback(host) else ():
                    confine(listener)
        self.inode = inode_of(self._ours)
        self._expel_early_callers()
        threading.Thread(target=self._turn_away, name="sgl-disagg-gate", daemon=True).start()

    def admit(self, holder: object, host: str, networks: Sequence[Network] = ()) -> None:
        """Each stays admitted until all who have admitted it have been dismissed."""
        try:
            address = ipaddress.ip_address(plain_host(host).partition("%")[0])
        except ValueError:
            raise ProtocolError(f"the peer's wire gives {host!r} as its address") from None
        with self._lock:
            self._admitted[holder] = sources = [address, *networks]
            try:
                self._change_to(self._counts + Counter(sources))
            except OSError as error:
                del self._admitted[holder]
                raise ProtocolError(
                    f"Mooncake's port {self._port} cannot admit more than {len(self._counts)} "
                    f"hosts ({error.strerror}); see net.core.optmem_max"
                ) from None

    def dismiss(self, holder: object) -> None:
        """Connections that are open stay so, and the fences deal with them."""
        with self._lock:
            self._change_to(self._counts - Counter(self._admitted.pop(holder, ())))

    def _change_to(self, counts: Counter[Address | Network]) -> None:
        if len(counts) != len(self._counts):
            hosts = [each for each in counts if isinstance(each, Address)]
            networks = [each for each in counts if isinstance(each, Network)]
            _install(self._ours, self._sorter.compile(hosts, networks))
        self._counts = counts

    def _expel_early_callers(self) -> None:
        """Ends the connections that Mooncake took before the gate stood."""
        deadline = time.monotonic() + _ASKING_SECONDS
        while True:
            found = sockets_on(self._port, but=self.inode)
            shut_down({each.inode for each in found if not each.listening})
            if not any(each.has_backlog for each in found) or time.monotonic() > deadline:
                return
            time.sleep(_NAP_SECONDS)

    def _turn_away(self) -> None:
        next_warning = 0.0
        while True:
            try:
                caller, (host, *_) = self._ours.accept()
            except OSError:
                time.sleep(_NAP_SECONDS)
                continue
            with caller, contextlib.suppress(OSError):
                caller.send(_NOTICE.format(plain_host(host)).encode(), socket.MSG_DONTWAIT)
            if (now := time.monotonic()) >= next_warning:
                next_warning = now + _SECONDS_BETWEEN_WARNINGS
                text = "Kept %s from Mooncake's port %d, because it has no link to this rank."
                logger.warning(text, plain_host(host), self._port)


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
        # Mooncake itself would wait for us to speak.
        with contextlib.suppress(OSError):
            gate.shutdown(socket.SHUT_WR)
        notice = gate.recv(256).decode(errors="replace")
        if said := re.fullmatch(_NOTICE.format(r"([\w.:%]+)"), notice):
            return said[1]
    return None
