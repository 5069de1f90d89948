"""Where the sender's request and its receivers wait for each other, in any order.

A meeting that fails is remembered until everyone has turned up, so that latecomers learn of it
at once. Someone who turns up a second time begins the room's next use, unless the room failed
because two requests used it at once.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.limits import MAX_ROOMS
from sgl_disagg_ext.protocol.outgoing import Meeting, Outgoing, Upload
from sgl_disagg_ext.protocol.states import Stage

# A seat is a receiver's rank, or one of these. The second stands for ranks that are not known yet.
_SENDER, _RECEIVERS = -1, -2


class OneSided(NamedTuple):
    room: int
    lacks_sender: bool
    began: float
    # From when the other side's request must exist. A recompute is sent only once it has pages.
    expected_since: float | None


class _Failed(NamedTuple):
    why: Failure
    began: float
    when: float
    # How often someone has yet to come for each seat.
    awaited: Counter[int]


class Lobby:
    def __init__(self) -> None:
        self.waiting: dict[int, Meeting] = {}
        self._failed: OrderedDict[int, _Failed] = OrderedDict()

    def __len__(self) -> int:
        return len(self.waiting) + len(self._failed)

    def join(self, room: int, party: Outgoing | Upload, now: float) -> Failure | None:
        """Gives the party its meeting. If that cannot go on, the caller must end it."""
        why, new = self._reason_to_refuse(room, party), Meeting(room, now)
        meeting = party.meeting = new if why else self.waiting.setdefault(room, new)
        if isinstance(party, Outgoing):
            is_duplicate = bool(meeting.requests)
            meeting.requests.append(party)
        else:
            is_duplicate = any(
                _seat(other) == _seat(party) or other.link.partners != party.link.partners
                for other in meeting.uploads
            )
            meeting.uploads.append(party)
        if is_duplicate:
            # Either could be the one that the other side means, so neither is served.
            return failure("duplicate_room", f"two requests use bootstrap_room {room} at once")
        return why

    def take_if_complete(self, meeting: Meeting) -> bool:
        uploads = meeting.uploads
        requested = sum(upload.state is Stage.REQUESTED for upload in uploads)
        if not (meeting.requests and uploads and requested == len(uploads[0].link.partners)):
            return False
        del self.waiting[meeting.room]
        return True

    def note_failure(self, meeting: Meeting, why: Failure, now: float) -> None:
        room, uploads = meeting.room, meeting.uploads
        if self.waiting.get(room) is not meeting:
            return
        del self.waiting[room]
        seats = [_SENDER, *(uploads[0].link.partners if uploads else [_RECEIVERS])]
        if len(self._failed) >= MAX_ROOMS:
            self._failed.popitem(last=False)
        uses = 2 if why.cause == "duplicate_room" else 1
        self._failed[room] = _Failed(why, meeting.began, now, Counter(dict.fromkeys(seats, uses)))
        self._came(room, [*map(_seat, meeting.requests), *map(_seat, uploads)])

    def stop_awaiting(self, room: int, sender: bool) -> None:
        """That side's request will never come."""
        if failed := self._failed.get(room):
            seats = failed.awaited.elements()
            self._came(room, [seat for seat in seats if (seat == _SENDER) == sender])

    def one_sided(self) -> Iterator[OneSided]:
        for room, meeting in self.waiting.items():
            if not meeting.requests:
                yield OneSided(room, True, meeting.began, meeting.uploads[0].requested_at)
            elif not meeting.uploads:
                yield OneSided(room, False, meeting.began, meeting.began)
        for room, failed in self._failed.items():
            yield OneSided(room, failed.awaited[_SENDER] > 0, failed.began, failed.when)

    def forget_failures(self, before: float) -> None:
        while self._failed and next(iter(self._failed.values())).when <= before:
            self._failed.popitem(last=False)

    def _reason_to_refuse(self, room: int, party: Outgoing | Upload) -> Failure | None:
        if failed := self._failed.get(room):
            awaited, seat = failed.awaited, _seat(party)
            if isinstance(party, Upload) and _RECEIVERS in awaited:
                awaited.update(dict.fromkeys(party.link.partners, awaited.pop(_RECEIVERS)))
            if failed.why.cause == "duplicate_room" and not awaited[seat]:
                # This is one more request in the room, so everyone is awaited once more.
                awaited.update({*awaited, seat})
            if awaited[seat]:
                self._came(room, [seat])
                return failed.why
            del self._failed[room]
        if room in self.waiting or len(self.waiting) < MAX_ROOMS:
            return None
        return failure("rejected", f"{MAX_ROOMS} rooms are already waiting on this rank")

    def _came(self, room: int, seats: Iterable[int]) -> None:
        awaited = self._failed[room].awaited
        for seat in seats:
            awaited[seat] -= awaited[seat] > 0
        if not awaited.total():
            del self._failed[room]


def _seat(party: Outgoing | Upload) -> int:
    return _SENDER if isinstance(party, Outgoing) else party.link.hello.shard.group_rank
