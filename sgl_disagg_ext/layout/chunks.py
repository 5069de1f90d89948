"""Cuts a band's positions into chunks, each one write's worth, and picks their path."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from sgl_disagg_ext.layout.plan import Band, Indices

# Chunks in flight to one peer stay within Mooncake's queue of 1,024 descriptors.
CHUNKS_IN_FLIGHT = 4
MAX_DESCRIPTORS = 1024 // CHUNKS_IN_FLIGHT
MAX_DIRECT_BYTES = 32 << 20


class Chunk(Struct, frozen=True, array_like=True):
    """Some pieces of one band, at some positions. A slot holds it piece by piece."""

    band: int
    first_piece: int
    stop_piece: int
    start: int
    stop: int
    # For a direct write: the positions after `start` at which a new descriptor begins.
    breaks: tuple[int, ...] | None = None

    @property
    def direct(self) -> bool:
        return self.breaks is not None

    @property
    def pieces(self) -> slice:
        return slice(self.first_piece, self.stop_piece)

    def size(self, band: Band) -> int:
        return (self.stop_piece - self.first_piece) * (self.stop - self.start) * band.length


@dataclass(frozen=True)
class PathRule:
    """The direct path is taken when the mean descriptor would have at least `min_run_bytes`."""

    min_run_bytes: float

    def prefers_direct(self, band: Band, positions: int, runs: int) -> bool:
        rows_per_run = positions / runs if band.whole else 1
        return band.length * rows_per_run >= self.min_run_bytes


def packed_chunks(
    index: int, band: Band, start: int, stop: int, slot_bytes: int
) -> Iterator[Chunk]:
    """Many rows of few buffers pack twice as fast as the reverse, which misses the TLB more."""
    most_rows = slot_bytes // band.length
    for first in range(start, stop, most_rows):
        end = min(first + most_rows, stop)
        pieces = most_rows // (end - first)
        for piece in range(0, len(band), pieces):
            yield Chunk(index, piece, min(piece + pieces, len(band)), first, end)


def direct_chunks(
    index: int, band: Band, start: int, stop: int, breaks: Indices
) -> Iterator[Chunk]:
    """`breaks` are the positions, in order, at which the rows of either side jump."""
    if not band.whole:
        breaks = np.arange(start + 1, stop)
    while start < stop:
        breaks = breaks[breaks > start]
        end = min(stop, start + MAX_DIRECT_BYTES // band.length)
        if len(breaks) >= MAX_DESCRIPTORS:
            end = min(end, int(breaks[MAX_DESCRIPTORS - 1]))
        inner = tuple(breaks[breaks < end].tolist())
        pieces = min(
            MAX_DESCRIPTORS // (len(inner) + 1), MAX_DIRECT_BYTES // ((end - start) * band.length)
        )
        for piece in range(0, len(band), pieces):
            yield Chunk(index, piece, min(piece + pieces, len(band)), start, end, inner)
        start = end
