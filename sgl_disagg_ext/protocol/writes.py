"""Turns a grant into addresses, after checking each of its numbers against the registrations."""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import add
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout._stripes import RowsBetween
from sgl_disagg_ext.layout.chunks import MAX_DESCRIPTORS, Chunk
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.regions import AddressMap, Pieces
from sgl_disagg_ext.layout.rows import run_breaks
from sgl_disagg_ext.protocol._ahead import AheadOffers
from sgl_disagg_ext.protocol._transitions import WRITE, Stateful
from sgl_disagg_ext.protocol.messages import MAX_TOKENS, Grant, Staging
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Granted, Outgoing


class Descriptors(NamedTuple):
    sources: list[int]
    targets: list[int]
    lengths: list[int]


@dataclass(eq=False)
class Write(Stateful, table=WRITE):
    """A grant, or a part of one. With a `slot`, its pieces are gathered from there on first."""

    link: DecodeLink
    # Its chunk is the part of `granted` that this write carries.
    grant: Grant
    outgoing: Outgoing
    pieces: Pieces
    rows: Indices
    descriptors: Descriptors
    slot: int | None
    slots: int = 1
    granted: Granted = field(init=False, repr=False)
    deadline: float = float("inf")
    began: float = 0.0

    def depart(self) -> bool:
        """Call this after the gather. It says whether the write should still go on the wire."""
        # The state changes first. A link that is lost meanwhile then either finds the write on
        # the wire and takes its slots back, or is found closed here.
        self.on("gathered")
        if self.link.closed or self.outgoing.ended:
            self.on("cancel")
        return self.state == "on_wire"


def granted_band(link: DecodeLink, chunk: Chunk) -> Band:
    if not 0 <= chunk.band < len(link.plan):
        raise ProtocolError(f"band {chunk.band} is not in the plan")
    band = link.plan[chunk.band]
    if not 0 <= chunk.first_piece < chunk.stop_piece <= len(band):
        raise ProtocolError(f"pieces {chunk.first_piece} to {chunk.stop_piece} are not in the plan")
    return band


def run_edges(grant: Grant) -> list[int]:
    """The position at which each run of a direct grant begins, and then the end of the last."""
    edges = [grant.chunk.start, *(grant.chunk.breaks or ()), grant.chunk.stop]
    if edges != sorted(set(edges)) or len(grant.rows) != len(edges) - 1 or edges[-1] > MAX_TOKENS:
        raise ProtocolError("the runs of a direct write do not tile its positions")
    return edges


def prepare_write(
    link: DecodeLink,
    grant: Grant,
    outgoing: Outgoing,
    sources: AddressMap,
    staging: Staging,
    slot: int | None,
    slots: int = 1,
    earlier_pieces: int = 0,
    most_descriptors: int = MAX_DESCRIPTORS,
) -> Write:
    """`earlier_pieces` of the same grant go in other writes, and lie before these in its slots."""
    chunk = grant.chunk
    band = granted_band(link, chunk)
    offered: RowsBetween = partial(outgoing.rows, band.stream)
    if chunk.ahead:
        offered = (outgoing.ahead or AheadOffers()).rows_for(band, chunk)
    rows = band.stripe.source_rows(offered, chunk.start, chunk.stop, outgoing.rotation)
    pieces = sources.locate(band, band.source).only(chunk.pieces)
    if slot is None:
        descriptors = _direct(link, grant, band, pieces, rows, most_descriptors)
    else:
        theirs, size = link.hello.staging, chunk.size(band)
        if grant.slot is None or grant.slot >= theirs.slots:
            raise ProtocolError(f"slot {grant.slot} is not one of decode's {theirs.slots}")
        target = theirs.address(grant.slot) + earlier_pieces * len(rows) * band.length
        if target + size > theirs.spare or size > slots * staging.slot_bytes:
            raise ProtocolError(f"a chunk of {size} bytes does not fit the staging")
        descriptors = Descriptors([staging.address(slot)], [target], [size])
    return Write(link, grant, outgoing, pieces, rows, descriptors, slot, slots)


def _direct(
    link: DecodeLink, grant: Grant, band: Band, pieces: Pieces, rows: Indices, most: int
) -> Descriptors:
    chunk, edges = grant.chunk, run_edges(grant)
    if len(grant.rows) * len(pieces.address) > most:
        raise ProtocolError(f"a direct write has more than {most} descriptors")
    firsts = [edge - chunk.start for edge in edges[:-1]]
    counts = [stop - start for start, stop in pairwise(edges)]
    if not set(firsts).issuperset(run_breaks(rows).tolist() if band.whole else range(len(rows))):
        raise ProtocolError("a run of a direct write is not contiguous on prefill")
    furthest, capacity = max(map(add, grant.rows, counts)) - 1, link.targets.capacity[band.stream]
    if band.stripe.on_target:
        capacity //= band.stripe.ranks
    if furthest >= capacity:
        raise ProtocolError(
            f"row {furthest} is outside the {capacity} registered rows of {band.stream}"
        )
    targets = link.targets.locate(band, band.target).only(chunk.pieces)

    def addresses(where: Pieces, at: Indices) -> list[int]:
        return (where.address[:, None] + where.stride[:, None] * at).ravel().tolist()

    lengths = [count * band.length for count in counts] * len(pieces.address)
    return Descriptors(
        addresses(pieces, rows.take(firsts)), addresses(targets, np.array(grant.rows)), lengths
    )
