"""What the pack kernels are given. It needs only NumPy, so that they can run on their own."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Pieces(NamedTuple):
    """Piece `p` of row `r` is `length` bytes at `address[p] + r * stride[p]`."""

    address: Indices
    stride: Indices
    length: int
    alignment: int

    def only(self, pieces: slice) -> "Pieces":
        return Pieces(self.address[pieces], self.stride[pieces], self.length, self.alignment)
