"""What the kernels and the wires are given. It needs only NumPy, so the kernels can run alone."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# The widths, in bytes, in which the kernels move memory.
ALIGNMENTS = (16, 4, 1)


class Pieces(NamedTuple):
    """Piece `p` of row `r` is `length` bytes at `address[p] + r * stride[p]`."""

    address: Indices
    stride: Indices
    length: int
    alignment: int

    def only(self, pieces: slice) -> "Pieces":
        if pieces == slice(0, len(self.address)):
            return self
        return Pieces(self.address[pieces], self.stride[pieces], self.length, self.alignment)


class Selection(NamedTuple):
    """Some rows of some pieces, taken piece by piece."""

    pieces: Pieces
    rows: Indices

    @classmethod
    def of_bytes(cls, address: int, size: int) -> "Selection":
        one = np.ones(1, dtype=np.int64)
        return cls(Pieces(one * address, one * size, size, _alignment(address, size)), one - 1)

    @property
    def size(self) -> int:
        return len(self.pieces.address) * len(self.rows) * self.pieces.length

    def packed_at(self, address: int) -> "Selection":
        """Where the same bytes lie when they are put one after another, from `address` on."""
        count, length = len(self.pieces.address), self.pieces.length
        starts = address + np.arange(count, dtype=np.int64) * (len(self.rows) * length)
        strides = np.full(count, length, dtype=np.int64)
        pieces = Pieces(starts, strides, length, _alignment(address, length))
        return Selection(pieces, np.arange(len(self.rows), dtype=np.int64))


class Copy(NamedTuple):
    """Both sides have the same number of pieces and of rows, and pieces of the same length."""

    source: Selection
    target: Selection

    @classmethod
    def of_bytes(cls, source: int, target: int, size: int) -> "Copy":
        return cls(Selection.of_bytes(source, size), Selection.of_bytes(target, size))


def _alignment(address: int, length: int) -> int:
    return next(size for size in ALIGNMENTS if (address | length) % size == 0)
