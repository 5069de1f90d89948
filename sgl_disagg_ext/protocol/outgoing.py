"""The sender's records: a request, its uploads, their grants, and the links that they use."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.compatibility import check_depth, check_pair, shared_aux
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.pairing import partner_ranks, writes_aux
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.staircase import Staircase
from sgl_disagg_ext.protocol.links import Direction, Link, holder_for
from sgl_disagg_ext.protocol.messages import Grant, Hello, Outcome, Request
from sgl_disagg_ext.protocol.source import Held, Source
from sgl_disagg_ext.protocol.states import Room, Stage, Stateful

if TYPE_CHECKING:
    from sgl_disagg_ext.protocol.parts import Part
    from sgl_disagg_ext.protocol.writes import Write


class Uplink(Direction):
    """A link on which this rank writes to the rank that said `hello`."""

    def __init__(self, control: Link, own: Shard, hello: Hello) -> None:
        peer = hello.shard
        check_depth(own.position.pp_size, peer.position.pp_size)
        check_pair(own.layout, peer.layout)
        super().__init__(control, own, peer)
        self.hello, self.name = hello, hello.name
        self.targets = AddressMap(peer.layout, hello.regions)
        # The ranks of the peer's DP rank to which this rank sends each request.
        self.partners = partner_ranks(own, peer)
        if peer.group_rank not in self.partners:
            raise ProtocolError(f"{hello.name} is not a partner of this rank")
        self.holder = holder_for(hello.server, peer, len(self.partners))
        self.aux = shared_aux(own.layout, peer.layout) if writes_aux(own, peer) else None
        self.uploads: dict[int, Upload] = {}
        self.last_generation = -1
        # Grants with parts to write, in the order of their turns.
        self.turns: OrderedDict[HeldGrant, None] = OrderedDict()
        self.writes: set[Write] = set()
        # While it has writes: the time up to which they have been counted.
        self.busy_since = 0.0


class Outgoing(Room):
    # It gets the first when it joins the lobby, and the second when it has met its uploads.
    meeting: "Meeting"
    source: Source

    def __init__(self, room: int) -> None:
        super().__init__(room)
        # The tokens that the receiver holds already, rounded down to a page of ours.
        self.prefix = 0
        # The scheduler sets this before its last offer, if the receiver wants any.
        self.reply = b""
        # All its KV, if that exists before it opens. It is then offered without the scheduler.
        self.held: Held | None = None
        # From the match on: what the receiver says it lends of the prompt, and a link to it.
        self.lent = 0
        self.lender: Uplink | None = None


@dataclass(eq=False)
class Meeting:
    """All who have come for one use of a room. It lasts from the first mention to the end."""

    room: int
    began: float
    # Only a room that two requests use at once has more than one.
    requests: list[Outgoing] = field(default_factory=list)
    uploads: list["Upload"] = field(default_factory=list)


@dataclass(eq=False)
class Upload(Stateful):
    """What one request sends to one rank."""

    link: Uplink
    generation: int
    state: Stage = Stage.OPENED
    meeting: Meeting = field(init=False)
    request: Request = field(init=False, repr=False)
    requested_at: float | None = None
    # From the match until the end.
    outgoing: Outgoing | None = None
    grants: dict["HeldGrant", None] = field(default_factory=dict)
    # The attempt whose last grant has come.
    granted_attempt: int = -1


@dataclass(eq=False)
class HeldGrant:
    """A grant on its way to its answer. It is written in parts, as its KV becomes final."""

    upload: Upload
    grant: Grant
    # How much of its chunk has become parts. None until its stream's first position is known.
    cut: Staircase | None = None
    start: int = 0
    is_all_cut: bool = False
    parts: deque["Part"] = field(default_factory=deque)
    running: int = 0
    outcome: Outcome = "done"
    # The digests of each part, by the part's first piece.
    digests: dict[int, bytes] = field(default_factory=dict)
    first_write: float | None = None

    def give_up(self, outcome: Outcome = "skipped") -> None:
        """A failure is never replaced, because it makes the receiver withhold the target."""
        self.is_all_cut = True
        self.parts.clear()
        if self.outcome != "failed":
            self.outcome = outcome
