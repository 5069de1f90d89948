"""Prefill's use of early grants: those that decode makes as it names its pages.

A packed one waits until all its positions have been offered. A direct one covers a whole band, and
is written as the KV is computed, layer by layer if there is a forecast. Decode has nothing to do
until the one answer comes. Both sides cut such a grant to the positions that were offered.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.staircase import Staircase
from sgl_disagg_ext.layout.stripes import RowsBetween
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Granted, Outgoing, Part
from sgl_disagg_ext.protocol.parts import direct_parts, granted_rows

# For each stream, the buffers whose layers have finished their part of a forward pass.
FinalBuffers = Mapping[str, Sequence[int]]


@dataclass(eq=False)
class EarlyUse:
    """Finds the parts of one early grant that have become ready since it was last asked."""

    side: Machine[DecodeLink]
    link: DecodeLink
    granted: Granted
    outgoing: Outgoing

    def __post_init__(self) -> None:
        self._whole = whole = self.granted.grant.chunk
        self._band = self.link.plan[whole.band]
        offers = self.outgoing.readable.get(self._band.stream)
        # The grant's positions that have had a true offer, and whether no more of them will.
        self.offered = whole.within(*((offers[0].start, offers[-1].stop) if offers else (0, 0)))
        self.is_complete = self.offered.stop == whole.stop or self.outgoing.state == "offered"

    def forecast_parts(self, final: FinalBuffers) -> list[Part]:
        ahead, stream = self.outgoing.ahead, self._band.stream
        if ahead is None or stream not in final or not self._whole.direct:
            return []
        rows, self.granted.uses_forecast = ahead.rows[stream], True
        chunk = self._whole.within(rows.start, rows.stop)
        return self._direct_parts(chunk, rows.between, set(final[stream]))

    def offered_parts(self) -> list[Part]:
        chunk, stripe, rotation = self.offered, self._band.stripe, self.outgoing.rotation
        rows = partial(self.outgoing.rows, self._band.stream)
        parts = self._direct_parts(chunk, rows) if chunk.direct else []
        own = stripe.own_positions(range(chunk.start, chunk.stop), rotation)
        # A packed grant goes in one piece, and a direct one is digested in one piece.
        if self.is_complete and own and (self.granted.grant.checksum or not chunk.direct):
            whole = replace(chunk, start=own.start, stop=own.stop)
            sources = stripe.source_rows(rows, own.start, own.stop, rotation)
            parts.append(Part(whole, sources, gathered=not chunk.direct, digest_only=chunk.direct))
        return parts

    def _direct_parts(
        self, chunk: Chunk, rows: RowsBetween, buffers: Set[int] | None = None
    ) -> list[Part]:
        """The parts of `chunk` that have not been queued yet, in these `buffers` or in all."""
        band, granted, rotation, parts = self._band, self.granted, self.outgoing.rotation, []
        granted.stairs = granted.stairs or Staircase(band)
        theirs = granted_rows(granted.grant).between
        for pieces, since in granted.stairs.rise(chunk.start, chunk.stop, buffers):
            if own := band.stripe.own_positions(range(since, chunk.stop), rotation):
                sources = band.stripe.source_rows(rows, own.start, own.stop, rotation)
                targets = band.stripe.target_rows(theirs, own.start, own.stop, rotation)
                edges = pieces.start, pieces.stop, own.start, own.stop
                new = Chunk(chunk.band, *edges, direct=True, ahead=buffers is not None)
                parts += direct_parts(self.side, band, new, sources, targets)
        return parts
