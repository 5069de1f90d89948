"""Decode's state machine. Nothing is written to this rank that it has not granted."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.chunks import PathRule
from sgl_disagg_ext.layout.geometry import KV, Shard
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import as_indices, check_rows, paged_rows
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.expectations import accept_offer, trim_to_offer
from sgl_disagg_ext.protocol.granting import Granting
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, Leg, PrefillLink
from sgl_disagg_ext.protocol.limits import WRITE_ATTEMPTS, Limits
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.slots import SlotPool
from sgl_disagg_ext.protocol.states import Failure, Status, failure
from sgl_disagg_ext.protocol.withheld import Hold, Withheld

_ALWAYS_PACK = PathRule(float("inf"))


class ReceiverIO(Protocol):
    def land(self, arrival: Arrival) -> None:
        """Scatter it if it has a slot, digest the pool if the link asks, then call `landed`."""

    def store_aux(self, incoming: Incoming) -> bool | None:
        """True if that goes on in the background, and will end with a call to `stored_aux`."""

    def start_fence(self, hold: Hold) -> None:
        """Call `withheld.release` once nothing that the drained sender sent can still land."""


class Receiver:
    """The caller sets `now`, feeds in events, calls `grant` and seals the `unsent` links."""

    def __init__(
        self,
        shard: Shard,
        targets: AddressMap,
        staging: m.Staging,
        limits: Limits,
        observer: Observer,
        io: ReceiverIO,
    ) -> None:
        self.now = 0.0
        self.shard = shard
        self.slots = SlotPool(staging.slots)
        self.withheld = Withheld(self.slots, io.start_fence)
        self.unsent: dict[PrefillLink, None] = {}
        self.rooms: dict[Incoming, None] = {}
        self._targets = targets
        self._slot_bytes = staging.slot_bytes
        self._limits = limits
        self._observer = observer
        self._io = io
        self._numbers = itertools.count()
        self._granting = Granting(
            targets, staging.slot_bytes, self.slots, self.withheld, self._numbers, self.send
        )

    def send(self, link: PrefillLink, message: m.Message) -> None:
        if not link.closed:
            link.channel.put(message)
            self.unsent[link] = None

    def lose_link(self, link: PrefillLink, why: Failure) -> None:
        if link.closed:
            return
        link.closed = True
        self.unsent.pop(link, None)
        self._granting.busy.pop(link, None)
        for leg in list(link.legs.values()):
            self.fail(leg.incoming, why, link.name)
        self.withheld.add(link, [a for a in link.arrivals.values() if not a.landing])
        link.arrivals.clear()
        link.turns.clear()

    def open(self, incoming: Incoming, links: Sequence[PrefillLink]) -> None:
        incoming.generation = next(self._numbers)
        incoming.legs = [Leg(incoming, link) for link in links]
        for leg in incoming.legs:
            leg.link.legs[incoming.generation] = leg
            self.send(leg.link, m.Open(incoming.generation, incoming.room))
        self.rooms[incoming] = None
        incoming.advance(Status.WAITING_FOR_INPUT)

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
            rows = paged_rows(
                layout.streams[0], layout.page_size, indices, prefix // layout.page_size
            )
            check_rows(KV, rows.rows, self._targets.capacity[KV])
        except ProtocolError as error:
            self.fail(incoming, failure("internal", error))
            return
        incoming.rows = {KV: rows}
        incoming.prefix, incoming.pages, incoming.states = prefix, len(indices), states
        incoming.deadline = self.now + self._limits.waiting_timeout
        incoming.advance(Status.TRANSFERRING)
        for leg in incoming.legs:
            self.send(leg.link, m.Request(incoming.generation, prefix))
        try:
            self._granting.grant_early(incoming, layout, self._rule)
        except ProtocolError as error:
            self.fail(incoming, failure("internal", error))

    def fail(self, incoming: Incoming, why: Failure, peer: str = "") -> None:
        if not incoming.ended:
            incoming.fail(why, peer)
            self._retire(incoming, m.Fail(incoming.generation, why))

    def handle(self, link: PrefillLink, message: m.Message) -> None:
        """Raises ProtocolError if the link can no longer be trusted."""
        match message:
            case m.Welcome() if not link.is_open:
                self._hear_welcome(link, message)
            case m.Refuse(why, replaced):
                self.lose_link(link, why)
                if replaced:
                    self.withheld.sender_drained(link.epoch)
            case m.Flushed(earlier):
                self.withheld.sender_drained(link.epoch, earlier)
            case m.Written():
                self._hear_written(link, message)
            case m.Matched() | m.Ready() | m.Fail():
                if (leg := link.legs.get(message.generation)) is not None:
                    self._hear(leg, message)
            case m.Ping():
                pass
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of place on an open link")

    def grant(self) -> None:
        """Grant the offered chunks that there is room for."""
        self._granting.grant()

    def landed(self, arrival: Arrival, digests: bytes = b"") -> None:
        leg = arrival.leg
        incoming, link = leg.incoming, leg.link
        arrival.landed = True
        link.arrivals.pop(arrival.number, None)
        incoming.writers -= 1
        if arrival.slot is not None:
            self.slots.give_back(arrival.slot, arrival.slots)
        if incoming.ended:
            return
        if link.checksum and digests != arrival.source_digests:
            self._retry(arrival, failure("checksum", self._describe_damage(arrival, digests)))
            return
        size = arrival.chunk.size(arrival.band)
        incoming.bytes += size
        self._observer.moved(arrival.chunk.direct, size)
        self._finish_if_complete(incoming)

    def stored_aux(self, incoming: Incoming) -> None:
        incoming.writers -= 1
        if not incoming.ended:
            incoming.succeed(self.now)
            self._retire(incoming, m.Done(incoming.generation))

    def tick(self) -> None:
        for incoming in [room for room in self.rooms if room.deadline <= self.now]:
            late = next((leg for leg in incoming.legs if not leg.heard_last), incoming.legs[0])
            detail = (
                f"prefill is alive, but {incoming.bytes} bytes of the request arrived within "
                f"{self._limits.waiting_timeout:g} s (SGLANG_DISAGGREGATION_WAITING_TIMEOUT)"
            )
            self.fail(incoming, failure("timeout", detail), late.link.name)
        starved = filter(self.withheld.starves, self._granting.busy)
        for leg in [leg for link in starved for leg in link.turns]:
            if not all(chunk.direct for chunk, _ in leg.queue):
                detail = (
                    f"{self.withheld.slots} of {self.slots.count} staging slots are withheld "
                    "because a prefill's failed writes may still land in them"
                )
                self.fail(leg.incoming, failure("no_slots", detail), leg.link.name)

    @property
    def over_withhold_limit(self) -> bool:
        return self.withheld.rows > self._limits.withhold_limit * self._targets.capacity[KV]

    @property
    def _rule(self) -> PathRule:
        return _ALWAYS_PACK if self.over_withhold_limit else self._limits.rule

    def _hear_welcome(self, link: PrefillLink, welcome: m.Welcome) -> None:
        link.slot_bytes = min(welcome.slot_bytes, self._slot_bytes)
        link.checksum = welcome.checksum or self._limits.checksum
        link.takes_early_grants = welcome.early_grants
        own_bytes = self.slots.chunk_slots(link.siblings) * self._slot_bytes
        link.chunks = self._limits.chunks.within(
            min(own_bytes, welcome.packed_bytes), welcome.descriptors
        )
        for hold in self.withheld.awaiting_sender():
            if hold.link.epoch == link.epoch:
                self.send(link, m.Flush(hold.link.id))

    def _hear(self, leg: Leg, message: m.Matched | m.Ready | m.Fail) -> None:
        incoming, link = leg.incoming, leg.link
        if isinstance(message, m.Fail):
            del link.legs[incoming.generation]
            self.fail(incoming, message.failure, link.name)
        elif incoming.status is not Status.TRANSFERRING:
            raise ProtocolError(f"{type(message).__name__} came before the request")
        elif isinstance(message, m.Matched):
            leg.matched = True
            if all(other.matched for other in incoming.legs):
                for first in (x for x in incoming.legs if x.link.source.position.pp_rank == 0):
                    self.send(first.link, m.Go(incoming.generation))
        else:
            self._hear_ready(leg, message)

    def _hear_ready(self, leg: Leg, ready: m.Ready) -> None:
        incoming = leg.incoming
        if incoming.started is None:
            incoming.started = self.now
        try:
            chunks = accept_offer(leg, ready, self.shard.layout, self._targets, self._rule)
        except (LayoutError, ProtocolError) as error:
            why = failure("mismatch" if isinstance(error, LayoutError) else "protocol", error)
            self.fail(incoming, why, leg.link.name)
            return
        self._granting.enqueue(leg, chunks, failures=0)
        self._finish_if_complete(incoming)

    def _hear_written(self, link: PrefillLink, written: m.Written) -> None:
        arrival = link.arrivals.get(written.write)
        if arrival is None or arrival.landing:
            raise ProtocolError(f"write {written.write} was not granted")
        incoming = arrival.leg.incoming
        # A direct one can fail before all of it has been offered, and is never tried again.
        wanted = written.outcome == "done" or (written.outcome == "failed" and arrival.slots)
        if arrival.early and wanted and not incoming.ended:
            trim_to_offer(arrival)
            incoming.started = min(incoming.started or self.now, self.now - written.seconds)
        if written.outcome == "failed":
            del link.arrivals[arrival.number]
            self.withheld.add_drained(link, arrival)
            why = failure(
                "write_failed", "Mooncake could not write to this rank; see prefill's log"
            )
            if arrival.slot is None:
                # The failed write may land on the pages later, over whatever a retry led to.
                self.fail(incoming, why, link.name)
            elif not incoming.ended:
                self._retry(arrival, why)
            return
        if written.outcome == "skipped":
            self.fail(incoming, failure("protocol", "a granted chunk was not sent"), link.name)
        arrival.landing, arrival.source_digests = True, written.digests
        if arrival.slot is not None:
            incoming.writers += 1
        if incoming.ended:
            self.landed(arrival)
        else:
            self._io.land(arrival)

    def _retry(self, arrival: Arrival, why: Failure) -> None:
        leg = arrival.leg
        if arrival.failures + 1 >= WRITE_ATTEMPTS:
            detail = f"{why.detail} ({WRITE_ATTEMPTS} attempts)"
            self.fail(leg.incoming, failure(why.cause, detail), leg.link.name)
        else:
            self._observer.retried(failure(why.cause, why.detail, leg.link.name))
            self._granting.enqueue(leg, [arrival.chunk], arrival.failures + 1)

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
        if incoming.bytes == incoming.expected_bytes and all(x.heard_last for x in incoming.legs):
            incoming.writers += 1
            if not self._io.store_aux(incoming):
                self.stored_aux(incoming)

    def _retire(self, incoming: Incoming, farewell: m.Done | m.Fail) -> None:
        self.rooms.pop(incoming, None)
        for leg in incoming.legs:
            leg.queue.clear()
            if leg.link.legs.pop(incoming.generation, None) is not None:
                self.send(leg.link, farewell)
        incoming.legs = []
        self._observer.ended(incoming)
