"""How a request's KV gets from one rank to another, and every state on the way.

The rank that has the KV runs a `Sender`, and the rank that wants it runs a `Receiver`. Neither
knows whether it serves prefill or decode, and neither has a clock, a thread or a socket. The caller
sets the time, feeds in an event, and then carries out the writes and messages that are due.

A request is an `Outgoing` on the sender and an `Incoming` on the receiver. At unequal TP sizes it
has several ranks on the other side, so it has one `Upload` or `Download` for each of them.

    receiver                                       sender
    Open, Request   "I have pages for room 7"  ->  meets its own request in the lobby, and computes
                                               <-  Offer     "these positions and layers are final"
    Grant           "write this chunk here"    ->  keeps the grant until it has all of the chunk
                                               <-  Written   "done", "failed" or "skipped"
    Done            "every byte is in place"   ->

Grants need not wait for offers. The receiver grants early as far as it can afford, so that the
sender writes the moment that it has the KV. Offers announce what is final. The last one always
comes, because it vouches for the pages and the weights, and carries the first token.

One rule keeps memory safe: nothing is written without a grant, and the grant's target is not reused
until the grant has been answered. A write cannot be cancelled. So after "failed", or if the link is
lost before the answer, the target is withheld until there is evidence that nothing can land there.

Say that the sender freezes in mid-write. After `peer_timeout` of silence its link is dropped, and
`Receiver.lose_link` fails the link's requests. The slots or pages of their unanswered grants are
withheld, and `downlinks.py` dials again and again. If the sender resumes, it answers `Flush` on the
new link once its old writes have ended. If it is killed, its port refuses the call. Either way, the
wire's fence then waits out what is in flight, and the memory is released. The sender's own pages
need no such care, because nobody uses what is written for a request that has failed.

Prefill can also pull a prompt's beginning from decode's cache. That is this same protocol on links
of its own, with decode as the sender. `pulls.py` has what it adds.

To add a message, define it in `messages.py`, and list it there under `ToSender` or `ToReceiver`.
One about a request gets a case in `Sender.hear` or `Receiver.hear`, and one about the link in
`uplinks.py` or `downlinks.py`. Raise `PROTOCOL_VERSION` if the last release has the current one.
"""

import enum
from collections.abc import Callable
from typing import Any

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.failures import Failure, one_line
from sgl_disagg_ext.protocol.timeline import Step, Timeline


class Status(enum.IntEnum):
    """Of a request. It is numbered like SGLang's `KVPoll`, which takes the least of all ranks."""

    FAILED = 0
    # The sender waits for the receiver's pages. The receiver waits for its links.
    BOOTSTRAPPING = 1
    # The sender's model computes. The receiver's scheduler looks for pages.
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


class Stage(enum.Enum):
    """Of an upload or a download."""

    OPENED = enum.auto()
    REQUESTED = enum.auto()
    # The sender has its own request, and all its receivers. Only a pipeline tells them so.
    MATCHED = enum.auto()
    # Only for a pipeline's first stage: every later stage has matched too.
    CLEARED = enum.auto()
    # Only for a download: the last offer has come.
    OFFERED = enum.auto()
    ENDED = enum.auto()


class GrantState(enum.Enum):
    """Of a grant, on the receiver."""

    ISSUED = enum.auto()
    # It has been answered, and is being scattered or checked.
    LANDING = enum.auto()
    # The sender may still write to its target.
    WITHHELD = enum.auto()
    # The sender will write no more, but bytes may be on their way.
    FENCING = enum.auto()
    RELEASED = enum.auto()


class LinkState(enum.Enum):
    """Of a link, on either of its ends."""

    NEW = enum.auto()
    # The receiver's wire is letting the sender's in.
    ADMITTING = enum.auto()
    # The sender makes a test write, and then the receiver looks for it.
    PROBING = enum.auto()
    OPEN = enum.auto()
    NEVER_OPENED = enum.auto()
    LOST = enum.auto()


NEXT: dict[enum.Enum, tuple[enum.Enum, ...]] = {
    Status.BOOTSTRAPPING: (Status.WAITING_FOR_INPUT, Status.FAILED),
    Status.WAITING_FOR_INPUT: (Status.TRANSFERRING, Status.FAILED),
    Status.TRANSFERRING: (Status.SUCCESS, Status.FAILED),
    Stage.OPENED: (Stage.REQUESTED, Stage.ENDED),
    Stage.REQUESTED: (Stage.MATCHED, Stage.OFFERED, Stage.ENDED),
    Stage.MATCHED: (Stage.CLEARED, Stage.OFFERED, Stage.ENDED),
    Stage.CLEARED: (Stage.ENDED,),
    Stage.OFFERED: (Stage.ENDED,),
    GrantState.ISSUED: (GrantState.LANDING, GrantState.WITHHELD),
    GrantState.LANDING: (GrantState.RELEASED,),
    GrantState.WITHHELD: (GrantState.FENCING,),
    GrantState.FENCING: (GrantState.RELEASED,),
    LinkState.NEW: (LinkState.ADMITTING, LinkState.NEVER_OPENED),
    LinkState.ADMITTING: (LinkState.PROBING, LinkState.NEVER_OPENED),
    LinkState.PROBING: (LinkState.OPEN, LinkState.NEVER_OPENED),
    LinkState.OPEN: (LinkState.LOST,),
}

# What an error calls each status of a request that has not ended.
_STATUS_NAMES = {
    Status.BOOTSTRAPPING: "handshake",
    Status.WAITING_FOR_INPUT: "waiting",
    Status.TRANSFERRING: "transfer",
}


class Stateful:
    state: Any

    def become(self, state: enum.Enum) -> None:
        """A step that `NEXT` does not list means that the peer has spoken out of order."""
        if state not in NEXT.get(self.state, ()):
            kind = type(self).__name__
            raise ProtocolError(f"{kind} cannot become {state.name} when it is {self.state.name}")
        self.state = state


class Room(Stateful):
    """One request on one rank. The protocol changes it, and the scheduler only reads it."""

    state: Status

    def __init__(self, room: int) -> None:
        self.room = room
        self.state = Status.BOOTSTRAPPING
        self.failure: Failure | None = None
        self._deadline: tuple[float, Callable[[], Failure]] | None = None
        self.started: float | None = None
        self.seconds: float | None = None
        self.bytes = 0
        # They say which prompt it is, and are set before the two sides compare them.
        self.facts: Facts = {}
        # The parts of the client's reply that the receiver wants of the sender.
        self.wants: Facts = {}
        # The rest is only for the log, the metrics and the trace.
        self.rid = ""
        # The other server's address, and whether that has answered.
        self.peer, self.met_peer = "", False
        self.timeline = Timeline()
        # The prompt's tokens, by where prefill got their KV from.
        self.sources: dict[str, int] = {}
        # It is given the room, its steps and the time of its end.
        self.trace: Callable[[Room, list[Step], float], None] | None = None

    @property
    def status(self) -> Status:
        return self.state

    @property
    def ended(self) -> bool:
        return self.state not in _STATUS_NAMES

    def set_deadline(self, when: float, cause: Callable[[], Failure]) -> None:
        self._deadline = when, cause

    def shorten_deadline(self, when: float, cause: Callable[[], Failure]) -> None:
        if self._deadline is None or when <= self._deadline[0]:
            self._deadline = when, cause

    def clear_deadline(self) -> None:
        self._deadline = None

    def overdue(self, now: float) -> Failure | None:
        return self._deadline[1]() if self._deadline and self._deadline[0] <= now else None

    def end(self, why: Failure | None, now: float, peer: str = "") -> None:
        """Without `why`, it has succeeded."""
        self._deadline = None
        if why is None:
            self.seconds = 0.0 if self.started is None else now - self.started
        else:
            detail, peer = one_line(why.detail), one_line(why.peer or peer)
            self.failure = Failure(why.cause, detail, peer, _STATUS_NAMES[self.state])
        self.become(Status.SUCCESS if why is None else Status.FAILED)
