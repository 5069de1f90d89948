"""Decides which chunks decode grants and when, and gives each its slots or its rows."""

from collections.abc import Callable, Iterator

import numpy as np

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT, Chunk, PathRule
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import RowMap, ceil_div, check_rows
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.early import early_chunks, rows_known_early
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, Leg, PrefillLink
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS
from sgl_disagg_ext.protocol.slots import SlotPool
from sgl_disagg_ext.protocol.withheld import Withheld

# An early grant waits through the whole prefill, and is withheld if that prefill freezes. So
# only a few requests of a link have one, and together they hold a small part of the slots.
_EARLY_REQUESTS = CHUNKS_IN_FLIGHT
_EARLY_SLOTS_DIVISOR = 4


class Granting:
    def __init__(
        self,
        targets: AddressMap,
        slot_bytes: int,
        slots: SlotPool,
        withheld: Withheld,
        numbers: Iterator[int],
        send: Callable[[PrefillLink, m.Message], None],
    ) -> None:
        # Links with offered chunks that are queued or in flight, in the order of their turns.
        self.busy: dict[PrefillLink, None] = {}
        self._targets = targets
        self._slot_bytes = slot_bytes
        self._slots = slots
        self._withheld = withheld
        self._numbers = numbers
        self._send = send
        self._early_packed: list[Arrival] = []

    def enqueue(self, leg: Leg, chunks: list[Chunk], failures: int) -> None:
        if chunks and not leg.queue:
            leg.link.turns.append(leg)
            self.busy.setdefault(leg.link)
        leg.queue.extend((chunk, failures) for chunk in chunks)

    def grant(self) -> None:
        """Take the links in turn, and the requests of a link in turn."""
        self.busy = {link: None for link in self.busy if link.turns or link.chunks_in_flight}
        while ready := [link for link in self.busy if self._can_grant(link)]:
            for link in ready:
                if self._can_grant(link):
                    self._grant_next(link)
                    self.busy[link] = self.busy.pop(link)

    def grant_early(self, incoming: Incoming, layout: Layout, rule: PathRule) -> None:
        """Grant what prefill can then write without asking. Raises ProtocolError on a bad row."""
        legs = [leg for leg in incoming.legs if self._may_grant_early(leg.link)]
        known = rows_known_early(incoming, layout) if legs else {}
        for stream in known.keys() - {KV}:
            check_rows(stream, known[stream].rows, self._targets.capacity[stream])
        for leg in legs:
            grants_left = MAX_EARLY_GRANTS
            for index, band in enumerate(leg.link.plan):
                if band.stream in known and len(known[band.stream].rows):
                    located, room = known[band.stream], self._early_room(leg.link)
                    chunks = early_chunks(leg.link, index, located, rule, room * self._slot_bytes)
                    if 0 < len(chunks) <= grants_left and self._issue_early(leg, chunks, located):
                        leg.granted_early.add(index)
                        grants_left -= len(chunks)

    def _may_grant_early(self, link: PrefillLink) -> bool:
        waiting = {arrival.leg for arrival in link.arrivals.values() if arrival.early}
        return link.takes_early_grants and len(waiting) < _EARLY_REQUESTS

    def _early_room(self, link: PrefillLink) -> int:
        """A third of a link's allowance is kept for the requests that prefill has finished."""
        self._early_packed = [a for a in self._early_packed if a.number in a.leg.link.arrivals]
        in_all = (self._slots.count + 1) // _EARLY_SLOTS_DIVISOR
        in_all -= sum(arrival.slots for arrival in self._early_packed)
        own = self._allowance(link) * 2 // 3 - link.slots_held
        return min(in_all, own, self._slots.free) if self._has_a_slot(link) else 0

    def _issue_early(self, leg: Leg, chunks: list[Chunk], located: RowMap) -> bool:
        """Grants all of them or none."""
        if chunks[0].direct:
            self._issue(leg, chunks[0], located, None, early=True)
            return True
        wanted = [self._slots_for(leg.link, chunk) for chunk in chunks]
        if sum(wanted) > self._early_room(leg.link):
            return False
        runs = [self._slots.take_run(count) for count in wanted]
        if list(map(len, runs)) != wanted:
            for run in runs:
                self._slots.give_back(run.start, len(run))
            return False
        for chunk, run in zip(chunks, runs, strict=True):
            self._early_packed.append(self._issue(leg, chunk, located, run, early=True))
        return True

    def _can_grant(self, link: PrefillLink) -> bool:
        while link.turns and not link.turns[0].queue:
            link.turns.popleft()
        if not link.turns or (flying := link.chunks_in_flight) >= self._slots.share(len(self.busy)):
            return False
        chunk, _ = link.turns[0].queue[0]
        if chunk.direct:
            return True
        # With nothing in flight there is nothing to wait for, so the chunk is split to fit.
        fits = link.slots_held + self._slots_for(link, chunk) <= self._allowance(link)
        return (fits or not flying) and self._has_a_slot(link)

    def _grant_next(self, link: PrefillLink) -> None:
        leg = link.turns.popleft()
        chunk, failures = leg.queue.popleft()
        band, run = link.plan[chunk.band], None
        if not chunk.direct:
            room = max(1, self._allowance(link) - link.slots_held)
            run = self._slots.take_run(min(self._slots_for(link, chunk), room))
            chunk, rest = chunk.split(band, len(run) * self._slot_bytes)
            if rest is not None:
                leg.queue.appendleft((rest, failures))
        if leg.queue:
            link.turns.append(leg)
        self._issue(leg, chunk, leg.incoming.rows[band.stream], run, failures=failures)

    def _issue(
        self,
        leg: Leg,
        chunk: Chunk,
        located: RowMap,
        run: range | None,
        failures: int = 0,
        early: bool = False,
    ) -> Arrival:
        link, number = leg.link, next(self._numbers)
        band, rows = link.plan[chunk.band], located.between(chunk.start, chunk.stop)
        pieces = self._targets.locate(band, band.target).only(chunk.pieces)
        slot, run_rows = None if run is None else run.start, ()
        if chunk.breaks is not None:
            leg.incoming.writers += 1
            run_rows = tuple(rows[np.array([chunk.start, *chunk.breaks]) - chunk.start].tolist())
        arrival = link.arrivals[number] = Arrival(
            number, leg, chunk, failures, slot, pieces, rows, slots=len(run or ()), early=early
        )
        generation = leg.incoming.generation
        self._send(link, m.Grant(number, generation, chunk, link.checksum, slot, run_rows, early))
        return arrival

    def _slots_for(self, link: PrefillLink, chunk: Chunk) -> int:
        return ceil_div(chunk.size(link.plan[chunk.band]), self._slot_bytes)

    def _allowance(self, link: PrefillLink) -> int:
        return self._slots.allowance(max(1, len(self.busy)), link.siblings)

    def _has_a_slot(self, link: PrefillLink) -> bool:
        return self._slots.free > 0 and not self._withheld.starves(link)
