"""A fixed block of host memory in which retracted requests' KV and state wait."""

import bisect
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.geometry import KV, Shard
from sgl_disagg_ext.layout.plan import Indices, make_plan
from sgl_disagg_ext.layout.regions import AddressMap, Pieces
from sgl_disagg_ext.layout.rows import RowMap, ceil_div, check_rows

_ALIGNMENT = 16
_BYTES_PER_LAUNCH = 256 << 20


class Backup(NamedTuple):
    offset: int
    size: int
    # For each stream, the first position that was saved and the one after the last.
    spans: dict[str, tuple[int, int]]


class RetractionStore:
    """Whether a request fits follows only from sizes and order, so all ranks decide alike.

    Pipeline stages hold different layers; `row_costs` charges each the bytes of the largest.
    """

    def __init__(
        self,
        shard: Shard,
        addresses: AddressMap,
        copier: Copier,
        capacity: int,
        row_costs: Mapping[str, int] | None = None,
    ) -> None:
        self.capacity = capacity
        self._addresses = addresses
        self._copier = copier
        self._plan = make_plan(shard, shard)
        self._stripe_ranks = shard.layout.stripe_ranks()
        self._row_costs = row_costs or self.row_costs(shard)
        self._base = copier.allocate_host(capacity).address if capacity else 0
        self._taken: list[tuple[int, int]] = []

    @staticmethod
    def row_costs(shard: Shard) -> dict[str, int]:
        costs = {stream.name: 0 for stream in shard.layout.streams}
        for band in make_plan(shard, shard):
            costs[band.stream] += ceil_div(len(band) * band.length, band.stripe.ranks)
        return costs

    @property
    def used(self) -> int:
        return sum(size for _, size in self._taken)

    def save(self, rows: Mapping[str, RowMap]) -> Backup | None:
        """None if there is no space. The rows may be reused as soon as this returns."""
        counts = {name: len(located.rows) for name, located in rows.items()}
        if KV in counts:
            # Every rank of a striped group is charged for as many rows as its first rank has.
            counts[KV] = ceil_div(counts[KV], self._stripe_ranks) * self._stripe_ranks
        size = sum(self._row_costs[name] * count for name, count in counts.items())
        size = max(1, ceil_div(size, _ALIGNMENT)) * _ALIGNMENT
        offset = self._find_gap(size)
        if offset is None:
            return None
        backup = Backup(offset, size, {name: (at.start, at.stop) for name, at in rows.items()})
        self._copy(self._copier.gather, backup, rows)
        bisect.insort(self._taken, (offset, size))
        return backup

    def restore(self, backup: Backup, rows: Mapping[str, RowMap]) -> None:
        """Put the same positions back, in whatever rows they now have, and free the backup."""
        spans = {name: (at.start, at.stop) for name, at in rows.items()}
        if spans != backup.spans:
            raise LayoutError(f"positions {backup.spans} were saved, but {spans} are asked for")
        self._copy(self._copier.scatter, backup, rows)
        self.discard(backup)

    def discard(self, backup: Backup) -> None:
        self._taken.remove((backup.offset, backup.size))

    def _find_gap(self, size: int) -> int | None:
        start = 0
        for offset, taken in [*self._taken, (self.capacity, 0)]:
            if offset - start >= size:
                return start
            start = offset + taken
        return None

    def _copy(
        self,
        kernel: Callable[[Pieces, Indices, int], object],
        backup: Backup,
        rows: Mapping[str, RowMap],
    ) -> None:
        for name, located in rows.items():
            check_rows(name, located.rows, self._addresses.capacity[name])
        # A forward pass may still be writing to these rows, for this request or an earlier one.
        self._copier.synchronize()
        address = self._base + backup.offset
        # Bands with the coarsest alignment go first, so that each starts aligned.
        for band in sorted(self._plan, key=lambda band: -band.alignment):
            located, pieces = rows[band.stream], self._addresses.locate(band, band.source)
            start, stop = (band.stripe.count_before(at, 0) for at in (located.start, located.stop))
            rows_at_once = max(1, _BYTES_PER_LAUNCH // (len(band) * band.length))
            for first in range(start, stop, rows_at_once):
                end = min(first + rows_at_once, stop)
                kernel(pieces, band.stripe.source_rows(located.between, first, end, 0), address)
                address += (end - first) * len(band) * band.length
        self._copier.synchronize()
