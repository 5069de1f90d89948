"""Turns decode's grants into writes, gives each its slots and its deadline, and answers them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.layout.rows import RowMap, ceil_div
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol._early import direct_parts
from sgl_disagg_ext.protocol._machine import Machine
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS, MAX_OVERDUE_WRITES
from sgl_disagg_ext.protocol.outgoing import DecodeLink, DecodeMember, Granted, Outgoing
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.writes import Write, granted_band, prepare_write


@dataclass(eq=False)
class Writing:
    side: Machine[DecodeLink]
    fail: Callable[[DecodeMember, Failure], None]
    writes: dict[Write, None] = field(default_factory=dict)
    _turns: dict[DecodeLink, None] = field(default_factory=dict)
    # Writes are counted by decode's epoch, because those of a lost link are still in Mooncake.
    _running: Counter[str] = field(default_factory=Counter)
    _overdue: set[Write] = field(default_factory=set)

    def hear(self, link: DecodeLink, grant: m.Grant) -> None:
        member, granted = link.members.get(grant.generation), Granted(grant, grant.chunk.start)
        if not grant.early:
            if link.unanswered >= CHUNKS_IN_FLIGHT:
                raise ProtocolError(f"more than {CHUNKS_IN_FLIGHT} chunks were granted at once")
            link.unanswered += 1
            granted.on("stop_waiting")
            self._queue(link, granted, grant)
        elif member is None:
            granted.note("skipped")
            self._answer_if_complete(link, granted)
        elif len(member.early) >= MAX_EARLY_GRANTS:
            raise ProtocolError(f"more than {MAX_EARLY_GRANTS} chunks were granted early")
        else:
            member.early.append(granted)
            self.use_early_grants(member)

    def use_early_grants(self, member: DecodeMember) -> None:
        """Queue the part of each early grant that prefill has offered by now."""
        for granted in list(member.early):
            if member.outgoing is None:
                return
            try:
                self._use_early(member.link, granted, member.outgoing)
            except ProtocolError as error:
                self.fail(member, failure("protocol", error, member.link.hello.name))

    def skip_early_grants(self, member: DecodeMember) -> None:
        """Answer the early grants of an ended request, because decode holds memory for each."""
        early, member.early = member.early, []
        for granted in early:
            if granted.state == "awaiting_kv":
                granted.note("skipped")
                self._answer_if_complete(member.link, granted)

    def lose_link(self, link: DecodeLink) -> None:
        self._turns.pop(link, None)
        # Mooncake may still read these source slots, but decode discards what they carry, so they
        # can be reused. A write that is being gathered keeps its slots, and is then cancelled.
        for write in link.writes:
            if write.state == "on_wire":
                self._free_slots(write)

    def next_write(self) -> Write | None:
        """Links take turns, and so do the grants of a link."""
        for link in list(self._turns):
            while link.grants and self._can_start(link):
                write = self._start(link, link.grants.popleft())
                self._turns[link] = self._turns.pop(link)
                if write is not None:
                    return write
            if not link.grants:
                del self._turns[link]
        return None

    def conclude(self, write: Write, outcome: m.Outcome, digests: bytes) -> None:
        del self.writes[write]
        link, granted = write.link, write.granted
        link.writes.remove(write)
        if write not in self._overdue:
            self._running -= Counter([link.hello.epoch])
        self._overdue.discard(write)
        self._free_slots(write)
        granted.running -= 1
        granted.digests[write.grant.chunk.first_piece] = digests
        granted.note(outcome)
        granted.write_seconds += max(0.0, self.side.now - write.began)
        if write.outgoing.started is not None:
            granted.seconds = max(0.0, self.side.now - write.outgoing.started)
        self._answer_if_complete(link, granted)

    def newly_overdue(self) -> list[Write]:
        """These no longer count as in flight, or they would shut their peer out for good."""
        late = [w for w in self.writes if w.deadline <= self.side.now and w not in self._overdue]
        self._overdue.update(late)
        self._running -= Counter(write.link.hello.epoch for write in late)
        return late

    def _use_early(self, link: DecodeLink, granted: Granted, outgoing: Outgoing) -> None:
        grant, start = granted.grant, granted.queued
        if granted.state != "awaiting_kv":
            return
        band = granted_band(link, grant.chunk)
        offers = outgoing.readable.get(band.stream)
        stop = min(grant.chunk.stop, offers[-1].stop) if offers else start
        last = stop == grant.chunk.stop or outgoing.state == "offered"
        if start < stop and grant.chunk.direct:
            own = RowMap(start, outgoing.rows(band.stream, start, stop))
            self._queue(link, granted, *direct_parts(grant, band, own, self.side.limits.chunks))
            granted.queued = stop
        elif start < stop and last:
            self._queue(link, granted, replace(grant, chunk=grant.chunk.ending_by(stop)))
        elif last and start == grant.chunk.start:
            # Nothing of it was offered. The prompts differ, and decode will say how.
            granted.outcome = "skipped"
        if last:
            granted.on("stop_waiting")
            self._answer_if_complete(link, granted)

    def _queue(self, link: DecodeLink, granted: Granted, *parts: m.Grant) -> None:
        if not granted.unsent:
            link.grants.append(granted)
        granted.unsent.extend(parts)
        self._turns[link] = None

    def _can_start(self, link: DecodeLink) -> bool:
        if self._running[link.hello.epoch] >= CHUNKS_IN_FLIGHT:
            return False
        if link.grants[0].grant.chunk.direct:
            return True
        slots, left = self.side.slots, self._slots_left(link)
        if link.slots_held:
            # A running write will soon free its slots, which is better than a sliver of a chunk.
            return left >= max(1, self._slots_wanted(link))
        return left > 0 or (slots.free > 0 and not slots.held[link.server])

    def _slots_wanted(self, link: DecodeLink) -> int:
        chunk = link.grants[0].unsent[0].chunk
        size = chunk.size(link.plan[chunk.band]) if 0 <= chunk.band < len(link.plan) else 0
        return ceil_div(size, self.side.staging.slot_bytes)

    def _slots_left(self, link: DecodeLink) -> int:
        """The slots that `link` may still take, so that a slow peer cannot take them all."""
        slots = self.side.slots
        allowance = slots.allowance(len(slots.held.keys() | {link.server}), len(link.partners))
        return min(allowance - link.slots_held, slots.left_for(link.server))

    def _start(self, link: DecodeLink, granted: Granted) -> Write | None:
        member, write = link.members.get(granted.grant.generation), None
        stuck = sum(late.link.hello.epoch == link.hello.epoch for late in self._overdue)
        if member is not None and stuck >= MAX_OVERDUE_WRITES:
            detail = f"{stuck} earlier writes to this decode rank are stuck in Mooncake"
            self.fail(member, failure("write_failed", detail, link.hello.name))
        elif member is not None and granted.outcome == "done" and not _withdrawn(member, granted):
            try:
                write = self._next_part(link, granted, member.outgoing)
            except ProtocolError as error:
                self.fail(member, failure("protocol", error, link.hello.name))
        if write is None:
            granted.unsent.clear()
            granted.note("skipped")
            self._answer_if_complete(link, granted)
            return None
        if granted.unsent:
            link.grants.append(granted)
        write.granted, write.deadline = granted, self.side.now + self.side.limits.write_timeout
        write.began = self.side.now
        if not link.writes:
            link.busy_since = self.side.now
        self.writes[write] = None
        link.writes.add(write)
        self._running[link.hello.epoch] += 1
        return write

    def _next_part(self, link: DecodeLink, granted: Granted, outgoing: Outgoing | None) -> Write:
        """The grant's next part, or as much of that as our free slots hold."""
        if outgoing is None:
            raise ProtocolError("a chunk was granted before it was offered")
        part, rest, run = granted.unsent[0], None, range(0)
        band, slot_bytes = granted_band(link, part.chunk), self.side.staging.slot_bytes
        if not part.chunk.direct:
            wanted = min(ceil_div(part.chunk.size(band), slot_bytes), self._slots_left(link))
            run = self.side.slots.take_run(max(1, wanted), link.server)
        try:
            if run and part.chunk.start < part.chunk.stop:
                head, rest = part.chunk.split(band, len(run) * slot_bytes)
                part = replace(part, chunk=head)
            write = prepare_write(
                *(link, part, outgoing, self.side.pools, self.side.staging),
                slot=run.start if run else None,
                slots=len(run),
                earlier_pieces=part.chunk.first_piece - granted.grant.chunk.first_piece,
                most_descriptors=self.side.limits.chunks.descriptors,
            )
        except ProtocolError:
            self.side.slots.give_back(run.start, len(run))
            raise
        granted.unsent.popleft()
        if rest is not None:
            granted.unsent.appendleft(replace(part, chunk=rest))
        granted.running += 1
        return write

    def _answer_if_complete(self, link: DecodeLink, granted: Granted) -> None:
        """The only place where a grant is answered."""
        if granted.running or granted.unsent or granted.state == "awaiting_kv":
            return
        granted.on("answer")
        grant = granted.grant
        digests = b"".join(part for _, part in sorted(granted.digests.items()))
        answer = m.Written(
            grant.write, granted.outcome, digests, granted.seconds, granted.write_seconds
        )
        member = link.members.get(grant.generation)
        if not grant.early:
            link.unanswered -= 1
        elif member is not None:
            member.early.remove(granted)
            more = any(other.running or other.unsent for other in member.early)
            if more and grant.chunk.direct and answer.outcome == "done":
                # This is sent with the next message, so that decode wakes only once for both.
                link.channel.put(answer)
                return
        self.side.send(link, answer)

    def _free_slots(self, write: Write) -> None:
        if write.slot is not None:
            self.side.slots.give_back(write.slot, write.slots)
            write.slot = None


def _withdrawn(member: DecodeMember, granted: Granted) -> bool:
    ahead = None if member.outgoing is None else member.outgoing.ahead
    return granted.grant.chunk.ahead and ahead is not None and ahead.withdrawn
