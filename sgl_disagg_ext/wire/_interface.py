"""All that the transfer threads ask of a wire. `engine.Engine` provides it with Mooncake."""

from collections.abc import Sequence
from typing import Protocol

from sgl_disagg_ext.kernels.copier import Pollable
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.writes import Descriptors


class Wire(Protocol):
    """From `greet` on, the methods block, and need a thread that is bound to the rank's GPU."""

    # "tcp", "rdma", "efa" or "nvlink", which selects the costs.
    transport: str
    # The exact transport, which both sides must share. NVLink comes in two kinds.
    protocol: str
    # What release 0.1.0 would call the transport. Such a peer compares this name with its own.
    assumed_transport: str
    # The address that peers write to.
    session: str
    # Where TCP data connections arrive, or 0 on a transport that has none.
    data_port: int
    # On RDMA, the names of this rank's adapters. Other transports have none.
    adapters: tuple[str, ...]
    # Whether writes reach the GPU through a copy from host memory, on CUDA's default stream.
    copies_through_host: bool

    def register(self, regions: Sequence[Region], writable: bool = False) -> None:
        """With `writable`, also check that peers will be able to write to the regions."""

    def session_for(self, session: str, epoch: str, link: str = "") -> str:
        """The name under which to write to the process `epoch`, which listens at `session`."""

    def greet(self, session: str, descriptors: Descriptors, timeout: float) -> bool:
        """Make first contact with a small write."""

    def why_unreachable(self) -> str:
        """What an operator should check when a greeting has failed."""

    def deliver(self, session: str, descriptors: Descriptors) -> bool:
        """Write a chunk. Returns when every descriptor has ended, and says whether all arrived."""

    def hang_up(self, session: str, source: int) -> Pollable:
        """Close the data connections to a peer. `source` is any registered address."""

    def abandon(self, session: str) -> None:
        """On RDMA, stop retrying the writes to a peer. They still have to be waited for."""

    def disconnect(self, peer_adapters: Sequence[str]) -> None:
        """On RDMA, free the connections to a peer. Nothing that it has sent can land after this."""

    def cut_slow_handshakes(self, sessions: Sequence[str]) -> None:
        """Called repeatedly for peers that may hang, so that they hold up no other."""

    def close(self) -> None:
        """Make every `deliver` that is still waiting raise `InterruptedError`."""
