"""Decode's records: a request, its legs to prefill ranks, their links and the grants on them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from numpy.typing import ArrayLike

from sgl_disagg_ext.layout.chunks import SMALL_CHUNKS, Chunk
from sgl_disagg_ext.layout.compatibility import shared_aux
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.pairing import writes_aux
from sgl_disagg_ext.layout.plan import Band, Indices, make_plan
from sgl_disagg_ext.layout.regions import Pieces
from sgl_disagg_ext.layout.rows import RowMap, ceil_div
from sgl_disagg_ext.protocol.channel import FROM_PREFILL, Channel
from sgl_disagg_ext.protocol.states import Room
from sgl_disagg_ext.protocol.topology import RankRecord


class PrefillLink:
    """A connection to one prefill process, with the mapping that is made once for it."""

    def __init__(self, link_id: str, rank: RankRecord, source: Shard, own: Shard) -> None:
        self.id = link_id
        self.rank = rank
        self.epoch = rank.epoch
        self.name = rank.name
        self.source = source
        self.channel = Channel(FROM_PREFILL)
        self.plan = make_plan(source, own)
        self.aux = shared_aux(source.layout, own.layout) if writes_aux(source, own) else None
        # The ranks of its server that feed this one, or a few more.
        self.siblings = ceil_div(source.layout.tp_size, own.layout.tp_size) * (
            source.position.pp_size // own.position.pp_size
        )
        # These four are agreed when prefill welcomes the link; until then `slot_bytes` is 0.
        self.slot_bytes = 0
        self.checksum = False
        self.chunks = SMALL_CHUNKS
        self.takes_early_grants = False
        self.legs: dict[int, Leg] = {}
        # Legs with chunks to grant, in the order of their turns.
        self.turns: deque[Leg] = deque()
        self.arrivals: dict[int, Arrival] = {}
        self.closed = False

    @property
    def is_open(self) -> bool:
        return bool(self.slot_bytes) and not self.closed

    @property
    def chunks_in_flight(self) -> int:
        """Early grants do not count: they may wait for as long as the prefill takes."""
        return sum(not arrival.early for arrival in self.arrivals.values())

    @property
    def slots_held(self) -> int:
        return sum(arrival.slots for arrival in self.arrivals.values())


class Incoming(Room):
    def __init__(self, room: int) -> None:
        super().__init__(room)
        self.generation = -1
        self.legs: list[Leg] = []
        self.prefix = 0
        self.pages = 0
        self.tokens: int | None = None
        self.states: Sequence[ArrayLike | None] = ()
        self.rows: dict[str, RowMap] = {}
        self.aux_index: int | None = None
        self.aux: dict[str, bytes] = {}
        self.expected_bytes = 0
        # Direct grants that are unaccounted for, and our own copies that are running.
        self.writers = 0

    @property
    def settled(self) -> bool:
        """Nothing can write to its pages any more, so they may be given to another request."""
        return self.ended and not self.writers


@dataclass(eq=False)
class Leg:
    """What one prefill rank owes one request."""

    incoming: Incoming
    link: PrefillLink
    matched: bool = False
    heard_last: bool = False
    # For each stream, the position up to which it has been offered.
    offered: dict[str, int] = field(default_factory=dict)
    # Chunks that wait for a grant, each with the number of times that it has failed.
    queue: deque[tuple[Chunk, int]] = field(default_factory=deque)
    # The bands of the plan that were granted whole, before any offer.
    granted_early: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Arrival:
    """One granted chunk. With a `slot`, it is scattered from there to its `pieces` and `rows`."""

    number: int
    leg: Leg
    chunk: Chunk
    failures: int
    slot: int | None
    pieces: Pieces
    rows: Indices
    landing: bool = False
    landed: bool = False
    source_digests: bytes = b""
    # How many slots it has, from `slot` on.
    slots: int = 1
    early: bool = False

    @property
    def band(self) -> Band:
        return self.leg.link.plan[self.chunk.band]
