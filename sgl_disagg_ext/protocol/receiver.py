"""Decode's state machine. Nothing is written to this rank that it has not granted."""

import itertools
from collections.abc import Sequence, Set
from typing import Protocol

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.chunks import PathRule
from sgl_disagg_ext.layout.geometry import KV, Shard
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import as_indices, check_rows, paged_rows
from sgl_disagg_ext.layout.staircase import in_layer_order
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.expectations import accept_ahead, accept_offer, includes, trim_to_offer
from sgl_disagg_ext.protocol.facts import require_same
from sgl_disagg_ext.protocol.granting import Granting
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, PrefillLink, PrefillMember
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS, WRITE_ATTEMPTS, Limits
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.withheld import Hold, Withheld

_ALWAYS_PACK = PathRule(float("inf"))
_NEARLY_ALL = 0.9


class ReceiverIO(Protocol):
    def land(self, arrival: Arrival) -> None:
        """Scatter it if it has a slot, digest the pool if the link asks, then call `landed`."""

    def store_aux(self, incoming: Incoming) -> bool | None:
        """Write the aux row. True if that goes on in the background, until `stored_aux`."""

    def start_fence(self, hold: Hold) -> None:
        """Call `withheld.release` once nothing that the drained sender sent can still land."""


class Receiver(Machine[PrefillLink]):
    """The caller sets `now`, feeds in events, and then calls `grant` and `send_unsent`."""

    def __init__(
        self,
        shard: Shard,
        targets: AddressMap,
        staging: m.Staging,
        limits: Limits,
        observer: Observer,
        io: ReceiverIO,
    ) -> None:
        super().__init__(shard, targets, staging, limits, observer)
        self.withheld = Withheld(self.slots, io.start_fence)
        self.rooms: dict[Incoming, None] = {}
        self._io = io
        # The latest offer ahead of each member that still has chunks waiting for a grant.
        self._put_off: dict[PrefillMember, m.Ahead] = {}
        self._numbers = itertools.count()
        # Whether a request has joined or left the line for early grants since the last look.
        self._line_has_moved = False
        self._granting = Granting(self, self.withheld, self._numbers)

    def open_link(self, link: PrefillLink, welcome: m.Welcome) -> None:
        link.on("probe_found")
        link.slot_bytes = min(welcome.slot_bytes, self.staging.slot_bytes)
        link.checksum = welcome.checksum or self.limits.checksum
        link.ahead_tokens = welcome.ahead_tokens
        if link.ahead_tokens:
            link.plan = in_layer_order(link.plan, link.source.layout)
        own_bytes = self.slots.chunk_slots(link.siblings) * self.staging.slot_bytes
        link.packed_bytes = min(self.limits.chunks.packed_bytes, own_bytes, welcome.packed_bytes)
        link.direct_bytes = self.limits.chunks.direct_bytes
        for hold in self.withheld.awaiting_sender():
            if hold.link.epoch == link.epoch:
                self.send(link, m.Flush(hold.link.id))

    def lose_link(self, link: PrefillLink, why: Failure) -> None:
        if link.closed:
            return
        link.on("lose")
        self.unsent.pop(link, None)
        self._granting.busy.pop(link, None)
        for member in list(link.members.values()):
            self.fail(member.incoming, why, link.name)
        self.withheld.add(link, [a for a in link.arrivals.values() if a.state == "granted"])
        link.arrivals.clear()
        link.turns.clear()

    def open(self, incoming: Incoming, links: Sequence[PrefillLink]) -> None:
        incoming.generation = next(self._numbers)
        incoming.members = [PrefillMember(incoming, link) for link in links]
        for member in incoming.members:
            member.link.members[incoming.generation] = member
            self.send(member.link, m.Open(incoming.generation, incoming.room))
        self.rooms[incoming] = None
        incoming.on("open")
        incoming.met_peer = True
        incoming.timeline.enter("wait_pages", self.now)

    def request(
        self, incoming: Incoming, pages: ArrayLike, states: Sequence[ArrayLike | None], prefix: int
    ) -> None:
        """`pages` are to hold the tokens after the first `prefix`."""
        if incoming.ended:
            return
        layout, indices = self.shard.layout, as_indices(pages)
        try:
            if prefix % layout.page_size:
                raise ProtocolError(f"a prefix of {prefix} tokens does not end on a page")
            first_page = prefix // layout.page_size
            rows = paged_rows(layout.streams[0], layout.page_size, indices, first_page)
            check_rows(KV, rows.rows, self.pools.capacity[KV])
            incoming.rows, incoming.states = {KV: rows}, states
            if incoming.length is not None:
                incoming.locate_states(layout, self.pools, incoming.length)
        except ProtocolError as error:
            self.fail(incoming, failure("internal", error))
            return
        incoming.prefix, incoming.pages = prefix, len(indices)
        incoming.deadline = self.now + self.limits.waiting_timeout
        incoming.on("request")
        incoming.timeline.enter("compute", self.now)
        for member in incoming.members:
            self.send(member.link, m.Request(incoming.generation, prefix, dict(incoming.facts)))
            self._granting.in_line[member] = None
        self._line_has_moved = True

    def fail(self, incoming: Incoming, why: Failure, peer: str = "") -> None:
        if not incoming.ended:
            incoming.fail(why, peer)
            self._retire(incoming, m.Fail(incoming.generation, why))

    def handle(self, link: PrefillLink, message: m.Message) -> None:
        """Raises ProtocolError if the link can no longer be trusted."""
        match message:
            case m.Refuse(why, replaced):
                self.lose_link(link, why)
                if replaced:
                    self.withheld.sender_drained(link.epoch)
            case m.Flushed(earlier):
                self.withheld.sender_drained(link.epoch, earlier)
            case m.Written():
                self._hear_written(link, message)
            case m.Matched() | m.Ahead() | m.Ready() | m.Fail():
                if (member := link.members.get(message.generation)) is not None:
                    self._hear(member, message)
            case m.Ping():
                pass
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of place on an open link")

    def grant(self) -> None:
        """Grant the offered chunks that there is room for, and then what can be granted early."""
        self._granting.grant()
        while due := [member for member in self._put_off if not member.queue]:
            for member in due:
                self._accept(member, self._put_off.pop(member))
            self._granting.grant()
        # Without staging, the only way to expose fewer pages is to wait for each offer.
        if self._line_has_moved and (self.slots.count or not self.over_withhold_limit):
            self._line_has_moved = False
            self._granting.grant_early(self._rule)

    def landed(self, arrival: Arrival, digests: bytes = b"") -> None:
        member = arrival.member
        incoming, link = member.incoming, member.link
        arrival.on("land")
        link.arrivals.pop(arrival.number, None)
        incoming.forget_writers(arrival)
        if arrival.slot is not None:
            self.slots.give_back(arrival.slot, arrival.slots)
        if incoming.ended:
            return
        if arrival.void:
            self._discard(arrival)
            return
        if link.checksum and digests != arrival.source_digests:
            self._retry(arrival, failure("checksum", self._describe_damage(arrival, digests)))
            return
        size = arrival.chunk.size(arrival.band)
        incoming.bytes += size
        self.observer.moved(arrival.chunk.direct, size)
        self._finish_if_complete(incoming)

    def stored_aux(self, incoming: Incoming) -> None:
        if incoming.state == "draining_aux":
            incoming.on("drain")
        elif not incoming.ended:
            incoming.succeed(self.now)
            self._retire(incoming, m.Done(incoming.generation))

    def tick(self) -> None:
        self._end_those_that_cannot_get_memory()
        for incoming in [room for room in self.rooms if room.deadline <= self.now]:
            late = min(incoming.members, key=lambda member: member.state == "offered")
            detail = (
                f"prefill is alive, but {incoming.bytes} bytes of the request arrived within "
                f"{self.limits.waiting_timeout:g} s (SGLANG_DISAGGREGATION_WAITING_TIMEOUT)"
            )
            self.fail(incoming, failure("timeout", detail), late.link.name)
        starved = filter(self.withheld.starves, self._granting.busy)
        for member in [member for link in starved for member in link.turns]:
            if not all(chunk.direct for chunk, _ in member.queue):
                detail = (
                    f"{self.withheld.slots} of {self.slots.count} staging slots are withheld "
                    "because a prefill's failed writes may still land in them"
                )
                self.fail(member.incoming, failure("no_slots", detail), member.link.name)

    @property
    def over_withhold_limit(self) -> bool:
        return self.withheld.rows > self.limits.withhold_limit * self.pools.capacity[KV]

    @property
    def withheld_tokens(self) -> int:
        return self.withheld.rows * self.shard.layout.streams[0].row_tokens

    def complaint(self, linked_servers: Set[str] = frozenset()) -> str | None:
        """Why this rank is unhealthy, if it is. It is not while it can serve another prefill."""
        withheld, slots = self.withheld, self.slots.count
        exhausted = (
            0 < slots == withheld.slots
            or len(withheld.requests) >= self.limits.most_requests
            or withheld.rows > _NEARLY_ALL * self.pools.capacity[KV]
        )
        strained = self.over_withhold_limit or withheld.slots > slots // 2
        serves_others = linked_servers - {hold.link.server for hold in withheld.holds}
        return self._describe_withheld() if exhausted or (strained and not serves_others) else None

    def _describe_withheld(self) -> str:
        senders = ", ".join(sorted({hold.link.name for hold in self.withheld.holds}))
        return (
            f"{self.withheld_tokens} KV tokens, the request and Mamba slots of "
            f"{len(self.withheld.requests)} requests, and {self.withheld.slots} staging slots are "
            f"withheld because {senders} may still write to them. "
            "Resume or kill it, or restart this server."
        )

    @property
    def _rule(self) -> PathRule:
        return _ALWAYS_PACK if self.slots.count and self.over_withhold_limit else self.limits.rule

    def _end_those_that_cannot_get_memory(self) -> None:
        """SGLang keeps a request waiting for memory, and cannot know that this is withheld."""
        requests, tokens = len(self.withheld.requests), self.withheld_tokens
        pool = self.pools.capacity[KV] * self.shard.layout.streams[0].row_tokens
        for incoming in [room for room in self.rooms if room.state == "opened"]:
            too_long = tokens and (incoming.length or 0) > pool - tokens
            if requests < self.limits.most_requests and not too_long:
                incoming.deadline = float("inf")
                continue
            incoming.deadline = min(incoming.deadline, self.now + GRACE_SECONDS)
            if incoming.deadline <= self.now:
                self.fail(incoming, failure("no_slots", self._describe_withheld()))

    def _hear(self, member: PrefillMember, message: m.Matched | m.Ahead | m.Ready | m.Fail) -> None:
        incoming, link = member.incoming, member.link
        if isinstance(message, m.Fail):
            del link.members[incoming.generation]
            self.fail(incoming, message.failure, link.name)
        elif incoming.state not in ("receiving", "storing_aux"):
            raise ProtocolError(f"{type(message).__name__} came before the request")
        elif isinstance(message, m.Matched):
            member.on("match")
            if all(other.state != "opened" for other in incoming.members):
                for first in (x for x in incoming.members if x.link.source.position.pp_rank == 0):
                    self.send(first.link, m.Go(incoming.generation))
        else:
            self._hear_offer(member, message)

    def _hear_offer(self, member: PrefillMember, offer: m.Ahead | m.Ready) -> None:
        """While a link lags behind the model, its steps merge. So they stay few and large."""
        incoming = member.incoming
        if incoming.started is None:
            incoming.started = self.now
        incoming.timeline.offers.append(self.now)
        self._granting.in_line.pop(member, None)
        earlier = self._put_off.pop(member, None)
        if earlier is not None and not includes(offer, earlier):
            self._accept(member, earlier)
        if isinstance(offer, m.Ahead) and member.queue:
            self._put_off[member] = offer
        else:
            self._accept(member, offer)

    def _accept(self, member: PrefillMember, offer: m.Ahead | m.Ready) -> None:
        incoming, own = member.incoming, (self.shard.layout, self.pools, self._rule)
        if incoming.ended:
            return
        try:
            if isinstance(offer, m.Ahead):
                chunks = accept_ahead(member, offer, *own)
            else:
                if offer.tokens is not None:
                    require_same(offer.facts, self.limits.about.weights())
                chunks = accept_offer(member, offer, *own)
        except (LayoutError, ProtocolError) as error:
            why = failure("mismatch" if isinstance(error, LayoutError) else "protocol", error)
            self.fail(incoming, why, member.link.name)
            return
        if all(other.state == "offered" for other in incoming.members):
            incoming.timeline.enter(None, self.now)
        self._granting.enqueue(member, chunks, failures=0)
        self._finish_if_complete(incoming)

    def _hear_written(self, link: PrefillLink, written: m.Written) -> None:
        arrival = link.arrivals.get(written.write)
        if arrival is None or arrival.state != "granted":
            raise ProtocolError(f"write {written.write} was not granted")
        incoming = arrival.member.incoming
        # An early grant covers whole pages, so it is cut to the prompt if it will be used again.
        retried = written.outcome == "failed" and arrival.slot is not None
        wanted = written.outcome == "done" or retried
        if arrival.early and wanted and not incoming.ended:
            trim_to_offer(arrival)
            incoming.started = min(incoming.started or self.now, self.now - written.seconds)
        if written.outcome != "skipped" and not incoming.ended:
            # An early grant has waited through the prefill, so only prefill can time its writes.
            took = min(written.write_seconds or written.seconds, written.seconds)
            arrival.note("wire", self.now - took if arrival.early else arrival.issued, self.now)
        if written.outcome == "failed":
            del link.arrivals[arrival.number]
            self.withheld.add_drained(link, arrival)
            why = failure("write_failed", "a write to this rank failed; see prefill's log")
            if arrival.slot is None:
                # The failed write may land on the pages later, over whatever a retry led to.
                self.fail(incoming, why, link.name)
            elif not incoming.ended and arrival.void:
                self._discard(arrival)
            elif not incoming.ended:
                self._retry(arrival, why)
            return
        if written.outcome == "skipped" and not arrival.void:
            self.fail(incoming, failure("protocol", "a granted chunk was not sent"), link.name)
        arrival.on("answer")
        arrival.source_digests = written.digests
        if incoming.ended or arrival.void or not len(arrival.rows):
            self.landed(arrival)
        else:
            incoming.page_writers.add(arrival)
            self._io.land(arrival)

    def _discard(self, arrival: Arrival) -> None:
        """A withdrawn chunk can no longer reach the pages, so those that replace it may."""
        arrival.member.incoming.expected_bytes -= arrival.chunk.size(arrival.band)
        self._granting.enqueue(arrival.member, [], failures=0)
        self._finish_if_complete(arrival.member.incoming)

    def _retry(self, arrival: Arrival, why: Failure) -> None:
        member = arrival.member
        if arrival.failures + 1 >= WRITE_ATTEMPTS:
            detail = f"{why.detail} ({WRITE_ATTEMPTS} attempts)"
            self.fail(member.incoming, failure(why.cause, detail), member.link.name)
        else:
            self.observer.retried(failure(why.cause, why.detail, member.link.name))
            self._granting.enqueue(member, [arrival.chunk], arrival.failures + 1)

    def _describe_damage(self, arrival: Arrival, digests: bytes) -> str:
        chunk, band, theirs = arrival.chunk, arrival.band, arrival.source_digests
        differing = (i // 8 for i in range(len(digests)) if digests[i : i + 1] != theirs[i : i + 1])
        buffer = band.target.buffer[chunk.first_piece + next(differing, 0)]
        stream = next(s for s in self.shard.layout.streams if s.name == band.stream)
        part, layer = stream.buffers()[buffer]
        return (
            f"{band.stream}/{part.name} of layer {layer}, positions {chunk.start} to {chunk.stop}, "
            "differs between prefill's pool and decode's"
        )

    def _finish_if_complete(self, incoming: Incoming) -> None:
        offered = all(member.state == "offered" for member in incoming.members)
        if offered and incoming.bytes == incoming.expected_bytes and not incoming.page_writers:
            if self._io.store_aux(incoming):
                incoming.on("store_aux")
            else:
                self.stored_aux(incoming)

    def _retire(self, incoming: Incoming, farewell: m.Done | m.Fail) -> None:
        self.rooms.pop(incoming, None)
        self._line_has_moved = bool(self._granting.in_line)
        for member in incoming.members:
            self._granting.in_line.pop(member, None)
            member.queue.clear()
            member.held.clear()
            if member.link.members.pop(incoming.generation, None) is not None:
                self.send(member.link, farewell)
        incoming.members = []
        self.observer.ended(incoming)
