"""Takes a request from the prefill address that it names to open links with the right ranks.

A topology is fetched in the background, and kept until one of its ranks is lost.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from sgl_disagg_ext.errors import LayoutError, Unavailable
from sgl_disagg_ext.protocol.incoming import Incoming, PrefillLink
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Cause, Failure, failure
from sgl_disagg_ext.protocol.topology import RankRecord, Topology

logger = logging.getLogger(__name__)

# In place of a DP rank: find it as prefill's load balancing requires, or pick one by the room.
FIND_DP_RANK = -1
ANY_DP_RANK = -2

MAX_PREFILLS = 4096
MAX_LOOKUPS = 256


class RoutingIO(Protocol):
    """The two look-ups block, so they are only called through `in_background`."""

    def in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """`then` later gets what `work` returns, or the exception that it raises."""

    def topology(self, address: str) -> Topology: ...

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]: ...


@dataclass(eq=False)
class Route:
    """A request's way to its prefill. The scheduler may read it once the request has its links."""

    incoming: Incoming
    address: str
    dp_rank: int
    topology: Topology | None = None
    # Two deadlines: for an answer from prefill, and for a DP rank to take the request.
    patience: float = 0.0
    give_up: float = 0.0


@dataclass
class PrefillServer:
    topology: Topology | None = None
    # Of that topology: the ranks to link to, for each DP rank that has been asked for.
    partners: dict[int, list[RankRecord]] = field(default_factory=dict)
    waiting: dict[Route, None] = field(default_factory=dict)
    # What last went wrong, which becomes the cause if a waiting request runs out of time.
    setback: Failure | None = None


class Routes:
    def __init__(
        self, receiver: Receiver, io: RoutingIO, link_to: Callable[..., PrefillLink]
    ) -> None:
        self.prefills: dict[str, PrefillServer] = {}
        self._receiver = receiver
        self._limits = receiver.limits
        self._io = io
        self._link_to = link_to
        # The addresses with a look-up under way, and those that are left alone until the next tick.
        self._asked: set[str] = set()
        self._paused: set[str] = set()

    def add(self, route: Route) -> None:
        if route.incoming.ended:
            return
        route.incoming.peer = route.address
        route.incoming.timeline.enter("wait_peer", self._receiver.now)
        if route.address not in self.prefills and len(self.prefills) >= MAX_PREFILLS:
            why = failure("rejected", f"{MAX_PREFILLS} prefill addresses are already in use")
            self._receiver.fail(route.incoming, why)
            return
        limits, now = self._limits, self._receiver.now
        route.patience, route.give_up = now + limits.peer_timeout, now + limits.waiting_timeout
        self.prefills.setdefault(route.address, PrefillServer()).waiting[route] = None
        self._proceed(route.address)

    def link_opened(self) -> None:
        for address in list(self.prefills):
            self._proceed(address)

    def link_lost(self, link: PrefillLink, why: Failure) -> None:
        for address, prefill in self.prefills.items():
            if prefill.topology is not None and link.rank in prefill.topology.ranks:
                prefill.topology = None
                final = link.state != "lost" and why.cause not in ("unreachable", "peer_lost")
                self._set_back(address, failure(why.cause, why.detail, link.name), final)

    def tick(self) -> None:
        self._paused.clear()
        for address, prefill in list(self.prefills.items()):
            for route in prefill.waiting:
                if why := self._lateness(prefill, route):
                    self._receiver.fail(route.incoming, why, f"prefill at {address}")
            self._proceed(address)
            if not (prefill.waiting or prefill.topology or address in self._asked):
                del self.prefills[address]

    def _lateness(self, prefill: PrefillServer, route: Route) -> Failure | None:
        limits, now = self._limits, self._receiver.now
        # The heartbeat settings are patience with silence. A setback is more than silence.
        waited = now - (route.patience - limits.peer_timeout)
        if prefill.setback and waited >= min(limits.peer_timeout, GRACE_SECONDS):
            return prefill.setback
        if now < min(route.patience, route.give_up):
            return None
        if now < route.patience and route.dp_rank < 0 and prefill.topology is not None:
            detail = f"no DP rank took the request in {limits.waiting_timeout:g} s"
            return failure("timeout", detail)
        return prefill.setback or failure("unreachable", f"no answer within {waited:.0f} s")

    def _proceed(self, address: str) -> None:
        prefill, paused = self.prefills[address], address in self._paused
        for route in list(prefill.waiting):
            if route.incoming.ended or (not paused and self._connect(prefill, route)):
                del prefill.waiting[route]
        busy = address in self._asked or len(self._asked) >= MAX_LOOKUPS
        if busy or paused or not prefill.waiting:
            return
        if prefill.topology is None:
            self._look_up(address, partial(self._fetch, address))
        elif rooms := [route.incoming.room for route in prefill.waiting if route.dp_rank < 0]:
            self._look_up(address, partial(self._io.query_dp_ranks, address, rooms))

    def _connect(self, prefill: PrefillServer, route: Route) -> bool:
        """True if the request no longer waits."""
        topology, own = prefill.topology, self._receiver.shard
        if topology is None:
            return False
        if route.dp_rank < 0:
            derivable = topology.dp_size == 1 or topology.serving.follows_room
            if not derivable and route.dp_rank == FIND_DP_RANK:
                return False
            route.dp_rank = route.incoming.room % topology.dp_size
        try:
            if route.dp_rank not in prefill.partners:
                prefill.partners[route.dp_rank] = topology.partners(own, route.dp_rank)
        except LayoutError as error:
            self._receiver.fail(route.incoming, failure("mismatch", error), route.address)
            return True
        ranks = prefill.partners[route.dp_rank]
        links = [self._link_to(rank, topology.shard(rank)) for rank in ranks]
        for link in links:
            link.server = topology.instance
        if not all(link.is_open for link in links):
            return False
        route.topology, prefill.setback = topology, None
        self._receiver.open(route.incoming, links)
        return True

    def _look_up(self, address: str, work: Callable[[], Topology | dict[int, int]]) -> None:
        self._asked.add(address)
        self._io.in_background(work, partial(self._learn, address))

    def _fetch(self, address: str) -> Topology:
        topology, own = self._io.topology(address), self._receiver.shard
        topology.check(own)
        if own.layout.has_draft() and not topology.layouts[-1].has_draft():
            logger.warning(
                "Prefill at %s runs no draft model, so the draft starts without the prompt's KV "
                "and fewer of its tokens are accepted.",
                address,
            )
        return topology

    def _learn(self, address: str, result: Topology | dict[int, int] | Exception) -> None:
        self._asked.remove(address)
        prefill = self.prefills[address]
        if isinstance(result, Exception):
            passing, kind = isinstance(result, Unavailable), getattr(result, "cause", "")
            cause: Cause = "rejected" if kind == "forbidden" else "mismatch"
            why = failure("unreachable" if passing else cause, result, f"prefill at {address}")
            # A server whose port is closed did not get the request either.
            self._set_back(address, why, final=not passing or kind == "closed")
        elif isinstance(result, Topology):
            prefill.topology, prefill.partners = result, {}
        else:
            for route in prefill.waiting:
                if route.dp_rank < 0:
                    route.dp_rank = result.get(route.incoming.room, route.dp_rank)
                    route.patience = self._receiver.now + self._limits.peer_timeout
        self._proceed(address)

    def _set_back(self, address: str, why: Failure, final: bool) -> None:
        prefill = self.prefills[address]
        prefill.setback = why
        if prefill.waiting:
            self._paused.add(address)
        for route in prefill.waiting if final else ():
            self._receiver.fail(route.incoming, why)
