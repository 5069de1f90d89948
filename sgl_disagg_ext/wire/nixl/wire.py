"""NIXL as a `Wire`."""

import itertools
import secrets
from collections.abc import Sequence
from pathlib import Path

from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import Hello
from sgl_disagg_ext.protocol.withheld import Fence
from sgl_disagg_ext.settings import NIXL, Network
from sgl_disagg_ext.wire.base import InBackground, Peer, Wire, read_from_peer
from sgl_disagg_ext.wire.costs import NIXL_HOST_COSTS, NVLINK_COSTS, RDMA_COSTS, Costs
from sgl_disagg_ext.wire.nixl.agent import Agent
from sgl_disagg_ext.wire.nixl.notes import Position
from sgl_disagg_ext.wire.nixl.options import Options
from sgl_disagg_ext.wire.nixl.peer import NixlPeer
from sgl_disagg_ext.wire.nixl.remotes import Remotes
from sgl_disagg_ext.wire.nixl.succession import Succession


class NixlWire(Wire):
    """`gpu` holds all the memory, unless it is None."""

    transport = NIXL

    def __init__(
        self,
        host: str,
        options: Options,
        copier: Copier,
        gpu: int | None = None,
        nat: Sequence[Network] = (),
    ) -> None:
        self._options, self._copier, self._gpu, self._nat = options, copier, gpu, nat
        self.refuses_tcp = gpu is not None and not options.asks_for_tcp
        self.costs = _likely_costs(options, gpu)
        process = secrets.token_hex(8)
        self.address = f"{host} ({process[:8]})"
        self._names = (f"{process}-{number}" for number in itertools.count())
        self._regions: list[Region] = []
        # A sender keeps this one for life. A receiver's fence takes it over, and replaces it.
        self.agent = self._start_agent()
        self._remotes = Remotes(self.agent)

    def register(self, regions: Sequence[Region], writable: bool) -> None:
        """A sender's keys are never shown to anyone, so no peer can write there."""
        self.agent.register(regions)
        self._regions += regions

    def metadata(self, link: str) -> bytes:
        return self._succession.introduce(link)

    def connect(self, hello: Hello, limits: Limits, origin: str) -> Peer:
        return NixlPeer(
            *(self.agent, self._remotes, self._copier, hello, origin),
            probe_timeout=limits.probe_timeout,
            refuses_tcp=self.refuses_tcp,
        )

    def admit(self, link: str, note: bytes) -> None:
        self._succession.admit(link, read_from_peer(note, Position))

    def dismiss(self, link: str) -> None:
        self._succession.dismiss(link)

    def fence(self, in_background: InBackground) -> Fence:
        def start_agent() -> Agent:
            self._copier.bind_thread()
            return self._start_agent()

        self._succession: Succession = Succession(self.agent, start_agent, in_background)
        return self._succession

    def close(self) -> None:
        """It has no thread but NIXL's own, which ends with the agent."""

    def _start_agent(self) -> Agent:
        agent = Agent(next(self._names), self._options, self._gpu, self._nat)
        try:
            if self._regions:
                agent.register(self._regions)
        except Exception:
            agent.destroy()
            raise
        return agent


def _likely_costs(options: Options, gpu: int | None) -> Costs:
    """UCX chooses for each peer, and does not tell. A wrong guess costs only speed."""
    if options.asks_for_tcp:
        return NIXL_HOST_COSTS
    if gpu is not None:
        # Its descriptors cost more than RDMA's, and packing too readily loses less than too rarely.
        return NVLINK_COSTS
    return RDMA_COSTS if any(Path("/dev/infiniband").glob("uverbs*")) else NIXL_HOST_COSTS
