"""Ends a request that reached only one of its two servers.

A server's door is its HTTP or engine entry point. Each door tells the prefill's bootstrap service
which requests it has turned down, and which have been inside for a while. A rank that has half of
a request asks there about the other half. A busy scheduler, a pause, a slow tokenizer or a wait for
pages all lie behind the door, so they fail nothing.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import astuple

from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS, MAX_ROOMS
from sgl_disagg_ext.protocol.lobby import OneSided
from sgl_disagg_ext.protocol.sender import Sender

Role = Literal["prefill", "decode"]
V = TypeVar("V")

# A door reports this often, and each request that has been inside for this long.
REPORT_SECONDS = 3.0
# A rank asks this often, about requests that have waited for `_FIRST_ASK_SECONDS`.
_ASK_SECONDS, _FIRST_ASK_SECONDS = 1.0, 0.2
_REJECTION_SECONDS = 300.0
ROOMS_AT_ONCE, REASONS_AT_ONCE, LONGEST_REASON = 8192, 256, 500

RoomNumber = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Reason = Annotated[str, Meta(max_length=LONGEST_REASON)]


class Rejection(Struct, frozen=True):
    room: RoomNumber
    reason: Reason


class DoorReport(Struct, frozen=True):
    role: Role
    inside: Annotated[list[RoomNumber], Meta(max_length=ROOMS_AT_ONCE)] = []
    rejected: Annotated[list[Rejection], Meta(max_length=REASONS_AT_ONCE)] = []
    # Requests may be queueing in front of the door, where it cannot see them.
    is_blocked: bool = False


class Missing(Struct, frozen=True):
    """The half of a request that the server `role` should have had for `seconds`."""

    room: RoomNumber
    role: Role
    seconds: int
    # How long ago this use of the room began.
    milliseconds: Annotated[int, Meta(ge=0, lt=1 << 62)]


class Verdict(Struct, frozen=True):
    missing: Missing
    failure: Failure


Question = Annotated[list[Missing], Meta(max_length=ROOMS_AT_ONCE)]
Verdicts = list[Verdict]


class DoorLog:
    """What the doors have told one prefill's bootstrap service."""

    def __init__(self, patience: float = GRACE_SECONDS) -> None:
        self._patience = patience
        # Each has the time at which it is forgotten. A rejection also has its reason.
        self._inside: OrderedDict[tuple[Role, int], tuple[float, None]] = OrderedDict()
        self._rejected: OrderedDict[tuple[Role, int], tuple[float, str]] = OrderedDict()
        # When each of the latest rejections was first told to a rank.
        self._told: OrderedDict[tuple[Role, int], tuple[float, float]] = OrderedDict()
        self._blocked = {"prefill": float("-inf"), "decode": float("-inf")}
        self._last_asked = float("-inf")

    def note(self, report: DoorReport, now: float) -> None:
        role, other = report.role, _other(report.role)
        if report.is_blocked:
            self._blocked[role] = now
        for room in report.inside:
            self._rejected.pop((role, room), None)
            _keep(self._inside, (role, room), (now + self._patience, None), now)
        for room, reason in map(astuple, report.rejected):
            self._told.pop((role, room), None)
            # If both servers have turned it down, nobody waits for it.
            if (other, room) in self._told or self._rejected.pop((other, room), None) is None:
                _keep(self._rejected, (role, room), (now + _REJECTION_SECONDS, reason), now)

    def judge(self, question: Iterable[Missing], now: float) -> Verdicts:
        if now > self._last_asked + REPORT_SECONDS:
            # This process may have been held up, with reports still waiting to be read.
            self._blocked = dict.fromkeys(self._blocked, now)
        self._last_asked = now
        return [Verdict(each, why) for each in question if (why := self._verdict(each, now))]

    def _verdict(self, missing: Missing, now: float) -> Failure | None:
        role, key = missing.role, (missing.role, missing.room)
        until, reason = self._rejected.get(key, (now, ""))
        _, told = self._told.get(key, (now, now))
        # A use of the room that began after the rejection was told is another request.
        if until > now and now - missing.milliseconds / 1000 <= told:
            _keep(self._told, key, (until, told), now)
            return failure("rejected", f"{role} turned the request down: {reason}", role)
        waited = min(missing.seconds, now - self._blocked[role])
        if waited < self._patience or self._inside.get(key, (now,))[0] > now:
            return None
        detail = (
            f"the request did not reach {role} within {self._patience:g} s "
            f"(SGL_DISAGG_ONE_SIDED_TIMEOUT); it may have gone to a {role} server that was down"
        )
        return failure("peer_lost", detail, role)


class Asker:
    """Decides when to ask, and about what."""

    def __init__(self) -> None:
        self._next = 0.0

    def question(self, halves: Iterable[OneSided], now: float) -> Question:
        if now < self._next:
            return []
        missing = (
            Missing(
                room,
                _role(lacks_sender),
                0 if expected is None else int(now - expected),
                int(1000 * (now - began)),
            )
            for room, lacks_sender, began, expected in halves
            if now >= began + _FIRST_ASK_SECONDS and 0 < room < 1 << 63
        )
        if question := list(islice(missing, ROOMS_AT_ONCE)):
            self._next = now + _ASK_SECONDS
        return question


class LobbyWatch:
    """Asks for a prefill rank. `ask` must not block, and reports the verdicts or an exception."""

    def __init__(
        self,
        sender: Sender,
        ask: Callable[[Question, Callable[[Verdicts | Exception], None]], None],
    ) -> None:
        self._sender, self._ask, self._asker = sender, ask, Asker()
        self._is_asking = False

    def tick(self) -> None:
        halves = self._sender.lobby.one_sided()
        if not self._is_asking and (
            question := self._asker.question(halves, self._sender.local.now)
        ):
            self._is_asking = True
            self._ask(question, self._hear)

    def _hear(self, verdicts: Verdicts | Exception) -> None:
        self._is_asking, lobby = False, self._sender.lobby
        for missing, why in map(astuple, [] if isinstance(verdicts, Exception) else verdicts):
            meeting, lacks_sender = lobby.waiting.get(missing.room), missing.role == "prefill"
            if meeting is not None and not (meeting.requests if lacks_sender else meeting.uploads):
                self._sender.end(meeting, why)
            lobby.stop_awaiting(missing.room, lacks_sender)


def _role(is_sender: bool) -> Role:
    return "prefill" if is_sender else "decode"


def _other(role: Role) -> Role:
    return _role(role != "prefill")


def _keep(
    log: OrderedDict[tuple[Role, int], tuple[float, V]],
    key: tuple[Role, int],
    entry: tuple[float, V],
    now: float,
) -> None:
    log[key] = entry
    log.move_to_end(key)
    while len(log) > MAX_ROOMS or next(iter(log.values()))[0] <= now:
        log.popitem(last=False)
