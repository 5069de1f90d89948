"""Ends requests that a restart has left on one side only, long before their timeout.

Nobody can report such a request, because the process that was sent its other half is gone. So
around a restart, the other half gets only a short time to turn up on prefill.
"""

from collections import deque

from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.outgoing import DecodeMember
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import failure

# A server's HTTP port opens within this time of its ranks.
_STARTING_SECONDS = 30.0


class Orphans:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._started: float | None = None
        self._opened_while_starting: deque[tuple[float, DecodeMember]] = deque()
        self._last_lost = float("-inf"), ""

    def opened(self, member: DecodeMember) -> None:
        now = self._sender.now
        if self._started is None or now < self._started + _STARTING_SECONDS:
            self._opened_while_starting.append((now + GRACE_SECONDS, member))

    def lost(self, decode: str) -> None:
        self._last_lost = self._sender.now, decode

    def tick(self) -> None:
        if self._started is None:
            self._started = self._sender.now
        self._end_those_on_decode_only()
        self._end_those_on_prefill_only()

    def _end_those_on_decode_only(self) -> None:
        lobby, now, waiting = self._sender.lobby, self._sender.now, self._opened_while_starting
        while waiting and waiting[0][0] <= now:
            _, member = waiting.popleft()
            if member.state in ("opened", "requested") and not lobby.meeting(member.room).outgoing:
                detail = (
                    f"prefill has just started, and did not get the request within "
                    f"{GRACE_SECONDS:g} s; it was probably sent while prefill was down"
                )
                lobby.fail(member.room, failure("peer_lost", detail), now)

    def _end_those_on_prefill_only(self) -> None:
        """A router keeps sending to a dead decode until its health checks have failed."""
        sender, (lost_at, decode) = self._sender, self._last_lost
        timeout = sender.limits.bootstrap_timeout
        if sender.now > lost_at + timeout:
            return
        detail = (
            f"no decode rank named the request within {GRACE_SECONDS:g} s; "
            "it was probably sent to the decode that has just gone"
        )
        for outgoing in [room for room in sender.rooms if room.state == "waiting"]:
            overdue = sender.now >= outgoing.deadline - timeout + GRACE_SECONDS
            if overdue and not sender.lobby.meeting(outgoing.room).members:
                sender.fail(outgoing, failure("peer_lost", detail, decode))
