"""Ownership along the token axis, for ranks that take turns to hold a request's rows.

SGLang numbers a request's rows alike on all such ranks. Block `b` of those rows lives on rank
`b % ranks`, as its block `b // ranks`. A band moves one rank's blocks. Offers and grants count the
positions of the whole prompt, and `own_positions` turns those into the stripe's own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.pieces import Indices

# Gives the rows of the whole prompt's positions from a start to a stop.
RowsBetween = Callable[[int, int], Indices]


class Stripe(NamedTuple):
    """The blocks of one rank. A request's `rotation` is the rank that holds its first block."""

    ranks: int = 1
    rank: int = 0
    block_rows: int = 1
    # A side that is not striped holds every position.
    on_source: bool = False
    on_target: bool = False

    def count_before(self, position: int, rotation: int) -> int:
        """How many of the positions before `position` are in the stripe."""
        turns, rest = divmod(position, self.ranks * self.block_rows)
        into_own_block = rest - (self.rank - rotation) % self.ranks * self.block_rows
        return turns * self.block_rows + min(max(into_own_block, 0), self.block_rows)

    def most_among(self, positions: int) -> int:
        """How many of so many neighbouring positions can be in the stripe, at any rotation."""
        turns, rest = divmod(positions, self.ranks * self.block_rows)
        return turns * self.block_rows + min(rest, self.block_rows)

    def positions_for(self, rows: int) -> int:
        """So many neighbouring positions have at most `rows` in the stripe."""
        return rows // self.block_rows * self.block_rows * self.ranks or rows

    def source_rows(self, between: RowsBetween, start: int, stop: int, rotation: int) -> Indices:
        rows = self._select(between, start, stop, rotation)
        return self._in_own_pool(rows) if self.on_source else rows

    def target_rows(self, between: RowsBetween, start: int, stop: int, rotation: int) -> Indices:
        rows = self._select(between, start, stop, rotation)
        return self._in_own_pool(rows) if self.on_target else rows

    def own_positions(self, positions: range, rotation: int) -> range:
        """The stripe's own positions among these of the whole prompt."""
        if self.ranks == 1:
            return positions
        edges = positions.start, positions.stop
        return range(*(self.count_before(edge, rotation) for edge in edges))

    def _select(self, between: RowsBetween, start: int, stop: int, rotation: int) -> Indices:
        if self.ranks == 1:
            return between(start, stop)
        if start == stop:
            return np.empty(0, dtype=np.int64)
        first = self._in_prompt(start, rotation)
        rows = between(first, self._in_prompt(stop - 1, rotation) + 1)
        return rows.take(self._in_prompt(np.arange(start, stop), rotation) - first)

    def _in_prompt(self, position: Any, rotation: int) -> Any:
        block = position // self.block_rows * self.ranks + (self.rank - rotation) % self.ranks
        return block * self.block_rows + position % self.block_rows

    def _in_own_pool(self, rows: Indices) -> Indices:
        blocks, offsets = np.divmod(rows, self.block_rows)
        if (blocks % self.ranks != self.rank).any():
            raise ProtocolError(f"the request's pages do not go round the {self.ranks} ranks")
        own: Indices = blocks // self.ranks * self.block_rows + offsets
        return own


EVERY_ROW = Stripe()
