"""Where a prefill request and its decode ranks wait for each other, in any order.

A meeting that fails is remembered until everyone has turned up, so that latecomers learn of it
at once. Someone who turns up a second time starts the room's next generation, unless the
room failed because two requests used it at once.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sgl_disagg_ext.protocol.limits import MAX_ROOMS
from sgl_disagg_ext.protocol.outgoing import DecodeMember, Outgoing
from sgl_disagg_ext.protocol.states import Failure, failure


@dataclass
class Meeting:
    outgoing: Outgoing | None = None
    members: dict[int, DecodeMember] = field(default_factory=dict)


class _Failed(NamedTuple):
    why: Failure
    expires: float
    # How often each party has yet to come: "prefill", and each of decode's ranks. The party
    # "decode" stands for ranks that are not known yet.
    awaited: Counter[int | str]


class Lobby:
    def __init__(
        self, memory_seconds: float, turn_away: Callable[[Outgoing | DecodeMember, Failure], None]
    ) -> None:
        self._memory_seconds = memory_seconds
        self._turn_away = turn_away
        self._waiting: dict[int, Meeting] = {}
        self._failed: dict[int, _Failed] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._failed)

    def meeting(self, room: int) -> Meeting:
        return self._waiting.get(room) or Meeting()

    def add_outgoing(self, outgoing: Outgoing, now: float) -> None:
        if why := self._reason_to_refuse(outgoing.room, "prefill"):
            self._turn_away(outgoing, why)
        elif (meeting := self._waiting.setdefault(outgoing.room, Meeting())).outgoing is None:
            meeting.outgoing = outgoing
        else:
            self._fail_duplicate(outgoing, "prefill", now)

    def add_member(self, member: DecodeMember, now: float) -> None:
        rank, partners = member.link.hello.shard.group_rank, member.link.partners
        if (failed := self._failed.get(member.room)) and "decode" in failed.awaited:
            failed.awaited.update(dict.fromkeys(partners, failed.awaited.pop("decode")))
        if why := self._reason_to_refuse(member.room, rank):
            self._turn_away(member, why)
            return
        members = self._waiting.setdefault(member.room, Meeting()).members
        if rank in members or any(other.link.partners != partners for other in members.values()):
            self._fail_duplicate(member, rank, now)
        else:
            members[rank] = member

    def take_if_complete(self, room: int) -> tuple[Outgoing, list[DecodeMember]] | None:
        meeting = self._waiting.get(room)
        if meeting is None or meeting.outgoing is None or not meeting.members:
            return None
        members = list(meeting.members.values())
        if sum(member.state == "requested" for member in members) < len(members[0].link.partners):
            return None
        del self._waiting[room]
        return meeting.outgoing, members

    def fail(self, room: int, why: Failure, now: float, requests: int = 1) -> None:
        """Turn away everyone who is waiting in `room`, and whoever comes for it later."""
        meeting = self._waiting.pop(room, Meeting())
        members = list(meeting.members.values())
        parties: list[int | str] = [*members[0].link.partners] if members else ["decode"]
        awaited = Counter(dict.fromkeys(["prefill", *parties], requests))
        self._failed.pop(room, None)
        if len(self._failed) >= MAX_ROOMS:
            del self._failed[next(iter(self._failed))]
        self._failed[room] = _Failed(why, now + self._memory_seconds, awaited)
        self._came(room, [*meeting.members, *(["prefill"] if meeting.outgoing else [])])
        for party in (*members, meeting.outgoing):
            if party is not None:
                self._turn_away(party, why)

    def reject(self, room: int, side: str, why: Failure, now: float) -> None:
        """`side` will never come to `room`."""
        if room not in self._failed:
            self.fail(room, why, now)
        if failed := self._failed.get(room):
            self._came(room, {side} if side == "prefill" else failed.awaited.keys() - {"prefill"})

    def expire(self, now: float) -> None:
        while self._failed and self._failed[oldest := next(iter(self._failed))].expires <= now:
            del self._failed[oldest]

    def _reason_to_refuse(self, room: int, newcomer: int | str) -> Failure | None:
        if failed := self._failed.get(room):
            if failed.why.cause == "duplicate_room" and not failed.awaited[newcomer]:
                # This is one more request in the room, so everyone is awaited once more.
                failed.awaited.update({*failed.awaited, newcomer})
            if failed.awaited[newcomer]:
                self._came(room, [newcomer])
                return failed.why
            del self._failed[room]
        if room in self._waiting or len(self._waiting) < MAX_ROOMS:
            return None
        return failure("rejected", f"{MAX_ROOMS} rooms are already waiting on this prefill rank")

    def _came(self, room: int, parties: Iterable[int | str]) -> None:
        awaited = self._failed[room].awaited
        awaited.subtract([party for party in parties if awaited[party]])
        if not awaited.total():
            del self._failed[room]

    def _fail_duplicate(
        self, newcomer: Outgoing | DecodeMember, party: int | str, now: float
    ) -> None:
        # Either could be the one that the other side means, so neither is served.
        why = failure("duplicate_room", f"two requests use bootstrap_room {newcomer.room} at once")
        self.fail(newcomer.room, why, now, requests=2)
        self._came(newcomer.room, [party])
        self._turn_away(newcomer, why)
