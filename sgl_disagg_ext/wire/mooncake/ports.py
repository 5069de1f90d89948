"""Who may reach each of an engine's two ports."""

from collections.abc import Sequence

from sgl_disagg_ext.addresses import is_ipv6, is_loopback
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.guards.gates import Gate, kernel_can_guard
from sgl_disagg_ext.wire.guards.sockets import TcpSocket, listener_on, sockets_of
from sgl_disagg_ext.wire.mooncake.segment import OWN_SOURCES


class Ports:
    """Both admit nobody at first. `nat` are networks whose hosts cannot be told apart."""

    def __init__(self, host: str, nat: Sequence[Network]) -> None:
        self._host, self._nat = host, nat
        self._handshake: Gate | None = None
        self._data: Gate | None = None
        self._data_listener: TcpSocket | None = None
        self.are_guarded = kernel_can_guard("Mooncake")

    def guard_handshake(self, port: int) -> None:
        """Raises OSError if anyone has connected to it so far, so call this at once."""
        if self.are_guarded:
            self._handshake = self._guard(listener_on(port))
            self._handshake.admit(self, [OWN_SOURCES[6 if is_ipv6(self._host) else 4]])

    def guard_data(self, port: int) -> None:
        """RDMA and NVLink have port 0, and no listener."""
        self._data_listener = listener_on(port) if port else None
        if self.are_guarded and self._data_listener:
            self._data = self._guard(self._data_listener)

    def admit_writer(self, holder: object, host: str) -> None:
        for gate in filter(None, (self._handshake, self._data)):
            gate.admit(holder, [host], self._nat)

    def admit_target(self, holder: object, host: str) -> None:
        """On RDMA, the target of a write calls the writer's handshake port."""
        if self._handshake:
            self._handshake.admit(holder, [host], self._nat)

    def dismiss(self, holder: object) -> None:
        for gate in filter(None, (self._handshake, self._data)):
            gate.dismiss(holder)

    def data_sockets(self) -> list[TcpSocket]:
        gate = self._data.inode if self._data else ""
        return sockets_of(self._data_listener, but=gate) if self._data_listener else []

    def _guard(self, listener: TcpSocket) -> Gate:
        return Gate("Mooncake", listener, is_local=is_loopback(self._host))
