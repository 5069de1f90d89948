"""Checks a grant against the plan and the registered memory, and cuts it into parts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk, direct_writes
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.rows import RowMap, check_rows, run_breaks
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.messages import MAX_TOKENS, Grant
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Part


def check_grant(side: Machine[DecodeLink], link: DecodeLink, grant: Grant) -> None:
    """After this, the grant names only memory that decode has registered."""
    chunk, theirs = grant.chunk, link.hello.staging
    if not 0 <= chunk.band < len(link.plan):
        raise ProtocolError(f"band {chunk.band} is not in the plan")
    band = link.plan[chunk.band]
    if not 0 <= chunk.first_piece < chunk.stop_piece <= len(band):
        raise ProtocolError(f"pieces {chunk.first_piece} to {chunk.stop_piece} are not in the plan")
    if not 0 <= chunk.start < chunk.stop <= MAX_TOKENS:
        raise ProtocolError(f"positions {chunk.start} to {chunk.stop} were never offered")
    if chunk.direct:
        _check_rows(link, grant, band)
    elif grant.slot is None or grant.slot >= theirs.slots:
        raise ProtocolError(f"slot {grant.slot} is not one of decode's {theirs.slots}")
    elif (
        theirs.address(grant.slot) + chunk.size(band) > theirs.spare
        or (chunk.stop - chunk.start) * band.length > side.staging.slot_bytes
        or not side.staging.slots
    ):
        raise ProtocolError(f"a chunk of {chunk.size(band)} bytes does not fit the staging")


def _check_rows(link: DecodeLink, grant: Grant, band: Band) -> None:
    chunk, capacity = grant.chunk, link.targets.capacity[band.stream]
    if len(grant.rows) != 8 * (chunk.stop - chunk.start):
        raise ProtocolError("a direct grant does not have one row for each position")
    if grant.early and chunk.stop_piece - chunk.first_piece != len(band):
        raise ProtocolError("an early direct grant leaves out some of its band")
    if band.stripe.on_target and not grant.early:
        capacity //= band.stripe.ranks
    check_rows(band.stream, granted_rows(grant).rows, capacity)


def granted_rows(grant: Grant) -> RowMap:
    return RowMap(grant.chunk.start, np.frombuffer(grant.rows, dtype="<i8"))


def direct_parts(
    side: Machine[DecodeLink], band: Band, chunk: Chunk, sources: Indices, targets: Indices
) -> list[Part]:
    """If only prefill's rows are too scattered for the wire, they are gathered first.

    So decode can choose the direct path from its own rows, before it has heard of prefill's.
    """
    limits, slot_bytes = side.limits.chunks, side.staging.slot_bytes
    breaks: Sequence[int] = ()
    gathered = False
    if limits.descriptors is not None and not band.whole:
        breaks = range(chunk.start + 1, chunk.stop)
    elif limits.descriptors is not None:
        theirs = set(run_breaks(targets).tolist())
        both = theirs.union(run_breaks(sources).tolist())
        if both != theirs and side.staging.slots:
            saved = len(both) - len(theirs)
            gathered = not side.limits.rule.prefers_direct(band, len(sources), saved + 1)
        breaks = sorted(chunk.start + offset for offset in (theirs if gathered else both))
    if gathered:
        limits = replace(limits, direct_bytes=max(slot_bytes, limits.packed_bytes))
    piece_bytes, parts = slot_bytes if gathered else limits.direct_bytes, []
    for part, runs in direct_writes(chunk, band, breaks, limits, piece_bytes):
        rows = slice(part.start - chunk.start, part.stop - chunk.start)
        descriptors = runs * (part.stop_piece - part.first_piece)
        parts.append(Part(part, sources[rows], targets[rows], descriptors, gathered))
    return parts
