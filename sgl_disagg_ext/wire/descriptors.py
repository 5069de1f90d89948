"""Turns copies into descriptors, one for each run of bytes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from sgl_disagg_ext.layout.pieces import Copy, Selection
from sgl_disagg_ext.layout.rows import run_breaks


class Descriptors(NamedTuple):
    sources: list[int]
    targets: list[int]
    lengths: list[int]


def descriptors_of(copies: Sequence[Copy]) -> Descriptors:
    found = Descriptors([], [], [])
    for copy in copies:
        pieces, firsts = copy.source.pieces, _first_rows_of_runs(copy)
        counts = (stop - start for start, stop in pairwise([*firsts, len(copy.source.rows)]))
        found.sources.extend(_addresses(copy.source, firsts))
        found.targets.extend(_addresses(copy.target, firsts))
        found.lengths.extend([count * pieces.length for count in counts] * len(pieces.address))
    return found


def _first_rows_of_runs(copy: Copy) -> list[int]:
    """A run goes on only where the pieces are whole rows, and neither side's rows jump."""
    strides = {stride for side in copy for stride in side.pieces.stride.tolist()}
    if strides != {copy.source.pieces.length}:
        return list(range(len(copy.source.rows)))
    return sorted({0, *(at for side in copy for at in run_breaks(side.rows).tolist())})


def _addresses(side: Selection, firsts: list[int]) -> list[int]:
    address, stride = side.pieces.address[:, None], side.pieces.stride[:, None]
    return list((address + stride * side.rows.take(firsts)).ravel().tolist())
