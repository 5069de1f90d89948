"""Turns a grant into addresses, after checking each of its numbers against the registrations."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import MAX_DESCRIPTORS
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.regions import AddressMap, Pieces
from sgl_disagg_ext.layout.rows import check_rows, run_breaks
from sgl_disagg_ext.protocol.messages import Grant, Staging
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing


class Descriptors(NamedTuple):
    sources: list[int]
    targets: list[int]
    lengths: list[int]


@dataclass(eq=False)
class Write:
    """One granted chunk on its way. With a `slot`, its pieces are gathered there first."""

    link: DecodeLink
    grant: Grant
    outgoing: Outgoing
    pieces: Pieces
    rows: Indices
    descriptors: Descriptors
    slot: int | None


def prepare_write(
    link: DecodeLink,
    grant: Grant,
    outgoing: Outgoing,
    sources: AddressMap,
    staging: Staging,
    slot: int | None,
) -> Write:
    chunk = grant.chunk
    if not 0 <= chunk.band < len(link.plan):
        raise ProtocolError(f"band {chunk.band} is not in the plan")
    band = link.plan[chunk.band]
    if not 0 <= chunk.first_piece < chunk.stop_piece <= len(band):
        raise ProtocolError(f"pieces {chunk.first_piece} to {chunk.stop_piece} are not in the plan")
    rows = outgoing.rows(band.stream, chunk.start, chunk.stop)
    pieces = sources.locate(band, band.source).only(chunk.pieces)
    if slot is None:
        descriptors = _direct(link, grant, band, pieces, rows)
    else:
        theirs, size = link.hello.staging, chunk.size(band)
        if grant.slot is None or grant.slot >= theirs.slots:
            raise ProtocolError(f"slot {grant.slot} is not one of decode's {theirs.slots}")
        if size > min(staging.slot_bytes, theirs.slot_bytes):
            raise ProtocolError(f"a chunk of {size} bytes does not fit a staging slot")
        descriptors = Descriptors([staging.address(slot)], [theirs.address(grant.slot)], [size])
    return Write(link, grant, outgoing, pieces, rows, descriptors, slot)


def _direct(
    link: DecodeLink, grant: Grant, band: Band, pieces: Pieces, rows: Indices
) -> Descriptors:
    chunk = grant.chunk
    edges = [chunk.start, *(chunk.breaks or ()), chunk.stop]
    if edges != sorted(set(edges)) or len(grant.rows) != len(edges) - 1:
        raise ProtocolError("the runs of a direct write do not tile its positions")
    if len(grant.rows) * len(pieces.address) > MAX_DESCRIPTORS:
        raise ProtocolError(f"a direct write has more than {MAX_DESCRIPTORS} descriptors")
    firsts = np.array(edges[:-1]) - chunk.start
    counts = np.diff(edges)
    jumps = run_breaks(rows) if band.whole else np.arange(len(rows))
    if not set(jumps.tolist()) <= set(firsts.tolist()):
        raise ProtocolError("a run of a direct write is not contiguous on prefill")
    target_rows = np.array(grant.rows, dtype=np.int64)
    check_rows(band.stream, target_rows + counts - 1, link.targets.capacity[band.stream])
    targets = link.targets.locate(band, band.target).only(chunk.pieces)

    def addresses(where: Pieces, at: Indices) -> list[int]:
        return (where.address[:, None] + where.stride[:, None] * at).ravel().tolist()

    lengths = (counts * band.length).tolist() * len(pieces.address)
    return Descriptors(addresses(pieces, rows[firsts]), addresses(targets, target_rows), lengths)
