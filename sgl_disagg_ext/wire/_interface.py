"""All that the transfer threads ask of a wire. `engine.Engine` provides it with Mooncake."""

from collections.abc import Sequence
from typing import Protocol

from sgl_disagg_ext.kernels.copier import Pollable
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.writes import Descriptors


class Wire(Protocol):
    """`greet`, `deliver` and `hang_up` block, and need a thread that is bound to the rank's GPU."""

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
    # Whether writes reach the GPU through a copy from host memory, on CUDA's default stream.
    copies_through_host: bool

    def register(self, regions: Sequence[Region], writable: bool = False) -> None:
        """With `writable`, also check that peers will be able to write to the regions."""

    def session_for(self, session: str, epoch: str) -> str:
        """The name under which to write to the process `epoch`, which listens at `session`."""

    def greet(self, session: str, descriptors: Descriptors, timeout: float) -> bool:
        """Make first contact with a small write."""

    def why_unreachable(self) -> str:
        """What an operator should check when a greeting has failed."""

    def deliver(self, session: str, descriptors: Descriptors) -> bool:
        """Write a chunk. Returns when every descriptor has ended, and says whether all arrived."""

    def hang_up(self, session: str, source: int) -> Pollable:
        """Close the data connections to a peer. `source` is any registered address."""

    def close(self) -> None:
        """Make every `deliver` that is still waiting raise `InterruptedError`."""
