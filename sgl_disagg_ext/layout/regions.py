"""Where a rank's buffers lie in its memory."""

from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import Meta, Struct

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.geometry import Layout, Part
from sgl_disagg_ext.layout.pieces import Indices, Pieces
from sgl_disagg_ext.layout.plan import Band, Side


class Region(Struct, frozen=True, array_like=True):
    address: Annotated[int, Meta(gt=0, lt=1 << 62)]
    size: Annotated[int, Meta(gt=0, lt=1 << 48)]


# For each stream, a region for each of `Stream.buffers()`.
Regions = dict[str, list[Region]]


def _rows_in(region: Region, part: Part, tp_size: int) -> int:
    """A striped part counts the rows of its whole group."""
    rows = region.size // part.row_bytes(tp_size)
    return (rows - rows % part.stripe_rows) * part.group if part.stripe_rows else rows


class AddressMap:
    """A layout laid onto its regions. A row below `capacity` is inside every one of them."""

    def __init__(self, layout: Layout, regions: Regions) -> None:
        self.regions = regions
        self.capacity: dict[str, int] = {}
        self._bases: dict[str, Indices] = {}
        self._located: WeakKeyDictionary[Band, dict[int, Pieces]] = WeakKeyDictionary()
        for stream in layout.streams:
            listed, buffers = regions.get(stream.name, []), stream.buffers()
            if len(listed) != len(buffers):
                raise LayoutError(
                    f"{stream.name} has {len(buffers)} buffers but {len(listed)} addresses"
                )
            rows = (
                _rows_in(region, part, layout.tp_size)
                for region, (part, _) in zip(listed, buffers, strict=True)
            )
            self.capacity[stream.name] = min(rows, default=1 << 40)
            self._bases[stream.name] = np.array([r.address for r in listed], dtype=np.int64)

    def locate(self, band: Band, side: Side) -> Pieces:
        """`side` is the band's source or its target. The answer is kept while the band lives."""
        known = self._located.setdefault(band, {})
        if id(side) not in known:
            address = self._bases[band.stream][side.buffer] + side.offset
            known[id(side)] = Pieces(address, side.stride, band.length, band.alignment)
        return known[id(side)]

    def all_regions(self) -> list[Region]:
        return [region for listed in self.regions.values() for region in listed]
