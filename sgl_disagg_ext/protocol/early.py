"""Prefill's use of early grants: those that decode makes as it names its pages.

A packed one waits until all its positions have been offered. A direct one covers a whole band, and
is written as the KV is computed, layer by layer if there is a forecast. Decode has nothing to do
until the one answer comes. Both sides cut such a grant to the positions that were offered.
"""

from collections.abc import Set

from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.staircase import Staircase
from sgl_disagg_ext.layout.stripes import RowsBetween
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Granted, Outgoing, Part
from sgl_disagg_ext.protocol.parts import direct_parts, granted_rows


def offered_part(granted: Granted, outgoing: Outgoing, stream: str) -> tuple[Chunk, bool]:
    """The grant's positions that have had a true offer, and whether no more of them will."""
    chunk, offers = granted.grant.chunk, outgoing.readable.get(stream)
    offered = chunk.within(offers[0].start, offers[-1].stop) if offers else chunk.within(0, 0)
    return offered, offered.stop == chunk.stop or outgoing.state == "offered"


def new_direct_parts(
    side: Machine[DecodeLink],
    link: DecodeLink,
    granted: Granted,
    chunk: Chunk,
    rows: RowsBetween,
    rotation: int,
    final_buffers: Set[int] | None = None,
) -> list[Part]:
    """The parts of `chunk` that have not been queued yet, in `final_buffers` or in all."""
    band, theirs, parts = link.plan[chunk.band], granted_rows(granted.grant).between, []
    granted.stairs = granted.stairs or Staircase(band)
    for pieces, since in granted.stairs.rise(chunk.start, chunk.stop, final_buffers):
        if own := band.stripe.own_positions(range(since, chunk.stop), rotation):
            sources = band.stripe.source_rows(rows, own.start, own.stop, rotation)
            targets = band.stripe.target_rows(theirs, own.start, own.stop, rotation)
            edges = pieces.start, pieces.stop, own.start, own.stop
            new = Chunk(chunk.band, *edges, direct=True, ahead=final_buffers is not None)
            parts += direct_parts(side, band, new, sources, targets)
    return parts
