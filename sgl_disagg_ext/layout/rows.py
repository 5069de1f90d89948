"""From SGLang's page and slot lists to buffer rows, keyed by position in the sequence.

Both sides count positions from the start of the prompt, so their page sizes may differ.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.geometry import KV, Layout, Ring, Stream
from sgl_disagg_ext.layout.plan import Indices


class RowMap(NamedTuple):
    """Position `start + i` of a stream lives in row `rows[i]` of each of its buffers."""

    start: int
    rows: Indices

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)

    def between(self, start: int, stop: int) -> Indices:
        if not self.start <= start <= stop <= self.stop:
            raise ProtocolError(
                f"positions {start} to {stop} are outside {self.start} to {self.stop}"
            )
        return self.rows[start - self.start : stop - self.start]

    def clipped(self, start: int, stop: int) -> "RowMap":
        stop = max(self.start, min(stop, self.stop))
        start = min(max(start, self.start), stop)
        return RowMap(start, self.between(start, stop))


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def as_indices(indices: ArrayLike | None) -> Indices:
    """A flat 64-bit copy. SGLang's int32 indices overflow when multiplied by a page's bytes."""
    return np.array([] if indices is None else indices, dtype=np.int64).reshape(-1)


def paged_rows(stream: Stream, page_size: int, pages: Indices, first_page: int) -> RowMap:
    per_page = page_size // stream.row_tokens
    rows = pages if per_page == 1 else (pages[:, None] * per_page + np.arange(per_page)).ravel()
    return RowMap(first_page * per_page, rows)


def state_rows(
    layout: Layout, states: Sequence[ArrayLike | None], tokens: int
) -> dict[str, RowMap]:
    """The rows of every stream but the KV. A paged state's list ends at the last token's page."""
    streams = [stream for stream in layout.streams if stream.name != KV and not stream.ring]
    if len(states) != len(streams):
        raise ProtocolError(f"got {len(states)} state index lists for {len(streams)} states")
    maps = {}
    for stream, indices in zip(streams, map(as_indices, states), strict=True):
        if not stream.row_tokens:
            maps[stream.name] = RowMap(0, indices)
            continue
        page_size = stream.page_size or layout.page_size
        first_page = ceil_div(tokens, page_size) - len(indices)
        if first_page < 0:
            raise ProtocolError(f"{stream.name} has {len(indices)} pages for {tokens} tokens")
        rows = paged_rows(stream, page_size, indices, first_page)
        maps[stream.name] = rows.clipped(0, ceil_div(tokens, stream.row_tokens))
    for stream in layout.streams:
        if stream.ring:
            pages = states[[each.name for each in streams].index(stream.ring.pages_of)]
            maps[stream.name] = _ring_rows(stream, stream.ring, layout, as_indices(pages), tokens)
    return maps


def _ring_rows(stream: Stream, ring: Ring, layout: Layout, pages: Indices, tokens: int) -> RowMap:
    stop = ceil_div(tokens, stream.row_tokens)
    positions = np.arange(max(0, stop - ring.live), stop)
    first_page = ceil_div(tokens, layout.page_size) - len(pages)
    listed = positions * stream.row_tokens // layout.page_size - first_page
    if (listed < 0).any():
        raise ProtocolError(f"{ring.pages_of} has too few pages for {stream.name}")
    return RowMap(stop - len(positions), pages[listed] * ring.rows + positions % ring.rows)


def check_rows(stream: str, rows: Indices, capacity: int) -> None:
    # Read as unsigned, a negative row is also too large.
    if len(rows) and rows.view(np.uint64).max() >= capacity:
        bad = rows[(rows < 0) | (rows >= capacity)][0]
        raise ProtocolError(f"row {bad} is outside the {capacity} registered rows of {stream}")


def run_breaks(rows: Indices) -> Indices:
    """The offsets into `rows` at which a row does not follow the one before it."""
    if len(rows) < 2:
        return rows[:0]
    return (rows[1:] - rows[:-1] != 1).nonzero()[0] + 1
