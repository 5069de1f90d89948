"""Cuts a band's positions into chunks, each one grant's worth, and picks their path."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.rows import ceil_div

SLOT_BYTES = 8 << 20
CHUNKS_IN_FLIGHT = 4
# Over TCP, the chunks in flight to one peer stay within Mooncake's queue of 1,024 descriptors.
MAX_DESCRIPTORS = 1024 // CHUNKS_IN_FLIGHT
MAX_DIRECT_BYTES = 32 << 20


class Chunk(Struct, frozen=True, array_like=True):
    """Some pieces of one band, at some positions. Staging holds it piece by piece."""

    band: int
    first_piece: int
    stop_piece: int
    start: int
    stop: int
    # For a direct write: the positions after `start` at which a new descriptor begins.
    breaks: tuple[int, ...] | None = None
    # It was offered before its forward pass had ended.
    ahead: bool = False

    @property
    def direct(self) -> bool:
        return self.breaks is not None

    @property
    def pieces(self) -> slice:
        return slice(self.first_piece, self.stop_piece)

    def size(self, band: Band) -> int:
        return (self.stop_piece - self.first_piece) * (self.stop - self.start) * band.length

    def split(self, band: Band, size: int) -> tuple["Chunk", "Chunk | None"]:
        """The first pieces, as many as fit `size` bytes but at least one, and the rest if any."""
        cut = self.first_piece + max(1, size // ((self.stop - self.start) * band.length))
        if cut >= self.stop_piece:
            return self, None
        return replace(self, stop_piece=cut), replace(self, first_piece=cut)

    def ending_by(self, stop: int) -> "Chunk":
        """Without the positions from `stop` on."""
        if stop >= self.stop:
            return self
        breaks = self.breaks and tuple(at for at in self.breaks if at < stop)
        return replace(self, stop=stop, breaks=breaks)


@dataclass(frozen=True)
class ChunkLimits:
    """The largest chunks that a rank handles. The defaults are those of release 0.1.0."""

    # A packed chunk may always fill one slot. Beyond that it takes neighbouring slots.
    packed_bytes: int = 0
    direct_bytes: int = MAX_DIRECT_BYTES
    descriptors: int = MAX_DESCRIPTORS


SMALL_CHUNKS = ChunkLimits()


@dataclass(frozen=True)
class PathRule:
    """Packing costs as much as `free_descriptors`, plus a descriptor for each `min_run_bytes`."""

    min_run_bytes: float
    free_descriptors: float = 0

    def prefers_direct(self, band: Band, positions: int, runs: int) -> bool:
        descriptors = len(band) * (runs if band.whole else positions)
        excess = descriptors - self.free_descriptors
        return excess * self.min_run_bytes <= len(band) * positions * band.length


def packed_chunks(
    index: int, band: Band, start: int, stop: int, slot_bytes: int, chunk_bytes: int = 0
) -> Iterator[Chunk]:
    """Each piece fits one slot, so a chunk can be split to fit whatever staging is free.

    A chunk takes many rows of few buffers, which misses the TLB less and packs twice as fast.
    """
    most_rows = slot_bytes // band.length
    for first in range(start, stop, most_rows):
        end = min(first + most_rows, stop)
        most_pieces = max(slot_bytes, chunk_bytes) // ((end - first) * band.length)
        # Even sizes keep the wire full. It would idle through the round trip of a last sliver.
        pieces = ceil_div(len(band), ceil_div(len(band), most_pieces))
        for piece in range(0, len(band), pieces):
            yield Chunk(index, piece, min(piece + pieces, len(band)), first, end)


def direct_chunks(
    index: int,
    band: Band,
    start: int,
    stop: int,
    breaks: Indices | Sequence[int],
    limits: ChunkLimits = SMALL_CHUNKS,
) -> Iterator[Chunk]:
    """`breaks` are the positions, in order, at which the rows of either side jump."""
    jumps: Sequence[int] = breaks.tolist() if isinstance(breaks, np.ndarray) else breaks
    if not band.whole:
        jumps = range(start + 1, stop)
    while start < stop:
        first = bisect_right(jumps, start)
        end = min(stop, start + limits.direct_bytes // band.length)
        if first + limits.descriptors <= len(jumps):
            end = min(end, jumps[first + limits.descriptors - 1])
        inner = tuple(jumps[first : bisect_left(jumps, end)])
        pieces = min(
            limits.descriptors // (len(inner) + 1),
            limits.direct_bytes // ((end - start) * band.length),
        )
        for piece in range(0, len(band), pieces):
            yield Chunk(index, piece, min(piece + pieces, len(band)), start, end, inner)
        start = end
