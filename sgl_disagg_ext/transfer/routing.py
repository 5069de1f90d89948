"""Takes a request from the prefill address that it names to open links with the right ranks.

Topologies are fetched on helper threads and kept until one of their ranks is lost.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from sgl_disagg_ext.bootstrap.client import BootstrapClient, Unavailable
from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.protocol.incoming import Incoming, PrefillLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.topology import RankRecord, Topology
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import Reactor

logger = logging.getLogger(__name__)

# In place of a DP rank: find it as prefill's load balancing requires, or pick one by the room.
FIND_DP_RANK = -1
ANY_DP_RANK = -2

MAX_PREFILLS = 4096
MAX_LOOKUPS = 256
_REQUERY_SECONDS = 0.01


@dataclass(eq=False)
class Route:
    """A request's way to its prefill. The scheduler may read it once the request has its links."""

    incoming: Incoming
    address: str
    dp_rank: int
    topology: Topology | None = None
    patience: float = 0.0
    give_up: float = 0.0


@dataclass
class Prefill:
    topology: Topology | None = None
    partners: dict[int, list[RankRecord]] = field(default_factory=dict)
    waiting: dict[Route, None] = field(default_factory=dict)
    busy: bool = False
    # After a setback nothing is tried until the next tick.
    paused: bool = False
    setback: Failure | None = None


class Routing:
    def __init__(
        self,
        reactor: Reactor,
        node: Node,
        receiver: Receiver,
        client: BootstrapClient,
        link_to: Callable[..., PrefillLink],
    ) -> None:
        self._reactor = reactor
        self._node = node
        self._receiver = receiver
        self._client = client
        self._link_to = link_to
        self._prefills: dict[str, Prefill] = {}
        self._lookups = 0

    def add(self, route: Route) -> None:
        if route.incoming.ended:
            return
        if route.address not in self._prefills and len(self._prefills) >= MAX_PREFILLS:
            why = failure("rejected", f"{MAX_PREFILLS} prefill addresses are already in use")
            self._receiver.fail(route.incoming, why)
            return
        limits, now = self._node.limits, self._reactor.now
        route.patience, route.give_up = now + limits.peer_timeout, now + limits.waiting_timeout
        self._prefills.setdefault(route.address, Prefill()).waiting[route] = None
        self._proceed(route.address)

    def link_opened(self) -> None:
        for address in list(self._prefills):
            self._proceed(address)

    def link_lost(self, link: PrefillLink, why: Failure) -> None:
        for address, prefill in self._prefills.items():
            if prefill.topology is not None and link.rank in prefill.topology.ranks:
                prefill.topology, prefill.partners = None, {}
                final = not link.slot_bytes and why.cause not in ("unreachable", "peer_lost")
                self._set_back(address, failure(why.cause, why.detail, link.name), final)

    def tick(self) -> None:
        now = self._reactor.now
        for address, prefill in list(self._prefills.items()):
            for route in prefill.waiting:
                if now >= min(route.patience, route.give_up):
                    self._receiver.fail(
                        route.incoming, self._lateness(route), f"prefill at {address}"
                    )
            prefill.paused = False
            self._proceed(address)
            if not (prefill.waiting or prefill.busy or prefill.topology):
                del self._prefills[address]

    def _lateness(self, route: Route) -> Failure:
        limits = self._node.limits
        if route.patience > self._reactor.now and route.dp_rank < 0:
            return failure(
                "timeout", f"no DP rank took the request in {limits.waiting_timeout:g} s"
            )
        silence = failure("unreachable", f"no answer within {limits.peer_timeout:g} s")
        return self._prefills[route.address].setback or silence

    def _proceed(self, address: str) -> None:
        prefill = self._prefills[address]
        for route in list(prefill.waiting):
            if route.incoming.ended or (not prefill.paused and self._connect(prefill, route)):
                del prefill.waiting[route]
        if not prefill.waiting or prefill.busy or prefill.paused or self._lookups >= MAX_LOOKUPS:
            return
        if prefill.topology is None:
            self._look_up(address, partial(self._fetch, address), self._learn_topology)
        elif rooms := [route.incoming.room for route in prefill.waiting if route.dp_rank < 0]:
            self._look_up(address, partial(self._query, address, rooms), self._learn_dp_ranks)

    def _connect(self, prefill: Prefill, route: Route) -> bool:
        """True if the request no longer waits."""
        topology = prefill.topology
        if topology is None:
            return False
        if route.dp_rank < 0:
            derivable = topology.dp_size == 1 or topology.serving.follows_room
            if not derivable and route.dp_rank == FIND_DP_RANK:
                return False
            route.dp_rank = route.incoming.room % topology.dp_size
        try:
            if route.dp_rank not in prefill.partners:
                prefill.partners[route.dp_rank] = topology.partners(self._node.shard, route.dp_rank)
        except LayoutError as error:
            self._receiver.fail(route.incoming, failure("mismatch", error), route.address)
            return True
        links = [
            self._link_to(rank, topology.shard(rank)) for rank in prefill.partners[route.dp_rank]
        ]
        if not all(link.is_open for link in links):
            return False
        route.topology, prefill.setback = topology, None
        self._receiver.open(route.incoming, links)
        return True

    def _look_up(
        self, address: str, work: Callable[[], object], learn: Callable[..., None]
    ) -> None:
        prefill = self._prefills[address]
        prefill.busy = True
        self._lookups += 1

        def conclude(result: object) -> None:
            prefill.busy = False
            self._lookups -= 1
            if isinstance(result, Exception):
                final = not isinstance(result, Unavailable)
                why = failure(
                    "mismatch" if final else "unreachable", result, f"prefill at {address}"
                )
                self._set_back(address, why, final)
            else:
                learn(prefill, result)
            self._proceed(address)

        self._reactor.in_background(work, conclude)

    def _fetch(self, address: str) -> Topology:
        topology = self._client.topology(address)
        topology.check(self._node.shard)
        if self._node.shard.layout.has_draft() and not topology.layouts[-1].has_draft():
            logger.warning(
                "Prefill at %s runs no draft model, so the draft starts without the prompt's KV "
                "and fewer of its tokens are accepted.",
                address,
            )
        return topology

    def _query(self, address: str, rooms: list[int]) -> dict[int, int]:
        ranks = self._client.query_dp_ranks(address, rooms)
        if not ranks:
            time.sleep(_REQUERY_SECONDS)
        return ranks

    def _learn_topology(self, prefill: Prefill, topology: Topology) -> None:
        prefill.topology, prefill.partners = topology, {}

    def _learn_dp_ranks(self, prefill: Prefill, ranks: dict[int, int]) -> None:
        for route in prefill.waiting:
            if route.dp_rank < 0:
                route.dp_rank = ranks.get(route.incoming.room, route.dp_rank)
                route.patience = self._reactor.now + self._node.limits.peer_timeout

    def _set_back(self, address: str, why: Failure, final: bool) -> None:
        prefill = self._prefills[address]
        prefill.setback, prefill.paused = why, bool(prefill.waiting)
        if final:
            for route in prefill.waiting:
                self._receiver.fail(route.incoming, why)
