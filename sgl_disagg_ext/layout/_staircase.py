"""Readiness along the layer axis: how far each piece of a band has been offered.

During a forward pass, the early layers have more final positions than the late ones. An offer
raises some pieces to a position, and what it adds is a few rectangles of pieces by positions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from sgl_disagg_ext.layout.plan import Band, Side


class Staircase:
    def __init__(self, band: Band) -> None:
        self._band = band
        self._reached = np.zeros(len(band), dtype=np.int64)

    def rise(
        self, start: int, stop: int, buffers: Sequence[int] | None = None
    ) -> Iterator[tuple[slice, int]]:
        """Offer `start` to `stop` of the source's `buffers`, or of all.

        Returns each run of pieces for which that is news, with the first position that is.
        """
        since = np.clip(self._reached, start, stop)
        if buffers is not None:
            since[~np.isin(self._band.source.buffer, buffers)] = stop
        self._reached[since < stop] = stop
        edges = [0, *(np.diff(since).nonzero()[0] + 1).tolist(), len(since)]
        return ((slice(a, b), int(since[a])) for a, b in pairwise(edges) if since[a] < stop)


def part_of(band: Band, pieces: slice) -> Band:
    """The band of only these pieces, which it numbers from 0."""
    source, target = (Side(*(x[pieces] for x in side)) for side in (band.source, band.target))
    return replace(band, source=source, target=target)
