"""Who may reach an agent's TCP ports. UCX opens one on each interface, and checks no key there."""

from collections.abc import Iterable, Sequence

from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.guards.gates import Gate, kernel_can_guard
from sgl_disagg_ext.wire.guards.sockets import TcpSocket


class Ports:
    """They admit nobody at first. `nat` are networks whose hosts cannot be told apart."""

    def __init__(self, listeners: Sequence[TcpSocket], nat: Sequence[Network]) -> None:
        self.addresses, self._nat = tuple(each.local for each in listeners), nat
        self.are_guarded = kernel_can_guard("NIXL")
        self._gates = [
            Gate("NIXL", each, calls_itself=True) for each in listeners if self.are_guarded
        ]

    def admit(self, holder: object, hosts: Iterable[str]) -> None:
        for gate in self._gates:
            gate.admit(holder, hosts, self._nat)

    def dismiss(self, holder: object) -> None:
        for gate in self._gates:
            gate.dismiss(holder)

    def close(self) -> None:
        for gate in self._gates:
            gate.close()
