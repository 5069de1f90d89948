"""Turns decode's grants into writes, gives each its slots and its deadline, and answers them."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS, MAX_OVERDUE_WRITES, Limits
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Granted, Member, Outgoing
from sgl_disagg_ext.protocol.slots import SlotPool
from sgl_disagg_ext.protocol.states import Failure, Status, failure
from sgl_disagg_ext.protocol.writes import Write, granted_band, prepare_write


class Writing:
    def __init__(
        self,
        sources: AddressMap,
        staging: m.Staging,
        limits: Limits,
        send: Callable[[DecodeLink, m.Message], None],
        fail: Callable[[Member, Failure], None],
    ) -> None:
        self.slots = SlotPool(staging.slots)
        self.writes: dict[Write, None] = {}
        self._sources = sources
        self._staging = staging
        self._limits = limits
        self._send = send
        self._fail = fail
        self._turns: dict[DecodeLink, None] = {}
        # By decode's epoch, because the writes of a peer's lost links are still in Mooncake.
        self._running: Counter[str] = Counter()
        self._overdue: Counter[str] = Counter()

    def hear(self, link: DecodeLink, grant: m.Grant) -> None:
        member = link.members.get(grant.generation)
        if grant.early and member is not None:
            if len(member.early) >= MAX_EARLY_GRANTS:
                raise ProtocolError(f"more than {MAX_EARLY_GRANTS} chunks were granted early")
            member.early.append(grant)
            self.admit_early(member)
        elif grant.early:
            self._send(link, m.Written(grant.write, "skipped"))
        elif link.unanswered >= CHUNKS_IN_FLIGHT:
            raise ProtocolError(f"more than {CHUNKS_IN_FLIGHT} chunks were granted at once")
        else:
            link.unanswered += 1
            self._queue(link, grant)

    def admit_early(self, member: Member) -> None:
        """Queue the early grants whose rows are ready, a few at a time so others get a turn."""
        if member.outgoing is None:
            return
        for grant in list(member.early):
            if member.early_admitted == CHUNKS_IN_FLIGHT:
                return
            if (ready := _as_offered(grant, member.link, member.outgoing)) is not None:
                member.early.remove(grant)
                member.early_admitted += 1
                self._queue(member.link, ready)

    def skip_early(self, member: Member) -> None:
        """Decode holds memory for each early grant until it is answered."""
        for grant in member.early:
            self._send(member.link, m.Written(grant.write, "skipped"))
        member.early.clear()

    def lose_link(self, link: DecodeLink) -> None:
        self._turns.pop(link, None)
        # Decode will not use what these carry, so their slots can go to others. A write that is
        # still being gathered keeps its slots, and ends without going on the wire.
        for write in self.writes:
            if write.link is link and write.gathered:
                self._free_slots(write)

    def next_write(self, now: float) -> Write | None:
        for link in list(self._turns):
            while link.grants and self._can_start(link):
                write = self._start(link, link.grants[0], now)
                self._turns[link] = self._turns.pop(link)
                if write is not None:
                    return write
            if not link.grants:
                del self._turns[link]
        return None

    def conclude(self, write: Write, outcome: m.Outcome, digests: bytes, now: float) -> None:
        del self.writes[write]
        link, granted = write.link, write.granted
        link.writing -= 1
        tally = self._overdue if write.overdue else self._running
        tally -= Counter([link.hello.epoch])
        self._free_slots(write)
        granted.end_part(write.grant.chunk.first_piece, outcome, digests)
        started = write.outgoing.started
        self._answer_if_complete(link, granted, 0.0 if started is None else max(0.0, now - started))

    def newly_overdue(self, now: float) -> list[Write]:
        """They stop counting as in flight, so that they cannot shut their peer out for good."""
        late = [write for write in self.writes if write.deadline <= now and not write.overdue]
        for write in late:
            write.overdue = True
            self._running -= Counter([write.link.hello.epoch])
            self._overdue[write.link.hello.epoch] += 1
        return late

    def _queue(self, link: DecodeLink, grant: m.Grant) -> None:
        link.grants.append(Granted(grant, grant.chunk))
        self._turns[link] = None

    def _can_start(self, link: DecodeLink) -> bool:
        if self._running[link.hello.epoch] >= CHUNKS_IN_FLIGHT:
            return False
        if link.grants[0].grant.chunk.direct:
            return True
        # A running write will soon free its slots, which is better than a sliver of a chunk.
        enough = self._room(link) >= self.slots.chunk_slots(len(link.seats))
        return self.slots.free > 0 and (enough or not link.slots_held)

    def _room(self, link: DecodeLink) -> int:
        """The slots that `link` may still take, so that a slow peer cannot take them all."""
        peers = {link, *(write.link for write in self.writes if write.slot is not None)}
        return self.slots.allowance(len(peers), len(link.seats)) - link.slots_held

    def _start(self, link: DecodeLink, granted: Granted, now: float) -> Write | None:
        member, write = link.members.get(granted.grant.generation), None
        if member is not None and (stuck := self._overdue[link.hello.epoch]) >= MAX_OVERDUE_WRITES:
            detail = f"{stuck} earlier writes to this decode rank are stuck in Mooncake"
            self._fail(member, failure("write_failed", detail, link.hello.name))
        elif member is not None:
            try:
                write = self._next_part(link, granted, member.outgoing)
            except ProtocolError as error:
                self._fail(member, failure("protocol", error, link.hello.name))
        if write is None:
            link.grants.popleft()
            granted.skip_rest()
            self._answer_if_complete(link, granted, 0.0)
            return None
        if granted.unsent is None:
            link.grants.popleft()
        write.deadline = now + self._limits.write_timeout
        self.writes[write] = None
        link.writing += 1
        link.slots_held += write.slots
        self._running[link.hello.epoch] += 1
        return write

    def _next_part(self, link: DecodeLink, granted: Granted, outgoing: Outgoing | None) -> Write:
        """All that is left of the grant, or as much of it as our free slots hold."""
        if outgoing is None or granted.unsent is None:
            raise ProtocolError("a chunk was granted before it was offered")
        part, rest, run = granted.unsent, None, range(0)
        band, slot_bytes = granted_band(link, granted.grant.chunk), self._staging.slot_bytes
        if not part.direct:
            wanted = min(ceil_div(part.size(band), slot_bytes), self._room(link))
            run = self.slots.take_run(max(1, wanted))
        try:
            if run and part.start < part.stop:
                part, rest = part.split(band, len(run) * slot_bytes)
            write = prepare_write(
                *(link, replace(granted.grant, chunk=part), outgoing, self._sources, self._staging),
                slot=run.start if run else None,
                slots=len(run),
                granted=granted,
                most_descriptors=self._limits.chunks.descriptors,
            )
        except ProtocolError:
            self.slots.give_back(run.start, len(run))
            raise
        granted.unsent = rest
        granted.running += 1
        return write

    def _answer_if_complete(self, link: DecodeLink, granted: Granted, seconds: float) -> None:
        if granted.running or granted.unsent is not None:
            return
        grant = granted.grant
        answer = m.Written(grant.write, granted.outcome, granted.joined_digests(), seconds)
        member = link.members.get(grant.generation)
        if not grant.early:
            link.unanswered -= 1
        elif member is not None:
            member.early_admitted -= 1
            self.admit_early(member)
            idle_on_decode = grant.chunk.direct and not grant.checksum and answer.outcome == "done"
            if idle_on_decode and member.early_admitted:
                # It rides with the next message, so that decode's scheduler is interrupted once.
                link.channel.put(answer)
                return
        self._send(link, answer)

    def _free_slots(self, write: Write) -> None:
        if write.slot is not None:
            self.slots.give_back(write.slot, write.slots)
            write.link.slots_held -= write.slots
            write.slot = None


def _as_offered(grant: m.Grant, link: DecodeLink, outgoing: Outgoing) -> m.Grant | None:
    """An early grant cut to the prompt's length, or None while its rows have not been offered.

    If they never are, the two sides' prompts differ, and decode ends the request.
    """
    chunk = grant.chunk
    if not 0 <= chunk.band < len(link.plan):
        return grant
    stream = link.plan[chunk.band].stream
    offered = outgoing.readable.get(stream)
    if not offered or chunk.start >= offered[-1].stop:
        return None
    if chunk.stop <= offered[-1].stop:
        return grant
    if stream != KV or outgoing.status is not Status.TRANSFERRING:
        return None
    chunk = chunk.ending_by(offered[-1].stop)
    return replace(grant, chunk=chunk, rows=grant.rows[: len(chunk.breaks or ()) + 1])
