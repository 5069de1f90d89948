"""Turns decode's grants into writes, gives each its slots and its deadline, and answers them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.layout.stripes import RowsBetween
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.ahead import AheadOffers
from sgl_disagg_ext.protocol.early import EarlyUse, FinalBuffers
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS, MAX_OVERDUE_WRITES
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.outgoing import DecodeLink, DecodeMember, Granted, Part
from sgl_disagg_ext.protocol.parts import check_grant, direct_parts, granted_rows
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.writes import Write, is_digested


@dataclass(eq=False)
class Writing:
    side: Machine[DecodeLink]
    fail: Callable[[DecodeMember, Failure], None]
    writes: dict[Write, None] = field(default_factory=dict)
    _turns: dict[DecodeLink, None] = field(default_factory=dict)
    # Writes are counted by decode's epoch, because those of a lost link are still on the wire.
    _running: Counter[str] = field(default_factory=Counter)
    _overdue: set[Write] = field(default_factory=set)

    def hear(self, link: DecodeLink, grant: m.Grant) -> None:
        member, granted = link.members.get(grant.generation), Granted(grant)
        if not grant.early:
            if link.unanswered >= CHUNKS_IN_FLIGHT:
                raise ProtocolError(f"more than {CHUNKS_IN_FLIGHT} chunks were granted at once")
            link.unanswered += 1
            granted.on("stop_waiting")
        elif member is not None and len(member.early) >= MAX_EARLY_GRANTS:
            raise ProtocolError(f"more than {MAX_EARLY_GRANTS} chunks were granted early")
        if member is not None:
            try:
                check_grant(self.side, link, grant)
                self._take(member, granted)
                return
            except ProtocolError as error:
                self.fail(member, failure("protocol", error, link.hello.name))
        granted.note("skipped")
        self._answer_if_complete(link, granted)

    def use_early_grants(self, member: DecodeMember, final: FinalBuffers | None = None) -> None:
        """Queue what prefill has offered by now of each early grant, or has in `final` buffers."""
        for granted in list(member.early):
            self._use_early(member, granted, final)

    def skip_early_grants(self, member: DecodeMember) -> None:
        """Answer the early grants of an ended request, because decode holds memory for each."""
        early, member.early = member.early, []
        for granted in early:
            if granted.state == "awaiting_kv":
                granted.note("skipped")
                self._answer_if_complete(member.link, granted)

    def lose_link(self, link: DecodeLink) -> None:
        self._turns.pop(link, None)
        # The wire may still read these source slots, but decode discards what they carry, so they
        # can be reused. A write that is being gathered keeps its slots, and is then cancelled.
        for write in link.writes:
            if write.state == "on_wire":
                self._free_slots(write)

    def next_write(self) -> Write | None:
        """Links take turns, and so do the grants of a link."""
        for link in list(self._turns):
            while link.grants and self._can_start(link):
                write = self._start(link, next(iter(link.grants)))
                self._turns[link] = self._turns.pop(link)
                if write is not None:
                    return write
            if not link.grants:
                del self._turns[link]
        return None

    def conclude(self, write: Write, outcome: m.Outcome, digests: Sequence[bytes]) -> None:
        """There is one of `digests` for each of `write.digested`."""
        del self.writes[write]
        link, now = write.link, self.side.now
        link.writes.remove(write)
        if write not in self._overdue:
            self._running -= Counter([link.hello.epoch])
        self._overdue.discard(write)
        self._free_slots(write)
        digested = (each for each in write.parts if is_digested(*each))
        for (granted, part), digest in zip(digested, digests, strict=False):
            granted.digests[part.chunk.first_piece] = digest
        for granted, count in Counter(granted for granted, _ in write.parts).items():
            granted.running -= count
            granted.note(outcome)
            granted.write_seconds += max(0.0, now - write.began)
            if write.outgoing.started is not None:
                granted.seconds = max(0.0, now - write.outgoing.started)
            granted.paused &= granted.running > 0
            self._queue(link, granted, [])
            self._answer_if_complete(link, granted)

    def newly_overdue(self) -> list[Write]:
        """These no longer count as in flight, or they would shut their peer out for good."""
        late = [w for w in self.writes if w.deadline <= self.side.now and w not in self._overdue]
        self._overdue.update(late)
        self._running -= Counter(write.link.hello.epoch for write in late)
        return late

    def _take(self, member: DecodeMember, granted: Granted) -> None:
        link, outgoing, chunk = member.link, member.outgoing, granted.grant.chunk
        if granted.grant.early:
            member.early.append(granted)
            self._use_early(member, granted)
            return
        if outgoing is None:
            raise ProtocolError("a chunk was granted before it was offered")
        band = link.plan[chunk.band]
        offered: RowsBetween = partial(outgoing.rows, band.stream)
        if chunk.ahead:
            offered = (outgoing.ahead or AheadOffers()).rows_for(band, chunk)
        rows = band.stripe.source_rows(offered, chunk.start, chunk.stop, outgoing.rotation)
        parts = [Part(chunk, rows, gathered=True)]
        if chunk.direct:
            parts = direct_parts(self.side, band, chunk, rows, granted_rows(granted.grant).rows)
            parts += [Part(chunk, rows, digest_only=True)] if granted.grant.checksum else []
        self._queue(link, granted, parts)

    def _use_early(
        self, member: DecodeMember, granted: Granted, final: FinalBuffers | None = None
    ) -> None:
        link, outgoing = member.link, member.outgoing
        if outgoing is None or granted.state != "awaiting_kv":
            return
        if granted.uses_forecast and outgoing.ahead is not None and outgoing.ahead.withdrawn:
            self._start_over(link, granted)
        use = EarlyUse(self.side, link, granted, outgoing)
        try:
            parts = use.offered_parts() if final is None else use.forecast_parts(final)
        except ProtocolError as error:
            self.fail(member, failure("protocol", error, link.hello.name))
            return
        self._queue(link, granted, parts)
        if final is None and use.is_complete:
            granted.on("stop_waiting")
            if use.offered.start == use.offered.stop:
                # Nothing of it was offered. The prompts differ, and decode will say how.
                granted.note("skipped")
            self._answer_if_complete(link, granted)

    def _start_over(self, link: DecodeLink, granted: Granted) -> None:
        """The forecast was wrong, so all of the grant is written again."""
        granted.stairs, granted.uses_forecast, granted.paused = None, False, granted.running > 0
        granted.unsent.clear()
        link.grants.pop(granted, None)

    def _queue(self, link: DecodeLink, granted: Granted, parts: list[Part]) -> None:
        granted.unsent.extend(parts)
        if granted.unsent and not granted.paused:
            link.grants.setdefault(granted)
            self._turns.setdefault(link)

    def _can_start(self, link: DecodeLink) -> bool:
        if self._running[link.hello.epoch] >= CHUNKS_IN_FLIGHT:
            return False
        part = next(iter(link.grants)).unsent[0]
        if not part.gathered:
            return True
        slots, left = self.side.slots, self._slots_left(link)
        if link.slots_held:
            # A running write will soon free its slots, which is better than a sliver of a chunk.
            return left >= self._slots_wanted(link, part)
        return left > 0 or (slots.free > 0 and not slots.held[link.server])

    def _slots_wanted(self, link: DecodeLink, part: Part) -> int:
        return ceil_div(part.chunk.size(link.plan[part.chunk.band]), self.side.staging.slot_bytes)

    def _slots_left(self, link: DecodeLink) -> int:
        """The slots that `link` may still take, so that a slow peer cannot take them all."""
        slots = self.side.slots
        allowance = slots.allowance(len(slots.held.keys() | {link.server}), len(link.partners))
        return min(allowance - link.slots_held, slots.left_for(link.server))

    def _start(self, link: DecodeLink, granted: Granted) -> Write | None:
        member = link.members.get(granted.grant.generation)
        stuck = sum(late.link.hello.epoch == link.hello.epoch for late in self._overdue)
        if member is not None and stuck >= MAX_OVERDUE_WRITES:
            detail = f"{stuck} earlier writes to this decode rank are stuck on the wire"
            self.fail(member, failure("write_failed", detail, link.hello.name))
        if member is None or member.outgoing is None or not _is_wanted(member, granted):
            del link.grants[granted]
            granted.unsent.clear()
            granted.note("skipped")
            self._answer_if_complete(link, granted)
            return None
        write = Write(link, member.outgoing, began=self.side.now)
        write.deadline = self.side.now + self.side.limits.write_timeout
        if granted.unsent[0].gathered:
            self._add_gathered(write, granted)
        else:
            for each in [x for x in link.grants if x.grant.generation == member.generation]:
                while _is_wanted(member, each) and each.unsent and self._fits(write, each):
                    self._add(write, each)
        if not link.writes:
            link.busy_since = self.side.now
        self.writes[write] = None
        link.writes.add(write)
        self._running[link.hello.epoch] += 1
        return write

    def _fits(self, write: Write, granted: Granted) -> bool:
        part, limits = granted.unsent[0], self.side.limits.chunks
        if part.gathered or part.digest_only or not write.parts:
            return not part.gathered
        size = write.size + part.chunk.size(write.link.plan[part.chunk.band])
        descriptors = write.descriptors + part.descriptors
        return size <= limits.direct_bytes and descriptors <= (limits.descriptors or descriptors)

    def _add_gathered(self, write: Write, granted: Granted) -> None:
        """Takes as much of the grant's next part as our free slots hold."""
        link, staging, part = write.link, self.side.staging, granted.unsent.popleft()
        wanted = min(self._slots_wanted(link, part), self._slots_left(link))
        run = self.side.slots.take_run(max(1, wanted), link.server)
        write.slot, write.slots, write.staged_at = run.start, len(run), staging.address(run.start)
        head, rest = part.chunk.split(link.plan[part.chunk.band], len(run) * staging.slot_bytes)
        granted.unsent.extendleft(part._replace(chunk=x) for x in (rest, head) if x is not None)
        self._add(write, granted)

    def _add(self, write: Write, granted: Granted) -> None:
        """The grant then goes to the back of its link's queue."""
        write.add(granted, granted.unsent.popleft(), self.side.pools)
        granted.running += 1
        del write.link.grants[granted]
        self._queue(write.link, granted, [])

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
        elif member is not None and granted in member.early:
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


def _is_wanted(member: DecodeMember, granted: Granted) -> bool:
    """It is not after one of its writes has failed, or after its offer has been withdrawn."""
    ahead = None if member.outgoing is None else member.outgoing.ahead
    withdrawn = granted.grant.chunk.ahead and ahead is not None and ahead.withdrawn
    return granted.outcome == "done" and not withdrawn
