"""`transfer.routing` as it was released. Its decisions are now in `protocol/_routing.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.protocol._routing import ANY_DP_RANK as ANY_DP_RANK
from sgl_disagg_ext.protocol._routing import FIND_DP_RANK as FIND_DP_RANK
from sgl_disagg_ext.protocol._routing import MAX_LOOKUPS as MAX_LOOKUPS
from sgl_disagg_ext.protocol._routing import MAX_PREFILLS as MAX_PREFILLS
from sgl_disagg_ext.protocol._routing import Route, Routes
from sgl_disagg_ext.protocol._routing import logger as logger
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Failure
from sgl_disagg_ext.protocol.topology import RankRecord, Topology
from sgl_disagg_ext.transfer._decode_io import DecodeIO
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import Reactor


@dataclass
class Prefill:
    topology: Topology | None = None
    partners: dict[int, list[RankRecord]] = field(default_factory=dict)
    waiting: dict[Route, None] = field(default_factory=dict)
    busy: bool = False
    paused: bool = False
    setback: Failure | None = None


class Routing(Routes):
    def __init__(
        self,
        reactor: Reactor,
        node: Node,
        receiver: Receiver,
        client: BootstrapClient,
        link_to: Callable[..., PrefillLink],
    ) -> None:
        super().__init__(receiver, DecodeIO(reactor, node, client), link_to)
