"""Early grants: those that decode makes as it names its pages, before prefill has offered anything.

Decode does not know how full the last page is, so both sides later cut the grant to the prompt.
Nor does it know where prefill's rows jump. So a direct one covers a whole band, and prefill cuts
it into writes as it computes the KV. Decode then has nothing to do until the one answer comes.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from sgl_disagg_ext.layout.chunks import (
    Chunk,
    ChunkLimits,
    PathRule,
    direct_chunks,
    packed_chunks,
)
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.plan import Band
from sgl_disagg_ext.layout.rows import RowMap, as_indices, ceil_div, run_breaks
from sgl_disagg_ext.protocol.incoming import Incoming, PrefillLink
from sgl_disagg_ext.protocol.messages import MAX_RUNS, Grant
from sgl_disagg_ext.protocol.writes import run_edges


def rows_known_early(incoming: Incoming, layout: Layout) -> dict[str, RowMap]:
    """Leaves out windows, because where they lie depends on the prompt's exact length."""
    states = zip(layout.streams[1:], incoming.states, strict=False)
    known = {s.name: RowMap(0, as_indices(slots)) for s, slots in states if not s.row_tokens}
    return {KV: incoming.rows[KV], **known}


def early_chunks(
    link: PrefillLink, index: int, located: RowMap, rule: PathRule, staging_bytes: int
) -> list[Chunk]:
    """Chunks that cover a band, or none if it is better to wait for the offer."""
    band, positions, theirs = link.plan[index], len(located.rows), link.source.layout
    if band.stripe.ranks > 1:
        # Only the offer says which positions are in the stripe.
        return []
    breaks = run_breaks(located.rows)
    their_page = theirs.page_size // theirs.streams[0].row_tokens if band.stream == KV else 1
    fewest_runs = len(breaks) + 1
    if rule.prefers_direct(band, positions, max(fewest_runs, ceil_div(positions, their_page))):
        # A digest covers one write, so with checksums decode has to choose the writes itself.
        if link.checksum or fewest_runs > MAX_RUNS:
            return []
        listed = tuple((breaks + located.start).tolist())
        return [Chunk(index, 0, len(band), located.start, located.stop, listed)]
    # A large band waits for the offer if prefill's rows could turn out to allow a direct write.
    large = positions * len(band) * band.length > link.slot_bytes
    if large and rule.prefers_direct(band, positions, fewest_runs):
        return []
    if positions > min(staging_bytes // len(band), link.slot_bytes) // band.length:
        return []
    sizes = link.slot_bytes, link.chunks.packed_bytes
    return list(packed_chunks(index, band, located.start, located.stop, *sizes))


def direct_parts(grant: Grant, band: Band, own: RowMap, limits: ChunkLimits) -> Iterator[Grant]:
    """Splits an early grant into the parts that prefill writes for the positions of `own`."""
    firsts = run_edges(grant)[:-1]
    jumps = {own.start + offset for offset in run_breaks(own.rows).tolist()}
    breaks = sorted(jumps.union(at for at in firsts if own.start < at < own.stop))

    def target_row(position: int) -> int:
        run = bisect_right(firsts, position) - 1
        return grant.rows[run] + position - firsts[run]

    # Each write takes as many runs as fill one batch, with a descriptor a run in each buffer.
    runs = max(1, limits.descriptors // len(band))
    for start, stop in pairwise([own.start, *breaks[runs - 1 :: runs], own.stop]):
        for part in direct_chunks(grant.chunk.band, band, start, stop, breaks, limits):
            rows = map(target_row, (part.start, *(part.breaks or ())))
            yield replace(grant, chunk=part, rows=tuple(rows))
