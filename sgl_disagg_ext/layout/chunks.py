"""Cuts a band into chunks, each one grant's worth, and a direct chunk into writes."""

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
    """Some pieces of one band, at some positions of the prompt. Staging holds it piece by piece."""

    band: int
    first_piece: int
    stop_piece: int
    start: int
    stop: int
    # It is written into decode's pool, and not into its staging.
    direct: bool = False

    @property
    def pieces(self) -> slice:
        return slice(self.first_piece, self.stop_piece)

    def size(self, band: Band) -> int:
        """In a striped band it can turn out smaller."""
        return (self.stop_piece - self.first_piece) * self._piece_bytes(band)

    def head(self, band: Band, piece_bytes: float, size: float) -> "Chunk":
        """Its first positions and pieces, within `piece_bytes` for each piece and `size` in all.

        Many rows of few buffers miss the TLB less than the opposite, and pack twice as fast.
        """
        rows = int(min(piece_bytes / band.length, MAX_GRANT_ROWS))
        stop = min(self.stop, self.start + min(band.stripe.positions_for(rows), MAX_GRANT_ROWS))
        head, pieces = replace(self, stop=stop), self.stop_piece - self.first_piece
        most = max(1, int(min(size / head._piece_bytes(band), pieces)))
        return replace(head, stop_piece=self.first_piece + _even_step(pieces, most))

    def first_pieces(self, band: Band, size: int) -> "Chunk":
        """As many as fit `size` bytes, but at least one."""
        fitting = max(1, size // self._piece_bytes(band))
        return replace(self, stop_piece=min(self.stop_piece, self.first_piece + fitting))

    def _piece_bytes(self, band: Band) -> int:
        return band.stripe.most_among(self.stop - self.start) * band.length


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


def direct_writes(
    pieces: range, rows: int, length: int, breaks: Sequence[int], limits: ChunkLimits, piece: int
) -> Iterator[tuple[range, slice, int]]:
    """Cuts `rows` of `pieces` into what single writes can carry, each with its number of runs.

    `breaks` are the rows, in order, at which a new run of bytes begins. A write has at most
    `piece` bytes of each piece.
    """
    # A write takes as many runs as fill it, with a descriptor for each run in each piece.
    most_runs = max(1, limits.descriptors // len(pieces)) if limits.descriptors else len(breaks) + 1
    start = 0
    while start < rows:
        first = bisect_right(breaks, start)
        stop = min(rows, start + piece // length)
        if first + most_runs <= len(breaks):
            stop = min(stop, breaks[first + most_runs - 1])
        runs = bisect_left(breaks, stop) - first + 1
        most = limits.direct_bytes // ((stop - start) * length)
        step = _even_step(len(pieces), min(most, limits.descriptors or most))
        for at in range(0, len(pieces), step):
            yield pieces[at : at + step], slice(start, stop), runs
        start = stop


def _even_step(count: int, most: int) -> int:
    """Even sizes keep the wire full. It would idle through the round trip of a last sliver."""
    return ceil_div(count, ceil_div(count, most))
