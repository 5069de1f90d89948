"""Decides which chunks decode grants and when, and gives each its slots or its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT, Chunk, PathRule
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.rows import RowMap, ceil_div, check_rows
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol._early import early_chunks, rows_known_early
from sgl_disagg_ext.protocol._machine import Machine
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, PrefillLink, PrefillMember
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS
from sgl_disagg_ext.protocol.withheld import Withheld

# An early grant waits through the whole prefill, and is withheld if that prefill freezes. So
# only a few requests of a link have one, and together they hold a small part of the slots.
_EARLY_REQUESTS = CHUNKS_IN_FLIGHT
_EARLY_SLOTS_DIVISOR = 4


@dataclass(eq=False)
class Granting:
    side: Machine[PrefillLink]
    withheld: Withheld
    numbers: Iterator[int]
    # Links with offered chunks that are queued or in flight, in the order of their turns.
    busy: dict[PrefillLink, None] = field(default_factory=dict)
    _busy_servers: int = 1
    _early_packed: list[Arrival] = field(default_factory=list)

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
        self.busy = {link: None for link in self.busy if link.turns or link.chunks_in_flight}
        self._busy_servers = max(1, len({link.server for link in self.busy}))
        while ready := [link for link in self.busy if self._can_grant(link)]:
            for link in ready:
                if self._can_grant(link):
                    self._grant_next(link)
                    self.busy[link] = self.busy.pop(link)

    def grant_early(self, incoming: Incoming, rule: PathRule) -> None:
        """Grant what prefill can then write without asking. Raises ProtocolError on a bad row."""
        members = [member for member in incoming.members if self._may_grant_early(member)]
        known = rows_known_early(incoming, self.side.shard.layout) if members else {}
        for stream in known.keys() - {KV}:
            check_rows(stream, known[stream].rows, self.side.pools.capacity[stream])
        for member in members:
            link, grants_left = member.link, MAX_EARLY_GRANTS
            for index, band in enumerate(link.plan):
                if (rows := known.get(band.stream)) is None or not len(rows.rows):
                    continue
                free_bytes = self._slots_for_early_grants(link) * self.side.staging.slot_bytes
                chunks = early_chunks(link, index, rows, rule, free_bytes)
                if 0 < len(chunks) <= grants_left and self._issue_early(member, chunks, rows):
                    member.granted_early.add(index)
                    grants_left -= len(chunks)

    def _may_grant_early(self, member: PrefillMember) -> bool:
        link, tokens = member.link, member.incoming.pages * self.side.shard.layout.page_size
        if 0 < link.ahead_tokens <= tokens:
            return False
        waiting = {arrival.member for arrival in link.arrivals.values() if arrival.early}
        return link.takes_early_grants and len(waiting) < _EARLY_REQUESTS

    def _slots_for_early_grants(self, link: PrefillLink) -> int:
        """A third of a link's allowance is kept for the requests that prefill has finished."""
        self._early_packed = [a for a in self._early_packed if a.number in a.member.link.arrivals]
        in_all = (self.side.slots.count + 1) // _EARLY_SLOTS_DIVISOR
        in_all -= sum(arrival.slots for arrival in self._early_packed)
        own = self._allowance(link) * 2 // 3 - link.slots_held
        return min(in_all, own, self._slots_left(link)) if self._has_a_slot(link) else 0

    def _issue_early(self, member: PrefillMember, chunks: list[Chunk], located: RowMap) -> bool:
        """Grants all of the chunks or none, and says which."""
        if chunks[0].direct:
            self._issue(member, chunks[0], located, None, early=True)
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
            self._early_packed.append(self._issue(member, chunk, located, run, early=True))
        return True

    def _can_grant(self, link: PrefillLink) -> bool:
        while link.turns and not link.turns[0].queue:
            link.turns.popleft()
        flying = link.chunks_in_flight
        if not link.turns or flying >= self.side.slots.share(self._busy_servers):
            return False
        chunk, _ = link.turns[0].queue[0]
        if chunk.direct:
            return True
        if not self._has_a_slot(link):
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
        self._issue(member, chunk, member.incoming.rows[band.stream], run, failures=failures)

    def _issue(
        self,
        member: PrefillMember,
        chunk: Chunk,
        located: RowMap,
        run: range | None,
        failures: int = 0,
        early: bool = False,
    ) -> Arrival:
        """The only place where a grant is issued."""
        link, number = member.link, next(self.numbers)
        band = link.plan[chunk.band]
        rows = band.stripe.target_rows(located.between, chunk.start, chunk.stop, member.rotation)
        pieces = self.side.pools.locate(band, band.target).only(chunk.pieces)
        slot, run_rows = None if run is None else run.start, ()
        if chunk.breaks is not None:
            run_rows = tuple(rows[np.array([chunk.start, *chunk.breaks]) - chunk.start].tolist())
        arrival = link.arrivals[number] = Arrival(
            number, member, chunk, failures, slot, pieces, rows, slots=len(run or ()), early=early
        )
        arrival.issued = self.side.now
        if chunk.direct:
            member.incoming.page_writers.add(arrival)
        terms = chunk, link.checksum, slot, run_rows, early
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
