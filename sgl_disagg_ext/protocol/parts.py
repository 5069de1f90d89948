"""Checks a grant against the plan and the registered memory, and cuts it into parts to write."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import direct_writes
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.rows import RowMap, check_rows, run_breaks
from sgl_disagg_ext.layout.staircase import ALL_LAYERS, Gap, Staircase
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.messages import MAX_TOKENS, Grant
from sgl_disagg_ext.protocol.outgoing import HeldGrant, Uplink
from sgl_disagg_ext.protocol.source import Forecast, Source


class Part(NamedTuple):
    """As much of a grant as one write can carry."""

    band: Band
    pieces: range
    # The rows on the sender and, on the direct path, on the receiver.
    sources: Indices
    targets: Indices | None = None
    descriptors: int = 1
    # It goes through the sender's staging.
    gathered: bool = False
    # It moves nothing, and only digests the whole of its direct grant.
    digest_only: bool = False
    # The forward pass that was still running when the part became final.
    forecast: Forecast | None = None

    @property
    def size(self) -> int:
        return len(self.pieces) * len(self.sources) * self.band.length


def check_grant(local: Local, link: Uplink, grant: Grant) -> None:
    """After this, the grant names only memory that the receiver has registered."""
    chunk, theirs = grant.chunk, link.hello.staging
    if not 0 <= chunk.band < len(link.plan):
        raise ProtocolError(f"band {chunk.band} is not in the plan")
    band = link.plan[chunk.band]
    if not 0 <= chunk.first_piece < chunk.stop_piece <= len(band):
        raise ProtocolError(f"pieces {chunk.first_piece} to {chunk.stop_piece} are not in the plan")
    if not 0 <= chunk.start < chunk.stop <= MAX_TOKENS:
        raise ProtocolError(f"positions {chunk.start} to {chunk.stop} are not in any prompt")
    if chunk.direct:
        if len(grant.rows) != 8 * (chunk.stop - chunk.start):
            raise ProtocolError("a direct grant does not have one row for each position")
        check_rows(band.stream, _granted_rows(grant).rows, link.targets.capacity[band.stream])
    elif grant.slot is None or grant.slot >= theirs.slots:
        raise ProtocolError(f"slot {grant.slot} is not one of the receiver's {theirs.slots}")
    elif (
        theirs.address(grant.slot) + chunk.size(band) > theirs.spare
        or chunk.first_pieces(band, 0).size(band) > local.staging.slot_bytes
        or not local.staging.slots
    ):
        raise ProtocolError(f"a chunk of {chunk.size(band)} bytes does not fit the staging")


def cut_final_parts(local: Local, held: HeldGrant, source: Source) -> None:
    """Adds to the grant's parts whatever has become final since the last call."""
    link, chunk = held.upload.link, held.grant.chunk
    band, layers = link.plan[chunk.band], link.layers[chunk.band]
    if band.stream not in source.final:
        return
    if held.cut is None:
        held.start = min(max(chunk.start, source.rows[band.stream].start), chunk.stop)
        held.cut = Staircase(held.start, chunk.first_piece)
    final = source.final[band.stream]
    for below, reached in reversed(final.steps):
        right, top = min(chunk.stop_piece, bisect_left(layers, below)), min(chunk.stop, reached)
        gaps = held.cut.gaps(right, top)
        size = sum((gap.right - gap.left) * (top - gap.bottom) for gap in gaps) * band.length
        is_sliver = right < chunk.stop_piece and size < local.limits.least_step_bytes
        # Staging holds a chunk piece by piece, so a packed piece is written with all its rows.
        if is_sliver or not (chunk.direct or top == chunk.stop):
            continue
        running = source.forecast if below < ALL_LAYERS and reached == final.height else None
        for gap in gaps:
            held.parts += _parts(local, held.grant, band, gap._replace(top=top), source, running)
        held.cut.rise(right, top)
    held.is_all_cut = held.cut.covers(chunk.stop_piece, chunk.stop)
    if held.is_all_cut and chunk.direct and held.grant.checksum:
        own = band.stripe.own_positions(range(held.start, chunk.stop), source.rotation)
        if own:
            pieces = range(chunk.first_piece, chunk.stop_piece)
            held.parts.append(Part(band, pieces, _sources(band, own, source), digest_only=True))


def _granted_rows(grant: Grant) -> RowMap:
    return RowMap(grant.chunk.start, np.frombuffer(grant.rows, dtype="<i8"))


def _sources(band: Band, own: range, source: Source) -> Indices:
    rows = source.rows[band.stream].between
    return band.stripe.source_rows(rows, own.start, own.stop, source.rotation)


def _parts(
    local: Local, grant: Grant, band: Band, gap: Gap, source: Source, forecast: Forecast | None
) -> Iterator[Part]:
    if not (own := band.stripe.own_positions(range(gap.bottom, gap.top), source.rotation)):
        return
    pieces, sources = range(gap.left, gap.right), _sources(band, own, source)
    if not grant.chunk.direct:
        yield Part(band, pieces, sources, gathered=True, forecast=forecast)
        return
    granted = _granted_rows(grant).between
    targets = band.stripe.target_rows(granted, own.start, own.stop, source.rotation)
    breaks, gathered = _breaks(local, band, sources, targets)
    limits, piece_bytes = local.limits.chunks, local.limits.chunks.direct_bytes
    if gathered:
        piece_bytes = local.staging.slot_bytes
        limits = replace(limits, direct_bytes=max(piece_bytes, limits.packed_bytes))
    for some, rows, runs in direct_writes(
        pieces, len(own), band.length, breaks, limits, piece_bytes
    ):
        yield Part(
            band, some, sources[rows], targets[rows], runs * len(some), gathered, False, forecast
        )


def _breaks(
    local: Local, band: Band, sources: Indices, targets: Indices
) -> tuple[Sequence[int], bool]:
    """Where a direct write needs a new descriptor, and whether its rows are gathered first.

    They are if only the sender's are too scattered for the wire. So the receiver can choose the
    direct path from its own rows alone.
    """
    if local.limits.chunks.descriptors is None:
        return (), False
    if not band.whole:
        return range(1, len(sources)), False
    theirs = run_breaks(targets).tolist()
    both = sorted({*theirs, *run_breaks(sources).tolist()})
    saved = len(both) - len(theirs)
    is_fine = not saved or local.limits.rule.prefers_direct(band, len(sources), saved + 1)
    return (both, False) if is_fine or not local.staging.slots else (theirs, True)
