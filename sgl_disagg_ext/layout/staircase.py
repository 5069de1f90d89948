"""Progress along two axes at once: layers, or pieces in the order of their layers, and positions.

During a forward pass the early layers have more final positions than the late ones. So what has
been computed, granted or written is always shaped like a staircase that falls from left to right.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.layout.plan import Band, Plan, Side

# A draft runs after all layers, and an opaque buffer has no known one. Both count as this layer.
_AFTER_THE_PASS = 1 << 30
ALL_LAYERS = _AFTER_THE_PASS + 1
_ENDLESS = 1 << 62


class Gap(NamedTuple):
    """From `left` to `right`, the staircase has reached `bottom`. Its neighbour is at `top`."""

    left: int
    right: int
    bottom: int
    top: int


class Staircase:
    """It begins at the height `floor`, and has nothing to the left of `left`."""

    def __init__(self, floor: int = 0, left: int = 0) -> None:
        self._left = left
        # Each step's right edge and height, from left to right.
        self.steps = [(_ENDLESS, floor)]

    @property
    def height(self) -> int:
        return self.steps[0][1]

    def covers(self, right: int, height: int) -> bool:
        return any(edge >= right and reached >= height for edge, reached in self.steps)

    def gaps(self, right: int, height: int) -> list[Gap]:
        """What it lacks of the rectangle that reaches to `right` and `height`."""
        gaps, left, top = [], self._left, height
        for edge, reached in self.steps:
            if left < min(edge, right) and reached < height:
                gaps.append(Gap(left, min(edge, right), reached, top))
            left, top = edge, min(reached, height)
        return gaps

    def rise(self, right: int, height: int) -> None:
        if right > self._left and not self.covers(right, height):
            kept = (step for step in self.steps if step[0] > right or step[1] > height)
            self.steps = sorted([*kept, (right, height)])


def in_layer_order(plan: Plan, source: Layout) -> tuple[Plan, list[list[int]]]:
    """Reorders each band, so that a group of layers is one run of pieces. Also gives the layers."""
    bands, layers = [], []
    of_buffers = {
        stream.name: np.array(
            [_AFTER_THE_PASS if part.draft or part.opaque else n for part, n in stream.buffers()]
        )
        for stream in source.streams
    }
    for band in plan:
        own = of_buffers[band.stream][band.source.buffer]
        bands.append(_reordered(band, np.argsort(own, kind="stable")))
        layers.append(sorted(own.tolist()))
    return tuple(bands), layers


def _reordered(band: Band, order: np.ndarray) -> Band:
    source, target = (Side(*(x[order] for x in side)) for side in (band.source, band.target))
    return replace(band, source=source, target=target)
