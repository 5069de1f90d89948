"""Who may reach each of an engine's two ports."""

import contextlib
import logging
import socket
from collections.abc import Sequence

from sgl_disagg_ext.addresses import is_ipv6
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.mooncake.claims import Claim
from sgl_disagg_ext.wire.mooncake.fences import TcpSocket
from sgl_disagg_ext.wire.mooncake.gates import Gate, listen_beside
from sgl_disagg_ext.wire.mooncake.segment import OWN_SOURCES
from sgl_disagg_ext.wire.mooncake.sockets import sockets_on

logger = logging.getLogger(__name__)


class Ports:
    """Both admit nobody at first. `nat` are networks whose hosts cannot be told apart."""

    def __init__(self, host: str, nat: Sequence[Network]) -> None:
        self._host, self._nat = host, nat
        self._handshake: Gate | None = None
        self._data: Gate | None = None
        self._data_port = 0
        self.are_guarded = _kernel_has_the_means()

    def guard_handshake(self, port: int) -> None:
        """Raises OSError if anyone has connected to it so far, so call this at once."""
        if self.are_guarded:
            self._handshake = Gate(self._host, port)
            self._handshake.admit(self, OWN_SOURCES[6 if is_ipv6(self._host) else 4])

    def guard_data(self, port: int) -> None:
        self._data_port = port
        if self.are_guarded and port:
            self._data = Gate(self._host, port)

    def admit_writer(self, holder: object, host: str) -> None:
        for gate in filter(None, (self._handshake, self._data)):
            gate.admit(holder, host, self._nat)

    def admit_target(self, holder: object, host: str) -> None:
        """On RDMA, the target of a write calls the writer's handshake port."""
        if self._handshake:
            self._handshake.admit(holder, host, self._nat)

    def dismiss(self, holder: object) -> None:
        for gate in filter(None, (self._handshake, self._data)):
            gate.dismiss(holder)

    def data_sockets(self) -> list[TcpSocket]:
        return sockets_on(self._data_port, but=self._data.inode if self._data else "")


def _kernel_has_the_means() -> bool:
    try:
        with socket.create_server(("127.0.0.1", 0)) as trial:
            listen_beside(trial).close()
        with contextlib.closing(Claim(["trial"], "")) as claim:
            claim.take()
    except OSError as error:
        logger.warning(
            "This kernel cannot guard Mooncake's ports (%s). Any host that reaches them can read "
            "and write decode's KV cache, and a frozen prefill's write can reach a decode that "
            "restarts on the same port. Firewall them, or set SGL_DISAGG_TRANSPORT=mapped.",
            error,
        )
        return False
    return True
