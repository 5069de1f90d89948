"""Keeps each grant until its KV is final, turns it into writes, and answers it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sgl_disagg_ext.errors import DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import Failure, failure, failure_from
from sgl_disagg_ext.protocol.limits import MAX_GRANTS, MAX_OVERDUE_WRITES
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.outgoing import HeldGrant, Meeting, Uplink, Upload
from sgl_disagg_ext.protocol.parts import Part, check_grant, cut_final_parts
from sgl_disagg_ext.protocol.states import Stage, Status
from sgl_disagg_ext.protocol.writes import Write, is_digested


@dataclass(eq=False)
class Writing:
    local: Local
    fail: Callable[[Meeting, Failure], None]
    writes: dict[Write, None] = field(default_factory=dict)
    # Links that may be able to start a write, in the order of their turns.
    _due: OrderedDict[Uplink, None] = field(default_factory=OrderedDict)
    # Writes are counted by the peer's epoch, because those of a lost link are still on the wire.
    _running: Counter[str] = field(default_factory=Counter)
    _waiting_for_writes: dict[str, dict[Uplink, None]] = field(default_factory=dict)
    _overdue: set[Write] = field(default_factory=set)

    def wake(self, link: Uplink) -> None:
        self._due[link] = None

    def hear(self, link: Uplink, grant: m.Grant) -> None:
        if (upload := link.uploads.get(grant.generation)) is None:
            link.send(m.Written(grant.number, "skipped"))
            return
        if len(upload.grants) >= MAX_GRANTS:
            raise ProtocolError(f"more than {MAX_GRANTS} chunks were granted at once")
        upload.grants[held := HeldGrant(upload, grant)] = None
        if grant.last:
            upload.granted_attempt = max(upload.granted_attempt, grant.attempt)
        try:
            check_grant(self.local, link, grant)
        except ProtocolError as error:
            self.fail(upload.meeting, failure_from(error, link.name))
        else:
            self._advance(held)

    def advance(self, upload: Upload) -> None:
        """Call this when more of the upload's KV is final, or when it has ended."""
        for held in list(upload.grants):
            self._advance(held)

    def next_write(self) -> Write | None:
        """Links take turns, and so do the grants of a link."""
        while self._due:
            link, _ = self._due.popitem(last=False)
            if link.turns and self._running[link.hello.epoch] >= CHUNKS_IN_FLIGHT:
                self._waiting_for_writes.setdefault(link.hello.epoch, {})[link] = None
            elif link.turns and (write := self._start(link, next(iter(link.turns)))):
                self.wake(link)
                return write
        return None

    def left_staging(self, write: Write) -> None:
        """Its gather has ended. The receiver discards what a lost link carries, so the slots
        of such a write can be reused even while the wire reads them.
        """
        write.is_on_wire = True
        if write.link.closed:
            self._free_slots(write)

    def lose_link(self, link: Uplink) -> None:
        for write in link.writes:
            if write.is_on_wire:
                self._free_slots(write)

    def conclude(self, write: Write, outcome: m.Outcome, digests: Sequence[bytes]) -> None:
        """There is one of `digests` for each of `write.digested`."""
        del self.writes[write]
        write.link.writes.remove(write)
        self._free_slots(write)
        if write in self._overdue:
            self._overdue.remove(write)
        else:
            self._stop_counting(write)
        digested = (each for each in write.parts if is_digested(*each))
        for (held, part), digest in zip(digested, digests, strict=False):
            held.digests[part.pieces.start] = digest
        for held, count in Counter(held for held, _ in write.parts).items():
            held.running -= count
            if outcome != "done":
                held.give_up(outcome)
            self._queue_or_answer(held)

    def newly_overdue(self) -> list[Write]:
        """These no longer count as in flight, or they would shut their peer out for good."""
        too_early = self.local.now - self.local.limits.write_timeout
        late = [w for w in self.writes if w.began <= too_early and w not in self._overdue]
        for write in late:
            self._overdue.add(write)
            self._stop_counting(write)
        return late

    def _advance(self, held: HeldGrant) -> None:
        upload, outgoing = held.upload, held.upload.outgoing
        if held not in upload.grants:
            return
        if upload.state is Stage.ENDED or (
            outgoing and held.grant.attempt != outgoing.source.attempt
        ):
            held.give_up()
        elif outgoing is not None and not (held.is_all_cut or held.parts):
            # While parts wait for the wire no more are cut, so the steps of a pass merge.
            try:
                cut_final_parts(self.local, held, outgoing.source)
                if outgoing.state is Status.TRANSFERRING and not held.is_all_cut:
                    stream, stop = (
                        upload.link.plan[held.grant.chunk.band].stream,
                        held.grant.chunk.stop,
                    )
                    raise LayoutError(
                        f"the rows of {stream} differ: {self.local.sender}'s end before {stop}"
                    )
            except DisaggError as error:
                self.fail(upload.meeting, failure_from(error, upload.link.name))
                return
        self._queue_or_answer(held)

    def _queue_or_answer(self, held: HeldGrant) -> None:
        link = held.upload.link
        if held.parts:
            link.turns.setdefault(held)
            self.wake(link)
            return
        link.turns.pop(held, None)
        if held.is_all_cut and not held.running:
            self._answer(held)

    def _answer(self, held: HeldGrant) -> None:
        upload, grant, outgoing, now = held.upload, held.grant, held.upload.outgoing, self.local.now
        del upload.grants[held]
        if outgoing is None or outgoing.started is None:
            upload.link.send(m.Written(grant.number, held.outcome, held.start))
            return
        digests = b"".join(part for _, part in sorted(held.digests.items()))
        times = max(0.0, now - outgoing.started), max(0.0, now - (held.first_write or now))
        facts = held.start, outgoing.source.rotation, digests
        # Of such an answer the receiver only takes note, and a later message is sure to follow.
        is_routine = held.outcome == "done" and not (grant.is_awaited or grant.checksum)
        is_all_granted = upload.granted_attempt == outgoing.source.attempt
        more = upload.grants or outgoing.state is not Status.TRANSFERRING
        urgent = not (is_routine and is_all_granted and more)
        upload.link.send(m.Written(grant.number, held.outcome, *facts, *times), urgent)

    def _start(self, link: Uplink, held: HeldGrant) -> Write | None:
        upload, part, run = held.upload, held.parts[0], None
        stuck = sum(late.link.hello.epoch == link.hello.epoch for late in self._overdue)
        if stuck >= MAX_OVERDUE_WRITES:
            detail = f"{stuck} earlier writes to this rank are stuck on the wire"
            self.fail(upload.meeting, failure("write_failed", detail, link.name))
            self.wake(link)
            return None
        if part.gathered and not (run := self.local.slots.take(link.holder, part.size)):
            return None
        write = Write(link, upload.meeting.requests[0], self.local.now, run)
        if run is not None:
            # It takes as many of the part's pieces as the slots hold.
            fitting = run.count * self.local.staging.slot_bytes * len(part.pieces) // part.size
            held.parts[0] = part._replace(pieces=part.pieces[:fitting])
            if rest := part.pieces[fitting:]:
                held.parts.insert(1, part._replace(pieces=rest))
            self._add(write, held)
        else:
            for each in (held, *upload.grants):
                while each.parts and self._fits(write, each.parts[0]):
                    self._add(write, each)
        if not link.writes:
            link.busy_since = self.local.now
        self.writes[write] = None
        link.writes.add(write)
        self._running[link.hello.epoch] += 1
        for each in {each: None for each, _ in write.parts if not each.is_all_cut}:
            self._advance(each)
        return write

    def _fits(self, write: Write, part: Part) -> bool:
        if part.gathered or part.digest_only or not write.parts:
            return not part.gathered
        limits, descriptors = self.local.limits.chunks, write.descriptors + part.descriptors
        fits_the_wire = descriptors <= (limits.descriptors or descriptors)
        return fits_the_wire and write.size + part.size <= limits.direct_bytes

    def _add(self, write: Write, held: HeldGrant) -> None:
        """The grant then goes to the back of its link's turns."""
        write.add(held, held.parts.popleft(), self.local)
        held.running += 1
        held.first_write = held.first_write or write.began
        del write.link.turns[held]
        if held.parts:
            write.link.turns[held] = None

    def _stop_counting(self, write: Write) -> None:
        epoch = write.link.hello.epoch
        self._running[epoch] -= 1
        if not self._running[epoch]:
            del self._running[epoch]
        self._due.update(self._waiting_for_writes.pop(epoch, {}))

    def _free_slots(self, write: Write) -> None:
        if write.run is not None:
            self.local.slots.give_back(write.run)
            write.run = None
