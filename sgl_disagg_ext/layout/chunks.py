"""Cuts a band's positions into chunks, each one grant's worth, and picks their path."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from sgl_disagg_ext.layout.plan import Band
from sgl_disagg_ext.layout.rows import ceil_div

SLOT_BYTES = 8 << 20
CHUNKS_IN_FLIGHT = 4
# A direct grant lists decode's rows, which must fit one control frame.
MAX_GRANT_ROWS = 1 << 20


class Chunk(Struct, frozen=True, array_like=True):
    """Some pieces of one band, at some positions. Staging holds it piece by piece."""

    band: int
    first_piece: int
    stop_piece: int
    start: int
    stop: int
    # It is written into decode's pool, and not into its staging.
    direct: bool = False
    # It was offered before its forward pass had ended.
    ahead: bool = False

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

    def within(self, start: int, stop: int) -> "Chunk":
        """Only the positions from `start` to `stop`, which may be none."""
        start = max(start, self.start)
        return replace(self, start=start, stop=max(start, min(stop, self.stop)))


@dataclass(frozen=True)
class ChunkLimits:
    """The most that one write of a wire carries."""

    # A packed chunk may always fill one slot. Beyond that it takes neighbouring slots.
    packed_bytes: int
    direct_bytes: int
    # None if the wire needs no descriptor for each run of bytes.
    descriptors: int | None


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
        pieces = _even_step(len(band), most_pieces)
        for piece in range(0, len(band), pieces):
            yield Chunk(index, piece, min(piece + pieces, len(band)), first, end)


def direct_chunks(index: int, band: Band, start: int, stop: int, size: int) -> Iterator[Chunk]:
    """Chunks of at most `size` bytes."""
    piece_bytes = min(size, MAX_GRANT_ROWS * band.length)
    chunks = packed_chunks(index, band, start, stop, piece_bytes, size)
    return (replace(chunk, direct=True) for chunk in chunks)


def direct_writes(
    chunk: Chunk, band: Band, breaks: Sequence[int], limits: ChunkLimits, piece_bytes: int
) -> Iterator[tuple[Chunk, int]]:
    """Cuts a direct chunk into what single writes can carry. Each comes with its number of runs.

    `breaks` are the positions, in order, at which a new run of bytes begins.
    """
    pieces, start = chunk.stop_piece - chunk.first_piece, chunk.start
    # A write takes as many runs as fill it, with a descriptor for each run in each piece.
    most_runs = max(1, limits.descriptors // pieces) if limits.descriptors else len(breaks) + 1
    while start < chunk.stop:
        first = bisect_right(breaks, start)
        stop = min(chunk.stop, start + piece_bytes // band.length)
        if first + most_runs <= len(breaks):
            stop = min(stop, breaks[first + most_runs - 1])
        runs = bisect_left(breaks, stop) - first + 1
        most = limits.direct_bytes // ((stop - start) * band.length)
        step = _even_step(pieces, min(most, limits.descriptors or most))
        for piece in range(chunk.first_piece, chunk.stop_piece, step):
            end = min(piece + step, chunk.stop_piece)
            yield replace(chunk, first_piece=piece, stop_piece=end, start=start, stop=stop), runs
        start = stop


def _even_step(count: int, most: int) -> int:
    """Even sizes keep the wire full. It would idle through the round trip of a last sliver."""
    return ceil_div(count, ceil_div(count, most))
