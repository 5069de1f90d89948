"""The chunks that decode can grant as it names its pages, before prefill has offered anything.

Decode knows neither where prefill's rows jump nor how full the last page is. So it assumes a jump
at each of prefill's pages, and a full last page. Both sides later cut the chunk to the prompt.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np

from sgl_disagg_ext.layout.chunks import (
    Chunk,
    ChunkLimits,
    PathRule,
    direct_chunks,
    packed_chunks,
)
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.rows import RowMap, as_indices, run_breaks
from sgl_disagg_ext.protocol.incoming import Incoming, PrefillLink
from sgl_disagg_ext.protocol.limits import MAX_EARLY_GRANTS


def rows_known_early(incoming: Incoming, layout: Layout) -> dict[str, RowMap]:
    """The KV and per-request states. Where a window lies depends on the prompt's length."""
    states = zip(layout.streams[1:], incoming.states, strict=False)
    known = {s.name: RowMap(0, as_indices(slots)) for s, slots in states if not s.row_tokens}
    return {KV: incoming.rows[KV], **known}


def early_chunks(
    link: PrefillLink, index: int, located: RowMap, layout: Layout, rule: PathRule
) -> list[Chunk]:
    """All the chunks of one band, or none if it is better to wait for the offer."""
    band, positions = link.plan[index], len(located.rows)
    own_breaks = run_breaks(located.rows)
    their_page = _page_rows(link.source.layout, band) if band.whole else 1
    size = positions * len(band) * band.length
    chunks: list[Chunk] = []
    # Counting is cheaper than listing, and rules out most requests with small pages.
    if rule.prefers_direct(band, positions, max(len(own_breaks), positions // their_page)):
        page_starts = np.arange(-located.start % their_page or their_page, positions, their_page)
        breaks = np.union1d(own_breaks, page_starts) + located.start
        if rule.prefers_direct(band, positions, len(breaks) + 1):
            in_order = _by_position(index, band, located, breaks, their_page, link.chunks)
            chunks = list(islice(in_order, MAX_EARLY_GRANTS + 1))
            # A chunk that starts inside our last page might turn out to be past the prompt's end.
            safe = chunks[-1].start <= located.stop - _page_rows(layout, band)
            return chunks if safe else []
    surely_packed = not rule.prefers_direct(band, positions, len(own_breaks) + 1)
    if size <= max(link.slot_bytes, link.chunks.packed_bytes if surely_packed else 0):
        span = located.start, located.stop
        chunks = list(packed_chunks(index, band, *span, link.slot_bytes, link.chunks.packed_bytes))
    return chunks if len(chunks) == 1 else []


def _page_rows(layout: Layout, band: Band) -> int:
    return layout.page_size // layout.streams[0].row_tokens if band.stream == KV else 1


def _by_position(
    index: int, band: Band, located: RowMap, breaks: Indices, run_rows: int, limits: ChunkLimits
) -> Iterator[Chunk]:
    """All the buffers of a few pages at a time, so that a chunked prefill can send as it goes."""
    runs = min(limits.descriptors, limits.direct_bytes // (run_rows * band.length))
    runs = max(1, runs // len(band))
    edges = [located.start, *breaks[runs - 1 :: runs].tolist(), located.stop]
    for start, stop in pairwise(edges):
        yield from direct_chunks(index, band, start, stop, breaks, limits)
