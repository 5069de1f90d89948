"""Where a prefill request and its decode ranks wait for each other, in any order.

A meeting that fails is remembered until everyone has turned up, so that latecomers learn of it
at once. Someone who turns up a second time starts the room's next generation.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from sgl_disagg_ext.layout.pairing import Seat
from sgl_disagg_ext.protocol.limits import MAX_ROOMS
from sgl_disagg_ext.protocol.outgoing import Member, Outgoing
from sgl_disagg_ext.protocol.states import Failure, failure


@dataclass
class Meeting:
    outgoing: Outgoing | None = None
    members: dict[Seat, Member] = field(default_factory=dict)


@dataclass
class FailedMeeting:
    why: Failure
    expires: float
    prefill_came: bool
    # None until a decode rank has told us the shape of its group.
    awaited: set[Seat] | None


class Lobby:
    def __init__(
        self, memory_seconds: float, turn_away: Callable[[Outgoing | Member, Failure], None]
    ) -> None:
        self._memory_seconds = memory_seconds
        self._turn_away = turn_away
        self._waiting: dict[int, Meeting] = {}
        self._failed: dict[int, FailedMeeting] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._failed)

    def add_outgoing(self, outgoing: Outgoing, now: float) -> None:
        room = outgoing.room
        if why := self._earlier_failure_for_prefill(room) or self._no_space(room):
            self._turn_away(outgoing, why)
            return
        meeting = self._waiting.setdefault(room, Meeting())
        if meeting.outgoing is None:
            meeting.outgoing = outgoing
        else:
            self._fail_duplicate(outgoing, now)

    def add_member(self, member: Member, now: float) -> None:
        room, seat = member.room, member.link.hello.shard.seat
        failed = self._failed.get(room)
        if failed is not None:
            if failed.awaited is None:
                failed.awaited = set(member.link.seats)
            if seat in failed.awaited:
                failed.awaited.remove(seat)
                self._forget_if_complete(room)
                self._turn_away(member, failed.why)
                return
            del self._failed[room]
        if why := self._no_space(room):
            self._turn_away(member, why)
            return
        members = self._waiting.setdefault(room, Meeting()).members
        if seat in members or any(m.link.seats != member.link.seats for m in members.values()):
            self._fail_duplicate(member, now)
        else:
            members[seat] = member

    def take_if_complete(self, room: int) -> tuple[Outgoing, list[Member]] | None:
        meeting = self._waiting.get(room)
        if meeting is None or meeting.outgoing is None or not meeting.members:
            return None
        members = list(meeting.members.values())
        if len(members) < len(members[0].link.seats) or any(m.prefix is None for m in members):
            return None
        del self._waiting[room]
        return meeting.outgoing, members

    def fail(self, room: int, why: Failure, now: float) -> None:
        """Turn away everyone who is waiting in `room`, and whoever comes for it later."""
        meeting = self._waiting.pop(room, Meeting())
        awaited = None
        for member in meeting.members.values():
            awaited = set(member.link.seats - meeting.members.keys())
            self._turn_away(member, why)
        if meeting.outgoing is not None:
            self._turn_away(meeting.outgoing, why)
        self._failed.pop(room, None)
        if len(self._failed) >= MAX_ROOMS:
            del self._failed[next(iter(self._failed))]
        expires = now + self._memory_seconds
        self._failed[room] = FailedMeeting(why, expires, meeting.outgoing is not None, awaited)
        self._forget_if_complete(room)

    def reject(self, room: int, side: str, why: Failure, now: float) -> None:
        """`side` will never come to `room`."""
        if room not in self._failed:
            self.fail(room, why, now)
        if (failed := self._failed.get(room)) is not None:
            if side == "prefill":
                failed.prefill_came = True
            else:
                failed.awaited = set()
            self._forget_if_complete(room)

    def expire(self, now: float) -> None:
        while self._failed and self._failed[oldest := next(iter(self._failed))].expires <= now:
            del self._failed[oldest]

    def _earlier_failure_for_prefill(self, room: int) -> Failure | None:
        failed = self._failed.get(room)
        if failed is None:
            return None
        if failed.prefill_came:
            del self._failed[room]
            return None
        failed.prefill_came = True
        self._forget_if_complete(room)
        return failed.why

    def _forget_if_complete(self, room: int) -> None:
        failed = self._failed[room]
        if failed.prefill_came and failed.awaited == set():
            del self._failed[room]

    def _no_space(self, room: int) -> Failure | None:
        if room in self._waiting or len(self._waiting) < MAX_ROOMS:
            return None
        return failure("rejected", f"{MAX_ROOMS} rooms are already waiting on this prefill rank")

    def _fail_duplicate(self, newcomer: Outgoing | Member, now: float) -> None:
        # Either could be the one that the other side means, so neither is served.
        why = failure("duplicate_room", f"two requests use bootstrap_room {newcomer.room} at once")
        self.fail(newcomer.room, why, now)
        self._turn_away(newcomer, why)
