"""A request as SGLang sees it: its status, and why it failed."""

import enum
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.timeline import Step, Timeline
from sgl_disagg_ext.protocol.transitions import PREFILL_REQUEST, Stateful

MAX_DETAIL = 2000


class Status(enum.IntEnum):
    """Numbered like SGLang's `KVPoll`, which takes the minimum over a server's ranks."""

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


# What SGLang sees of each state in `PREFILL_REQUEST` and `DECODE_REQUEST`.
_STATUSES = {
    **dict.fromkeys(("waiting", "matched", "routing"), Status.BOOTSTRAPPING),
    **dict.fromkeys(("computing", "opened"), Status.WAITING_FOR_INPUT),
    **dict.fromkeys(("offered", "receiving", "storing_aux"), Status.TRANSFERRING),
    **dict.fromkeys(("draining", "draining_aux", "failed"), Status.FAILED),
    "succeeded": Status.SUCCESS,
}
# The statuses of a request that has not ended, as an error names them.
_STAGES = {
    Status.BOOTSTRAPPING: "handshake",
    Status.WAITING_FOR_INPUT: "waiting",
    Status.TRANSFERRING: "transfer",
}

Cause = Literal[
    "aborted",
    "rejected",
    "unreachable",
    "peer_lost",
    "mismatch",
    "timeout",
    "duplicate_room",
    "write_failed",
    "checksum",
    "protocol",
    "recompute",
    "no_slots",
    "internal",
]


class Failure(Struct, frozen=True):
    cause: Cause
    detail: Annotated[str, Meta(max_length=MAX_DETAIL)]
    peer: Annotated[str, Meta(max_length=MAX_DETAIL)] = ""
    stage: Annotated[str, Meta(max_length=32)] = ""

    def __str__(self) -> str:
        facts = {"stage": self.stage, "peer": self.peer}
        where = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
        return f"{self.cause} ({where}): {self.detail}" if where else f"{self.cause}: {self.detail}"


def failure(cause: Cause, detail: object, peer: str = "") -> Failure:
    """A failure whose text fits a message and stays on one log line."""
    return Failure(cause, _one_line(str(detail)), _one_line(peer))


def _one_line(text: str) -> str:
    text = text[:MAX_DETAIL]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def lost_peer(peer_timeout: float) -> Failure:
    detail = f"the peer exited, or was frozen or cut off for {peer_timeout:g} s"
    return failure("peer_lost", detail)


class Room(Stateful, table=PREFILL_REQUEST):
    """One request on one rank. The state machine changes its state, and the scheduler reads it."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.status = Status.BOOTSTRAPPING
        self.failure: Failure | None = None
        self.deadline = float("inf")
        self.started: float | None = None
        self.seconds: float | None = None
        self.bytes = 0
        # They say which prompt it is, and are set before the state machine compares them.
        self.facts: Facts = {}
        # The rest is only for the log, the metrics and the trace.
        self.rid = ""
        # The other server's address, and whether that has answered.
        self.peer, self.met_peer = "", False
        self.timeline = Timeline()
        # It is given the room, its steps and the time of its end.
        self.trace: Callable[[Room, list[Step], float], None] | None = None

    @property
    def ended(self) -> bool:
        return self.status not in _STAGES

    def on(self, event: str) -> None:
        super().on(event)
        self.status = _STATUSES[self.state]

    def fail(self, why: Failure, peer: str = "") -> Failure:
        detail, peer = _one_line(why.detail), _one_line(why.peer or peer)
        self.failure = Failure(why.cause, detail, peer, _STAGES[self.status])
        self.on("fail")
        return self.failure

    def succeed(self, now: float) -> None:
        self.seconds = 0.0 if self.started is None else now - self.started
        self.on("succeed")
