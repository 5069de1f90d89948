"""The receiver's records: a request, its downloads, their grants, and the links that they use."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.compatibility import shared_aux
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.pairing import writes_aux
from sgl_disagg_ext.layout.pieces import Selection
from sgl_disagg_ext.layout.plan import Band
from sgl_disagg_ext.layout.rows import RowMap, ceil_div
from sgl_disagg_ext.layout.staircase import ALL_LAYERS, Staircase
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.links import Direction, Link, holder_for
from sgl_disagg_ext.protocol.messages import Offer
from sgl_disagg_ext.protocol.slots import Run
from sgl_disagg_ext.protocol.states import GrantState, Room, Stage, Stateful
from sgl_disagg_ext.protocol.timeline import Step, path_name
from sgl_disagg_ext.protocol.topology import Sending


class Downlink(Direction):
    """A link on which `peer` writes to this rank."""

    def __init__(self, control: Link, link_id: str, peer: Sending, own: Shard) -> None:
        source = peer.shard
        super().__init__(control, source, own)
        self.id, self.peer, self.epoch, self.name = link_id, peer, peer.epoch, peer.name
        self.aux = shared_aux(source.layout, own.layout) if writes_aux(source, own) else None
        by_heads = ceil_div(source.layout.tp_size, own.layout.tp_size)
        stages = source.position.pp_size // own.position.pp_size
        siblings = max(by_heads, source.layout.stripe_ranks()) * stages
        self.holder = holder_for(peer.server, source, siblings)
        # These are agreed when the link opens.
        self.slot_bytes = self.packed_bytes = self.least_step_bytes = 0
        self.checksum = False
        self.downloads: dict[int, Download] = {}
        self.grants: dict[int, IssuedGrant] = {}
        # How many of those were issued for KV that had been offered.
        self.in_flight = 0
        # Downloads that may have offered KV to grant, in the order of their turns.
        self.turns: OrderedDict[Download, None] = OrderedDict()
        # Downloads that wait in line for early grants, and those that have had them.
        self.line: OrderedDict[Download, None] = OrderedDict()
        self.granted_early: set[Download] = set()
        # Downloads that lack some of their reply. The first has asked for its next part.
        self.fetching: OrderedDict[Download, None] = OrderedDict()


class Incoming(Room):
    def __init__(self, room: int) -> None:
        super().__init__(room)
        self.generation = -1
        self.downloads: list[Download] = []
        # The prompt's length. Unless the caller sets it, the prompt fills its pages.
        self.length: int | None = None
        self.rows: dict[str, RowMap] = {}
        self.aux_index: int | None = None
        self.aux: dict[str, bytes] = {}
        self.reply = bytearray()
        # How many of the prompt's first tokens the sender may pull from this rank's server.
        self.lends = 0
        # Facts of the weights that computed its KV.
        self.weights: Facts = {}
        # All that can write to its memory: direct grants, scatters, and the copy of its `aux`.
        self.writers: set[object] = set()

    @property
    def settled(self) -> bool:
        """Nothing can write to its pages any more, so they may be given to another request."""
        return self.ended and not self.writers


@dataclass(eq=False)
class Attempt:
    """One try at filling a download. Only a wrong forecast makes a second one necessary."""

    number: int
    # For each band that is not wholly granted yet: the pieces and positions that are.
    granted: dict[int, Staircase]
    # For each stream: the layers and positions that have been offered.
    offered: dict[str, Staircase] = field(default_factory=dict)
    # During a forward pass: the layers of the latest offer, and those expected of the next.
    layers: int = ALL_LAYERS
    next_layers: int = 0
    # Chunks to grant again, each with the number of times that it has failed.
    retries: deque[tuple[Chunk, int]] = field(default_factory=deque)

    def add_offer(self, offer: Offer) -> None:
        for stream, stop in offer.stops.items():
            self.offered.setdefault(stream, Staircase()).rise(offer.layers, stop)
        if offer.layers < ALL_LAYERS:
            step, self.layers = max(0, offer.layers - self.layers), offer.layers
            self.next_layers = offer.layers + step


@dataclass(eq=False)
class Download(Stateful):
    """What one request gets from one rank."""

    incoming: Incoming
    link: Downlink
    state: Stage = Stage.OPENED
    attempt: Attempt = field(init=False, repr=False)
    grants: dict["IssuedGrant", None] = field(default_factory=dict)
    # For each band that has been asked about: whether the direct path suits its rows.
    goes_direct: dict[int, bool] = field(default_factory=dict)
    reply_bytes_left: int = 0

    def begin_attempt(self, number: int) -> None:
        rows = (self.incoming.rows[band.stream] for band in self.link.plan)
        granted = {band: Staircase(own.start) for band, own in enumerate(rows) if len(own.rows)}
        self.attempt = Attempt(number, granted)

    @property
    def awaits_earlier_attempt(self) -> bool:
        """Its grants could land over those of this attempt."""
        return bool(self.grants) and next(iter(self.grants)).attempt is not self.attempt

    @property
    def is_complete(self) -> bool:
        left = self.grants or self.attempt.granted or self.attempt.retries or self.reply_bytes_left
        return self.state is Stage.OFFERED and not left


@dataclass(eq=False)
class IssuedGrant(Stateful):
    number: int
    download: Download
    attempt: Attempt
    chunk: Chunk
    # The slots of a packed chunk.
    run: Run | None
    failures: int
    # It was issued before all of its chunk had been offered.
    early: bool
    issued: float
    state: GrantState = GrantState.ISSUED
    # The answer says these: where in the pool the bytes belong, and what the sender read.
    target: Selection = field(init=False, repr=False)
    source_digests: bytes = b""

    @property
    def band(self) -> Band:
        return self.download.link.plan[self.chunk.band]

    @property
    def is_wanted(self) -> bool:
        return self.attempt is self.download.attempt and not self.download.incoming.ended

    def note(self, phase: str, start: float, end: float) -> None:
        """Add a step of this chunk to its request's timeline."""
        where = self.download.link.name, path_name(self.chunk.direct), self.target.size
        self.download.incoming.timeline.steps.append(Step(phase, start, end, *where))
