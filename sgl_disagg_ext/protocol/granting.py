"""Decides which chunks decode grants and when, and gives each its slots or its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from sgl_disagg_ext.layout.chunks import (
    CHUNKS_IN_FLIGHT,
    MAX_GRANT_ROWS,
    Chunk,
    PathRule,
    packed_chunks,
)
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.layout.stripes import EVERY_ROW
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, PrefillLink, PrefillMember
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.withheld import Withheld

# An early grant waits through the whole prefill, and is withheld if that prefill freezes. So only
# a few requests of a link are sure to have one, and together they hold a small part of the slots.
# More may have direct ones, until these pin half of what may be withheld. The rest wait in line.
_EARLY_SLOTS_DIVISOR = 4
_SHARE_OF_WITHHOLD_LIMIT = 0.5


@dataclass(eq=False)
class Granting:
    side: Machine[PrefillLink]
    withheld: Withheld
    numbers: Iterator[int]
    # Links with offered chunks that are queued or in flight, in the order of their turns.
    busy: dict[PrefillLink, None] = field(default_factory=dict)
    _busy_servers: int = 1
    # Members that have had neither early grants nor an offer, oldest first.
    in_line: dict[PrefillMember, None] = field(default_factory=dict)
    _early_packed: list[Arrival] = field(default_factory=list)
    # Requests whose pages an early grant may still expose.
    _pinned: set[Incoming] = field(default_factory=set)

    def enqueue(self, member: PrefillMember, chunks: list[Chunk], failures: int) -> None:
        member.held += ((chunk, failures) for chunk in chunks)
        if not member.held or member.awaits_withdrawn_chunks:
            return
        # Withdrawing chunks can empty a queue whose member still has a turn.
        if not member.queue and not (member.withdrawn and member in member.link.turns):
            member.link.turns.append(member)
        self.busy.setdefault(member.link)
        member.queue += member.held
        member.held.clear()

    def grant(self) -> None:
        """Take the links in turn, and the requests of a link in turn."""
        if not self.busy:
            return
        self.busy = {link: None for link in self.busy if link.turns or link.chunks_in_flight}
        self._busy_servers = max(1, len({link.server for link in self.busy}))
        while ready := [link for link in self.busy if self._can_grant(link)]:
            for link in ready:
                if self._can_grant(link):
                    self._grant_next(link)
                    self.busy[link] = self.busy.pop(link)

    def grant_early(self, rule: PathRule) -> None:
        """Grant what prefill can then write without asking, to as many in line as may have it."""
        self._pinned = {incoming for incoming in self._pinned if incoming.page_writers}
        full: set[PrefillLink] = set()
        for member in list(self.in_line):
            if (link := member.link) in full:
                continue
            waiting = {arrival.member for arrival in link.arrivals.values() if arrival.early}
            is_among_first = len(waiting) < self.side.limits.early_requests
            if is_among_first or self._may_pin(member.incoming):
                self._grant_bands(member, rule, may_pack=is_among_first)
            if is_among_first or member.granted_early:
                del self.in_line[member]
            else:
                full.add(link)

    def _may_pin(self, incoming: Incoming) -> bool:
        limits, pinned = self.side.limits, self._pinned | {incoming}
        share = limits.withhold_limit * _SHARE_OF_WITHHOLD_LIMIT
        rows = sum(len(each.rows[KV].rows) for each in pinned)
        fits_the_pool = rows <= share * self.side.pools.capacity[KV]
        return fits_the_pool and len(pinned) <= share * limits.most_requests

    def _grant_bands(self, member: PrefillMember, rule: PathRule, may_pack: bool) -> None:
        link, incoming, grants_left = member.link, member.incoming, MAX_EARLY_GRANTS
        # A request that is offered layer by layer has its packed chunks granted step by step.
        may_pack &= not 0 < link.ahead_tokens <= incoming.pages * self.side.shard.layout.page_size
        for index, band in enumerate(link.plan):
            if (own := incoming.rows.get(band.stream)) is None or not len(own.rows):
                continue
            whole = Chunk(index, 0, len(band), own.start, own.stop)
            if incoming.goes_direct(band, range(own.start, own.stop), rule):
                chunks = self._early_direct(link, whole)
            else:
                chunks = self._early_packed_chunks(link, whole) if may_pack else []
            if 0 < len(chunks) <= grants_left and self._issue_early(member, chunks):
                member.granted_early.add(index)
                grants_left -= len(chunks)

    def _early_direct(self, link: PrefillLink, whole: Chunk) -> list[Chunk]:
        # Where decode has staging, the wire is slower than its kernels. So smaller grants after
        # the offer, whose digests overlap the wire, are faster than one digest at the end.
        overlaps = link.checksum and self.side.slots.count
        too_large = overlaps and whole.size(link.plan[whole.band]) > link.direct_bytes
        if too_large or whole.stop - whole.start > MAX_GRANT_ROWS:
            return []
        return [replace(whole, direct=True)]

    def _early_packed_chunks(self, link: PrefillLink, whole: Chunk) -> list[Chunk]:
        band = link.plan[whole.band]
        free_bytes = self._slots_for_early_grants(link) * self.side.staging.slot_bytes
        most_rows = min(free_bytes // len(band), link.slot_bytes) // band.length
        # Only the offer says which positions are in a stripe.
        if band.stripe.ranks > 1 or whole.stop - whole.start > most_rows:
            return []
        sizes = link.slot_bytes, link.packed_bytes
        return list(packed_chunks(whole.band, band, whole.start, whole.stop, *sizes))

    def _slots_for_early_grants(self, link: PrefillLink) -> int:
        """A third of a link's allowance is kept for the requests that prefill has finished."""
        self._early_packed = [a for a in self._early_packed if a.number in a.member.link.arrivals]
        in_all = (self.side.slots.count + 1) // _EARLY_SLOTS_DIVISOR
        in_all -= sum(arrival.slots for arrival in self._early_packed)
        own = self._allowance(link) * 2 // 3 - link.slots_held
        return min(in_all, own, self._slots_left(link)) if self._has_a_slot(link) else 0

    def _issue_early(self, member: PrefillMember, chunks: list[Chunk]) -> bool:
        """Grants all of the chunks or none, and says which."""
        if chunks[0].direct:
            self._issue(member, chunks[0], None, early=True)
            self._pinned.add(member.incoming)
            return True
        wanted = [self._slots_for(member.link, chunk) for chunk in chunks]
        if sum(wanted) > self._slots_for_early_grants(member.link):
            return False
        runs = [self.side.slots.take_run(count, member.link.server) for count in wanted]
        if list(map(len, runs)) != wanted:
            for run in runs:
                self.side.slots.give_back(run.start, len(run))
            return False
        for chunk, run in zip(chunks, runs, strict=True):
            self._early_packed.append(self._issue(member, chunk, run, early=True))
        return True

    def _can_grant(self, link: PrefillLink) -> bool:
        while link.turns and not link.turns[0].queue:
            link.turns.popleft()
        flying = link.chunks_in_flight
        if not link.turns:
            return False
        chunk, _ = link.turns[0].queue[0]
        if chunk.direct:
            return flying < CHUNKS_IN_FLIGHT
        if flying >= self.side.slots.share(self._busy_servers) or not self._has_a_slot(link):
            return False
        left = self._slots_left(link)
        if flying:
            return self._slots_for(link, chunk) <= left
        # With nothing in flight there is nothing to wait for, so the chunk is split to fit. A
        # server that is over its share still gets one slot at a time, so that it never stops.
        siblings = (other for other in self.busy if other.server == link.server)
        return left > 0 or not any(other.chunks_in_flight for other in siblings)

    def _grant_next(self, link: PrefillLink) -> None:
        member = link.turns.popleft()
        chunk, failures = member.queue.popleft()
        band, run = link.plan[chunk.band], None
        if not chunk.direct:
            left = max(1, self._slots_left(link))
            run = self.side.slots.take_run(min(self._slots_for(link, chunk), left), link.server)
            chunk, rest = chunk.split(band, len(run) * self.side.staging.slot_bytes)
            if rest is not None:
                member.queue.appendleft((rest, failures))
        if member.queue:
            link.turns.append(member)
        self._issue(member, chunk, run, failures=failures)

    def _issue(
        self,
        member: PrefillMember,
        chunk: Chunk,
        run: range | None,
        failures: int = 0,
        early: bool = False,
    ) -> Arrival:
        """The only place where a grant is issued."""
        link, number = member.link, next(self.numbers)
        band = link.plan[chunk.band]
        stripe, own = EVERY_ROW if early else band.stripe, member.incoming.rows[band.stream]
        rows = stripe.target_rows(own.between, chunk.start, chunk.stop, member.rotation)
        pieces = self.side.pools.locate(band, band.target).only(chunk.pieces)
        slot = None if run is None else run.start
        arrival = link.arrivals[number] = Arrival(
            number, member, chunk, failures, slot, pieces, rows, slots=len(run or ()), early=early
        )
        arrival.issued = self.side.now
        if chunk.direct:
            member.incoming.page_writers.add(arrival)
        terms = chunk, link.checksum, slot, rows.tobytes() if chunk.direct else b"", early
        self.side.send(link, m.Grant(number, member.incoming.generation, *terms))
        return arrival

    def _slots_for(self, link: PrefillLink, chunk: Chunk) -> int:
        return ceil_div(chunk.size(link.plan[chunk.band]), self.side.staging.slot_bytes)

    def _allowance(self, link: PrefillLink) -> int:
        return self.side.slots.allowance(self._busy_servers, link.siblings)

    def _slots_left(self, link: PrefillLink) -> int:
        return min(self._allowance(link) - link.slots_held, self.side.slots.left_for(link.server))

    def _has_a_slot(self, link: PrefillLink) -> bool:
        return self.side.slots.free > 0 and not self.withheld.starves(link)
