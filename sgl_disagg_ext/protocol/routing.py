"""Takes a request from the prefill address that it names to open links with the right ranks.

A topology is fetched in the background. Each of its DP ranks is kept until a link to it is lost,
and is then fetched again. Its siblings go on meanwhile.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from sgl_disagg_ext.errors import LayoutError, Unavailable
from sgl_disagg_ext.protocol.doors import Asker, Question, Verdicts
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.failures import Cause, Failure, failure
from sgl_disagg_ext.protocol.incoming import Downlink, Incoming
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.lobby import OneSided
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import LinkState
from sgl_disagg_ext.protocol.topology import Sending, Topology

logger = logging.getLogger(__name__)

# In place of a DP rank: find it as prefill's load balancing requires, or pick one by the room.
FIND_DP_RANK = -1
ANY_DP_RANK = -2

MAX_PREFILLS = 4096
MAX_LOOKUPS = 256


class RoutingIO(Protocol):
    """The look-ups block, so they are only called through `in_background`."""

    def in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """`then` later gets what `work` returns, or the exception that it raises."""

    def topology(self, address: str) -> Topology: ...

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]: ...

    def ask_doors(self, address: str, question: Question) -> Verdicts: ...


@dataclass(eq=False)
class Route:
    """A request's way to its prefill. The scheduler may read it once the request has its links."""

    incoming: Incoming
    address: str
    dp_rank: int
    topology: Topology | None = None
    began: float = 0.0


@dataclass(eq=False)
class Prefill:
    address: str
    topology: Topology | None = None
    # For each DP rank that is in use: the ranks to link to.
    partners: dict[int, list[Sending]] = field(default_factory=dict)
    # By DP rank. Those under FIND_DP_RANK wait for the topology, or for a DP rank to take them.
    waiting: dict[int, dict[Route, None]] = field(default_factory=dict)
    # For each DP rank that cannot be reached: why. It is tried again with the next topology.
    errors: dict[int, Failure] = field(default_factory=dict)
    is_looking_up: bool = False
    # Since the last tick: its topology was asked for; a query was answered; a look-up has failed.
    was_fetched: bool = False
    has_answered: bool = False
    is_paused: bool = False
    asker: Asker = field(default_factory=Asker)


class Routes:
    def __init__(
        self, receiver: Receiver, downlinks: Downlinks, io: RoutingIO, lends: bool = False
    ) -> None:
        self.prefills: dict[str, Prefill] = {}
        self._lends = lends
        self._receiver, self._downlinks, self._io = receiver, downlinks, io
        self._local, self._limits, self._lookups = receiver.local, receiver.local.limits, 0
        # By a rank's epoch: the prefills that have it as a partner. One may have several names.
        self._users: dict[str, dict[Prefill, None]] = {}
        downlinks.on_change = self._link_changed

    def add(self, route: Route) -> None:
        incoming, address = route.incoming, route.address
        if incoming.ended:
            return
        incoming.peer, route.began = address, self._local.now
        incoming.timeline.enter("wait_peer", route.began)
        if address not in self.prefills and len(self.prefills) >= MAX_PREFILLS:
            why = failure("rejected", f"{MAX_PREFILLS} prefill addresses are already in use")
            self._receiver.end(incoming, why)
            return
        prefill = self.prefills.get(address) or self.prefills.setdefault(address, Prefill(address))
        self._receiver.rooms[incoming] = None
        self._await_answer(route)
        self._place(prefill, route)
        self._look_up(prefill)

    def tick(self) -> None:
        for prefill in list(self.prefills.values()):
            prefill.is_paused = prefill.was_fetched = prefill.has_answered = False
            prefill.waiting = {
                dp_rank: left
                for dp_rank, routes in prefill.waiting.items()
                if (left := {route: None for route in routes if not route.incoming.ended})
            }
            self._look_up(prefill)
            if not (prefill.waiting or prefill.partners or prefill.is_looking_up):
                del self.prefills[prefill.address]

    def linked(self) -> Iterator[tuple[str, int]]:
        """The address and DP rank of each prefill that can take a request at once."""
        epochs = {link.epoch for link in self._downlinks.open()}
        for prefill in self.prefills.values():
            for dp_rank, partners in prefill.partners.items():
                if all(partner.epoch in epochs for partner in partners):
                    yield prefill.address, dp_rank

    def _await_answer(self, route: Route) -> None:
        """The heartbeat settings say how long prefill may be silent."""
        silence = self._local.now + self._limits.peer_timeout
        untaken = route.began + self._limits.waiting_timeout
        if route.topology is not None and untaken <= silence:
            route.incoming.set_deadline(untaken, partial(self._never_taken, route.address))
        else:
            route.incoming.set_deadline(silence, partial(self._never_answered, route.address))

    def _never_taken(self, address: str) -> Failure:
        detail = f"no DP rank took the request in {self._limits.waiting_timeout:g} s"
        return failure("timeout", detail, f"prefill at {address}")

    def _never_answered(self, address: str) -> Failure:
        detail = f"no answer within {self._limits.peer_timeout:.0f} s"
        return failure("unreachable", detail, f"prefill at {address}")

    def _place(self, prefill: Prefill, route: Route) -> None:
        route.topology = topology = prefill.topology
        if topology is not None and route.dp_rank < 0:
            is_derivable = topology.dp_size == 1 or topology.serving.follows_room
            if is_derivable or route.dp_rank == ANY_DP_RANK:
                route.dp_rank = route.incoming.room % topology.dp_size
        dp_rank = FIND_DP_RANK if topology is None else route.dp_rank
        prefill.waiting.setdefault(dp_rank, {})[route] = None
        if dp_rank in prefill.errors:
            self._blame(route, prefill.errors[dp_rank])
        elif dp_rank >= 0:
            self._connect(prefill, dp_rank)

    def _connect(self, prefill: Prefill, dp_rank: int) -> None:
        if prefill.topology is None or dp_rank not in prefill.waiting:
            return
        if dp_rank not in prefill.partners:
            try:
                partners = prefill.topology.partners(self._local.shard, dp_rank)
            except LayoutError as error:
                for route in prefill.waiting.pop(dp_rank):
                    self._receiver.end(route.incoming, failure("mismatch", error), route.address)
                return
            if not partners:
                detail = f"DP rank {dp_rank} has not renewed its lease; it may be frozen or dead"
                why = failure("unreachable", detail, f"prefill at {prefill.address}")
                self._note_error(prefill, dp_rank, why, final=False)
                return
            prefill.partners[dp_rank] = partners
            for partner in partners:
                self._users.setdefault(partner.epoch, {})[prefill] = None
        links = [self._downlinks.link_to(partner) for partner in prefill.partners[dp_rank]]
        if all(link.is_open for link in links):
            for route in prefill.waiting.pop(dp_rank):
                if not route.incoming.ended:
                    self._receiver.open(route.incoming, links)

    def _link_changed(self, link: Downlink, why: Failure | None) -> None:
        dp_rank = link.peer.shard.position.dp_rank
        for prefill in (
            self._users.get(link.epoch, {}) if why is None else self._users.pop(link.epoch, {})
        ):
            if link.peer not in prefill.partners.get(dp_rank, ()):
                continue
            if why is None:
                self._connect(prefill, dp_rank)
                continue
            del prefill.partners[dp_rank]
            final = link.state is not LinkState.LOST and why.cause not in (
                "unreachable",
                "peer_lost",
            )
            self._note_error(prefill, dp_rank, failure(why.cause, why.detail, link.name), final)
            if not prefill.partners:
                # The server may have restarted, and with another number of DP ranks.
                prefill.topology = None

    def _note_error(self, prefill: Prefill, dp_rank: int, why: Failure, final: bool) -> None:
        if not final:
            prefill.errors[dp_rank] = why
        for route in prefill.waiting.get(dp_rank, ()):
            if final:
                self._receiver.end(route.incoming, why)
            else:
                self._blame(route, why)

    def _blame(self, route: Route, why: Failure) -> None:
        """After an error, a request fails sooner than the heartbeat settings would say."""
        patience = min(self._limits.peer_timeout, GRACE_SECONDS)
        route.incoming.shorten_deadline(route.began + patience, lambda: why)

    def _look_up(self, prefill: Prefill) -> None:
        if prefill.is_looking_up or prefill.is_paused or self._lookups >= MAX_LOOKUPS:
            return
        address, undecided = prefill.address, prefill.waiting.get(FIND_DP_RANK, {})
        has_errors = any(dp_rank in prefill.errors for dp_rank in prefill.waiting)
        halves = (OneSided(x.incoming.room, True, x.began, x.began) for x in undecided)
        work: Callable[[], Any]
        then: Callable[[Prefill, Any], None]
        is_awaited = any(prefill.waiting.values())
        if is_awaited and (prefill.topology is None or has_errors) and not prefill.was_fetched:
            prefill.was_fetched = True
            work, then = partial(self._fetch, address), self._learn_topology
        elif prefill.topology is None:
            return
        elif question := prefill.asker.question(halves, self._local.now):
            work, then = partial(self._io.ask_doors, address, question), self._learn_verdicts
        elif undecided:
            rooms = [route.incoming.room for route in undecided]
            work, then = partial(self._io.query_dp_ranks, address, rooms), self._learn_dp_ranks
        else:
            return
        prefill.is_looking_up, self._lookups = True, self._lookups + 1
        self._io.in_background(work, partial(self._looked_up, prefill, then))

    def _looked_up(
        self, prefill: Prefill, then: Callable[[Prefill, Any], None], result: Any
    ) -> None:
        prefill.is_looking_up, self._lookups = False, self._lookups - 1
        if isinstance(result, Exception):
            prefill.is_paused = True
            passing, kind = isinstance(result, Unavailable), getattr(result, "cause", "")
            cause: Cause = "rejected" if kind == "forbidden" else "mismatch"
            why = failure(
                "unreachable" if passing else cause, result, f"prefill at {prefill.address}"
            )
            for dp_rank in prefill.waiting.keys() - prefill.partners.keys():
                # A server whose port is closed did not get the request either.
                self._note_error(prefill, dp_rank, why, final=not passing or kind == "closed")
        else:
            prefill.errors.pop(FIND_DP_RANK, None)
            then(prefill, result)
        self._look_up(prefill)

    def _fetch(self, address: str) -> Topology:
        topology, own = self._io.topology(address), self._local.shard
        topology.check(own)
        if own.layout.has_draft() and not topology.layouts[-1].has_draft():
            logger.warning(
                "Prefill at %s runs no draft model, so the draft starts without the prompt's KV "
                "and fewer of its tokens are accepted.",
                address,
            )
        if self._lends and not topology.serving.pulls:
            logger.warning("Prefill at %s has no SGL_DISAGG_REUSE, so it pulls nothing.", address)
        return topology

    def _learn_topology(self, prefill: Prefill, topology: Topology) -> None:
        if prefill.topology is None or prefill.topology.instance != topology.instance:
            prefill.partners.clear()
        waiting, prefill.topology, prefill.waiting, prefill.errors = (
            prefill.waiting,
            topology,
            {},
            {},
        )
        for route in (route for routes in waiting.values() for route in routes):
            self._place(prefill, route)

    def _learn_dp_ranks(self, prefill: Prefill, found: dict[int, int]) -> None:
        undecided, is_news = prefill.waiting.get(FIND_DP_RANK, {}), not prefill.has_answered
        prefill.has_answered = True
        for route in [x for x in undecided if is_news or x.incoming.room in found]:
            if not route.incoming.ended:
                self._await_answer(route)
            if route.incoming.room in found:
                del undecided[route]
                route.dp_rank = found[route.incoming.room] if route.dp_rank < 0 else route.dp_rank
                self._place(prefill, route)

    def _learn_verdicts(self, prefill: Prefill, verdicts: Verdicts) -> None:
        by_room = {each.missing.room: each.failure for each in verdicts}
        for route in prefill.waiting.get(FIND_DP_RANK, ()):
            if route.incoming.room in by_room:
                self._receiver.end(route.incoming, by_room[route.incoming.room])
