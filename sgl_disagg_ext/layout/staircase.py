"""Readiness along the layer axis: how far each piece of a band has been offered.

During a forward pass, the early layers have more final positions than the late ones. An offer
raises some pieces to a position, and what it adds is a few rectangles of pieces by positions.
"""

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from sgl_disagg_ext.layout.geometry import Layout, Stream
from sgl_disagg_ext.layout.plan import Band, Indices, Plan, Side


class Staircase:
    def __init__(self, band: Band) -> None:
        self._buffers: list[int] = band.source.buffer.tolist()
        self._reached = np.zeros(len(band), dtype=np.int64)

    def lies_within(self, buffers: Set[int]) -> bool:
        return set(self._buffers) <= buffers

    def rise(
        self, start: int, stop: int, buffers: Set[int] | None = None
    ) -> Iterator[tuple[slice, int]]:
        """Offer `start` to `stop` of the source's `buffers`, or of all.

        Returns each run of pieces for which that is news, with the first position that is.
        """
        since = np.minimum(np.maximum(self._reached, start), stop)
        if buffers is not None:
            since[[buffer not in buffers for buffer in self._buffers]] = stop
        self._reached[since < stop] = stop
        edges = [0, *(np.diff(since).nonzero()[0] + 1).tolist(), len(since)]
        return ((slice(a, b), int(since[a])) for a, b in pairwise(edges) if since[a] < stop)


@lru_cache(maxsize=64)
def layers_of(stream: Stream) -> Indices:
    """Each buffer's layer. A draft runs after all layers, and an opaque buffer has no known one."""
    never = 1 << 30
    layers = (never if part.draft or part.opaque else layer for part, layer in stream.buffers())
    return np.fromiter(layers, dtype=np.int64)


def in_layer_order(plan: Plan, source: Layout) -> Plan:
    """A plan has all of K before all of V. In this one, a group of layers is one run of pieces."""
    layers = {stream.name: layers_of(stream) for stream in source.streams}
    return tuple(
        part_of(band, np.argsort(layers[band.stream][band.source.buffer], kind="stable"))
        for band in plan
    )


def part_of(band: Band, pieces: slice | Indices) -> Band:
    """The band of only these pieces, which it numbers from 0."""
    source, target = (Side(*(x[pieces] for x in side)) for side in (band.source, band.target))
    return replace(band, source=source, target=target)
