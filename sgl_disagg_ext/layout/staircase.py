"""Readiness along the layer axis: how far each piece of a band has been offered.

During a forward pass, the early layers have more final positions than the late ones. An offer
raises some pieces to a position, and what it adds is a few rectangles of pieces by positions.
"""

from collections.abc import Iterable, Set
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from sgl_disagg_ext.layout.geometry import Layout, Stream
from sgl_disagg_ext.layout.plan import Band, Indices, Plan, Side


class Staircase:
    def __init__(self, band: Band) -> None:
        self._band = band
        # Each step is a run of pieces, and the position up to which they have been offered.
        self._steps = [(range(len(band)), 0)]

    def lies_within(self, buffers: Set[int]) -> bool:
        return set(self._buffers) <= buffers

    def rise(
        self, start: int, stop: int, buffers: Set[int] | None = None
    ) -> list[tuple[slice, int]]:
        """Offer `start` to `stop` of the source's `buffers`, or of all.

        Returns what had not been offered before: runs of pieces, each with its first new position.
        """
        news, steps = [], []
        for pieces, reached in self._steps:
            for run, is_offered in self._runs(pieces, buffers):
                is_news = is_offered and max(reached, start) < stop
                steps.append((run, stop if is_news else reached))
                news += [(run, max(reached, start))] if is_news else []
        self._steps = _joined(steps)
        return [(slice(run.start, run.stop), since) for run, since in _joined(news)]

    @cached_property
    def _buffers(self) -> list[int]:
        return list(self._band.source.buffer.tolist())

    def _runs(self, pieces: range, buffers: Set[int] | None) -> list[tuple[range, int]]:
        """Cuts `pieces` where they enter or leave `buffers`, and says which runs are in them."""
        if buffers is None:
            return [(pieces, True)]
        return _joined((range(at, at + 1), self._buffers[at] in buffers) for at in pieces)


def _joined(runs: Iterable[tuple[range, int]]) -> list[tuple[range, int]]:
    """Neighbours with the same value become one."""
    joined: list[tuple[range, int]] = []
    for run, value in runs:
        if joined and (joined[-1][0].stop, joined[-1][1]) == (run.start, value):
            run = range(joined.pop()[0].start, run.stop)
        joined.append((run, value))
    return joined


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
