"""Prefill's records: a request, the decode ranks that take part in it, and their links."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.compatibility import check_depth, check_pair, shared_aux
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.pairing import partner_ranks, writes_aux
from sgl_disagg_ext.layout.plan import Indices, make_plan
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import RowMap
from sgl_disagg_ext.layout.staircase import Staircase
from sgl_disagg_ext.protocol.ahead import AheadOffers
from sgl_disagg_ext.protocol.channel import Channel
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.machine import Link
from sgl_disagg_ext.protocol.messages import Grant, Hello, Outcome
from sgl_disagg_ext.protocol.states import Room
from sgl_disagg_ext.protocol.transitions import DECODE_LINK, DECODE_MEMBER, PREFILL_GRANT, Stateful


class DecodeLink(Link, table=DECODE_LINK):
    """A connection from one decode rank, with the mapping that is made once for it."""

    def __init__(self, own: Shard, hello: Hello, channel: Channel, route: Any = None) -> None:
        check_depth(own.position.pp_size, hello.shard.position.pp_size)
        check_pair(own.layout, hello.shard.layout)
        self.hello = hello
        self.server = hello.server
        self.channel, self.route = channel, route
        self.plan = make_plan(own, hello.shard)
        self.targets = AddressMap(hello.shard.layout, hello.regions)
        self.partners = partner_ranks(own, hello.shard)
        if hello.shard.group_rank not in self.partners:
            raise ProtocolError(f"{hello.name} is not a partner of this rank")
        self.aux = (
            shared_aux(own.layout, hello.shard.layout) if writes_aux(own, hello.shard) else None
        )
        self.members: dict[int, DecodeMember] = {}
        # Grants whose rows are ready, and that wait for their turn or for slots.
        self.grants: dict[Granted, None] = {}
        # Grants that are queued or being written, apart from early ones.
        self.unanswered = 0
        self.writes: set[Any] = set()
        # While it has writes: the time up to which they have been counted.
        self.busy_since = 0.0

    @property
    def slots_held(self) -> int:
        return sum(write.slots for write in self.writes if write.slot is not None)


class Outgoing(Room):
    def __init__(self, room: int) -> None:
        super().__init__(room)
        self.members: list[DecodeMember] = []
        # The tokens that decode already holds, and the same rounded down to a page of ours.
        self.decode_prefix = 0
        self.prefix = 0
        self.tokens_sent = 0
        self.rotation = 0
        self.readable: dict[str, list[RowMap]] = {}
        self.ahead: AheadOffers | None = None

    def rows(self, stream: str, start: int, stop: int) -> Indices:
        """An early grant may reach over several offers, which follow one another without gaps."""
        offers = self.readable.get(stream)
        if not offers or not offers[0].start <= start < stop <= offers[-1].stop:
            raise ProtocolError(f"positions {start} to {stop} of {stream} were never offered")
        if start >= offers[-1].start:
            return offers[-1].between(start, stop)
        found = [o.clipped(start, stop).rows for o in offers if o.start < stop and start < o.stop]
        return np.concatenate(found)


@dataclass(eq=False)
class DecodeMember(Stateful, table=DECODE_MEMBER):
    """One decode rank's part in one generation of a room."""

    link: DecodeLink
    generation: int
    room: int
    prefix: int | None = None
    outgoing: Outgoing | None = field(default=None, repr=False)
    facts: Facts = field(default_factory=dict, init=False)
    # Its early grants that have not been answered yet.
    early: list["Granted"] = field(default_factory=list, init=False)

    def has_granted_direct(self, located: Mapping[str, RowMap]) -> bool:
        """Whether prefill may write these positions without any more word from decode."""
        chunks = [granted.grant.chunk for granted in self.early if granted.grant.chunk.direct]
        stops = {chunk.band: chunk.stop for chunk in chunks}
        return all(
            stops.get(index, -1) >= located[band.stream].stop
            for index, band in enumerate(self.link.plan)
            if band.stream in located and len(located[band.stream].rows)
        )


class Part(NamedTuple):
    """As much of a grant as one write can carry."""

    chunk: Chunk
    # The rows on prefill and, for a direct chunk, on decode.
    sources: Indices
    targets: Indices | None = None
    descriptors: int = 1
    # It goes through prefill's staging.
    gathered: bool = False
    # It moves nothing, and only digests the whole of its direct grant.
    digest_only: bool = False


@dataclass(eq=False)
class Granted(Stateful, table=PREFILL_GRANT):
    """A grant on its way to its answer. It may be written in several parts."""

    grant: Grant
    # For an early direct grant: how far each piece has been queued, and whether a forecast had
    # a say in that.
    stairs: Staircase | None = None
    uses_forecast: bool = False
    # Its running writes were withdrawn, and must end before those that replace them begin.
    paused: bool = False
    unsent: deque[Part] = field(default_factory=deque)
    running: int = 0
    outcome: Outcome = "done"
    # The digests of each part, by the part's first piece.
    digests: dict[int, bytes] = field(default_factory=dict)
    seconds: float = 0.0
    write_seconds: float = 0.0

    def note(self, outcome: Outcome) -> None:
        """The worst outcome stands, and "failed" is worst: it makes decode withhold the target."""
        if outcome != "done" and self.outcome != "failed":
            self.outcome = outcome
        if outcome != "done" and self.state == "awaiting_kv":
            self.on("stop_waiting")
