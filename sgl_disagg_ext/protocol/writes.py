"""Turns a grant into addresses, after checking each of its numbers against the registrations."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import MAX_DESCRIPTORS, Chunk
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.regions import AddressMap, Pieces
from sgl_disagg_ext.layout.rows import check_rows, run_breaks
from sgl_disagg_ext.protocol.messages import Grant, Staging
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Granted, Outgoing


class Descriptors(NamedTuple):
    sources: list[int]
    targets: list[int]
    lengths: list[int]


@dataclass(eq=False)
class Write:
    """One call to the wire. With a `slot`, its pieces are gathered from there on first."""

    link: DecodeLink
    # Its chunk is the part of `granted` that this write carries.
    grant: Grant
    outgoing: Outgoing
    pieces: Pieces
    rows: Indices
    descriptors: Descriptors
    slot: int | None
    slots: int = 1
    granted: Granted = field(default=None)  # type: ignore[assignment]
    deadline: float = float("inf")
    overdue: bool = False
    # The thread that carries it sets this after the gather, and then looks whether its link lives.
    gathered: bool = False

    def __post_init__(self) -> None:
        self.granted = self.granted or Granted(self.grant, None, running=1)


def granted_band(link: DecodeLink, chunk: Chunk) -> Band:
    if not 0 <= chunk.band < len(link.plan):
        raise ProtocolError(f"band {chunk.band} is not in the plan")
    band = link.plan[chunk.band]
    if not 0 <= chunk.first_piece < chunk.stop_piece <= len(band):
        raise ProtocolError(f"pieces {chunk.first_piece} to {chunk.stop_piece} are not in the plan")
    return band


def prepare_write(
    link: DecodeLink,
    grant: Grant,
    outgoing: Outgoing,
    sources: AddressMap,
    staging: Staging,
    slot: int | None,
    slots: int = 1,
    granted: Granted | None = None,
    most_descriptors: int = MAX_DESCRIPTORS,
) -> Write:
    chunk, granted = grant.chunk, granted or Granted(grant, None, running=1)
    band = granted_band(link, chunk)
    rows = outgoing.rows(band.stream, chunk.start, chunk.stop)
    pieces = sources.locate(band, band.source).only(chunk.pieces)
    if slot is None:
        descriptors = _direct(link, grant, band, pieces, rows, most_descriptors)
    else:
        theirs, whole, size = link.hello.staging, granted.grant.chunk, chunk.size(band)
        if grant.slot is None or grant.slot >= theirs.slots:
            raise ProtocolError(f"slot {grant.slot} is not one of decode's {theirs.slots}")
        room = (theirs.slots - grant.slot) * theirs.slot_bytes
        if whole.size(band) > room or size > slots * staging.slot_bytes:
            raise ProtocolError(f"a chunk of {whole.size(band)} bytes does not fit the staging")
        earlier_parts = (chunk.first_piece - whole.first_piece) * len(rows) * band.length
        target = theirs.address(grant.slot) + earlier_parts
        descriptors = Descriptors([staging.address(slot)], [target], [size])
    return Write(link, grant, outgoing, pieces, rows, descriptors, slot, slots, granted)


def _direct(
    link: DecodeLink, grant: Grant, band: Band, pieces: Pieces, rows: Indices, most: int
) -> Descriptors:
    chunk = grant.chunk
    edges = [chunk.start, *(chunk.breaks or ()), chunk.stop]
    if edges != sorted(set(edges)) or len(grant.rows) != len(edges) - 1:
        raise ProtocolError("the runs of a direct write do not tile its positions")
    if len(grant.rows) * len(pieces.address) > most:
        raise ProtocolError(f"a direct write has more than {most} descriptors")
    firsts = [edge - chunk.start for edge in edges[:-1]]
    jumps = set(run_breaks(rows).tolist() if band.whole else range(1, len(rows)))
    if not jumps <= set(firsts):
        raise ProtocolError("a run of a direct write is not contiguous on prefill")
    # An early grant breaks wherever our rows might jump. Where neither side's do, join the runs.
    runs: list[list[int]] = []
    for first, target, (start, stop) in zip(firsts, grant.rows, pairwise(edges), strict=True):
        if runs and first not in jumps and target == runs[-1][1] + runs[-1][2]:
            runs[-1][2] += stop - start
        else:
            runs.append([first, target, stop - start])
    run_firsts, target_rows, counts = np.array(runs, dtype=np.int64).T
    check_rows(band.stream, target_rows + counts - 1, link.targets.capacity[band.stream])
    targets = link.targets.locate(band, band.target).only(chunk.pieces)

    def addresses(where: Pieces, at: Indices) -> list[int]:
        return (where.address[:, None] + where.stride[:, None] * at).ravel().tolist()

    lengths = (counts * band.length).tolist() * len(pieces.address)
    sources = addresses(pieces, rows[run_firsts])
    return Descriptors(sources, addresses(targets, target_rows), lengths)
