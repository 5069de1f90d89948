"""Decode's records: a request, the prefill ranks that take part in it, links and grants."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from numpy.typing import ArrayLike

from sgl_disagg_ext.layout.chunks import Chunk, PathRule
from sgl_disagg_ext.layout.compatibility import shared_aux
from sgl_disagg_ext.layout.geometry import Layout, Shard
from sgl_disagg_ext.layout.pairing import writes_aux
from sgl_disagg_ext.layout.plan import Band, Indices, make_plan
from sgl_disagg_ext.layout.regions import AddressMap, Pieces
from sgl_disagg_ext.layout.rows import RowMap, ceil_div, check_rows, run_breaks, state_rows
from sgl_disagg_ext.layout.staircase import Staircase
from sgl_disagg_ext.protocol.channel import FROM_PREFILL, Channel
from sgl_disagg_ext.protocol.machine import Link
from sgl_disagg_ext.protocol.states import Failure, Room
from sgl_disagg_ext.protocol.timeline import Step, path_name
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.transitions import (
    DECODE_GRANT,
    DECODE_REQUEST,
    PREFILL_LINK,
    PREFILL_MEMBER,
    Stateful,
)


class PrefillLink(Link, table=PREFILL_LINK):
    """A connection to one prefill process, with the mapping that is made once for it."""

    def __init__(self, link_id: str, rank: RankRecord, source: Shard, own: Shard) -> None:
        self.id = link_id
        self.rank = rank
        self.epoch = rank.epoch
        self.name = rank.name
        # Routing replaces this with the instance id, which all the ranks of a server share.
        self.server = rank.epoch
        self.source = source
        self.channel = Channel(FROM_PREFILL)
        self.plan = make_plan(source, own)
        self.aux = shared_aux(source.layout, own.layout) if writes_aux(source, own) else None
        # How many ranks of its server feed this rank, rounded up.
        by_heads = ceil_div(source.layout.tp_size, own.layout.tp_size)
        stages = source.position.pp_size // own.position.pp_size
        self.siblings = max(by_heads, source.layout.stripe_ranks()) * stages
        # These are agreed when the link opens.
        self.slot_bytes = self.packed_bytes = self.direct_bytes = self.ahead_tokens = 0
        self.checksum = False
        self.members: dict[int, PrefillMember] = {}
        # Members with chunks to grant, in the order of their turns.
        self.turns: deque[PrefillMember] = deque()
        self.arrivals: dict[int, Arrival] = {}

    @property
    def chunks_in_flight(self) -> int:
        """Early grants do not count: they may wait for as long as the prefill takes."""
        return sum(not arrival.early for arrival in self.arrivals.values())

    @property
    def slots_held(self) -> int:
        return sum(arrival.slots for arrival in self.arrivals.values())


class Incoming(Room, table=DECODE_REQUEST):
    def __init__(self, room: int) -> None:
        super().__init__(room)
        self.generation = -1
        self.members: list[PrefillMember] = []
        # The prompt's length on decode, if the caller has said. `tokens` is its length on prefill.
        self.length: int | None = None
        self.prefix = 0
        self.pages = 0
        self.tokens: int | None = None
        self.states: Sequence[ArrayLike | None] = ()
        self.rows: dict[str, RowMap] = {}
        self.aux_index: int | None = None
        self.aux: dict[str, bytes] = {}
        self.expected_bytes = 0
        # Its direct grants, and those packed ones that are being scattered.
        self.page_writers: set[Arrival] = set()
        # For each stream, the positions at which its rows jump.
        self._breaks: dict[str, list[int]] = {}

    @property
    def settled(self) -> bool:
        """Nothing can write to its pages any more, so they may be given to another request."""
        return not self.table[self.state]

    def locate_states(self, layout: Layout, pools: AddressMap, tokens: int) -> None:
        """Where a window lies depends on the prompt's exact length. Raises ProtocolError."""
        for stream, located in state_rows(layout, self.states, tokens).items():
            check_rows(stream, located.rows, pools.capacity[stream])
            self.rows[stream] = located

    def goes_direct(self, band: Band, positions: range, rule: PathRule) -> bool:
        """Only decode's own rows count. Prefill gathers its rows if they are more scattered."""
        if band.stream not in self._breaks:
            own = self.rows[band.stream]
            self._breaks[band.stream] = (run_breaks(own.rows) + own.start).tolist()
        breaks, stripe = self._breaks[band.stream], band.stripe
        runs = bisect_left(breaks, positions.stop) - bisect_right(breaks, positions.start) + 1
        count = ceil_div(len(positions), stripe.ranks)
        if stripe.on_source:
            runs = max(runs // stripe.ranks, ceil_div(count, stripe.block_rows))
        return rule.prefers_direct(band, count, min(runs, count))

    def fail(self, why: Failure, peer: str = "") -> Failure:
        failure = super().fail(why, peer)
        self.forget_writers()
        return failure

    def forget_writers(self, *ended: "Arrival") -> None:
        """Note that the `ended` grants can no longer write to its pages."""
        self.page_writers.difference_update(ended)
        if self.state == "draining" and not self.page_writers:
            self.on("drain")


@dataclass(eq=False)
class PrefillMember(Stateful, table=PREFILL_MEMBER):
    """What one prefill rank owes one request."""

    incoming: Incoming
    link: PrefillLink
    _: KW_ONLY
    # For each stream, the position up to which it has been offered.
    offered: dict[str, int] = field(default_factory=dict)
    # For each stream, the first position that was.
    offered_from: dict[str, int] = field(default_factory=dict)
    # Chunks that wait for a grant, each with the number of times that it has failed.
    queue: deque[tuple[Chunk, int]] = field(default_factory=deque)
    # The bands of the plan that were granted whole, before any offer.
    granted_early: set[int] = field(default_factory=set)
    # Its first offer says this.
    rotation: int = 0
    # How far the KV has been offered ahead, and how far each piece of each band has.
    offered_ahead: int = 0
    stairs: dict[int, Staircase] = field(default_factory=dict)
    # Prefill has withdrawn those offers.
    withdrawn: bool = False
    # These wait until no withdrawn chunk can land over them. The others are in `queue`.
    held: list[tuple[Chunk, int]] = field(default_factory=list)

    @property
    def awaits_withdrawn_chunks(self) -> bool:
        return self.withdrawn and any(
            arrival.member is self and arrival.void for arrival in self.link.arrivals.values()
        )


@dataclass(eq=False)
class Arrival(Stateful, table=DECODE_GRANT):
    """Decode's record of one grant. From a `slot`, it is scattered to `pieces` and `rows`."""

    number: int
    member: PrefillMember
    chunk: Chunk
    failures: int
    slot: int | None
    pieces: Pieces
    rows: Indices
    _: KW_ONLY
    source_digests: bytes = b""
    # How many slots it has, from `slot` on.
    slots: int = 1
    early: bool = False
    issued: float = 0.0

    @property
    def band(self) -> Band:
        return self.member.link.plan[self.chunk.band]

    @property
    def void(self) -> bool:
        return self.chunk.ahead and self.member.withdrawn

    def note(self, phase: str, start: float, end: float) -> None:
        """Add a step of this chunk to its request's timeline."""
        where = self.member.link.name, path_name(self.chunk.direct), self.chunk.size(self.band)
        self.member.incoming.timeline.steps.append(Step(phase, start, end, *where))
