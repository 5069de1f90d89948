"""Groups a rank's buffers into streams and parts, trusting sections only if they add up."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.geometry import Part, Ring, Section, Stream
from sgl_disagg_ext.layout.regions import Region, Regions


class Buffer(NamedTuple):
    """`row_bytes` is measured on the real buffer; `sections` come from the model's config."""

    part: str
    layer: int
    dtype: str
    region: Region
    row_bytes: int
    sections: tuple[Section, ...] | None
    repeat: int = 1
    order: str = "nhd"
    draft: bool = False
    group: int = 1
    stripe_rows: int = 0


class Survey:
    def __init__(self, tp_size: int) -> None:
        self.streams: list[Stream] = []
        self.regions: Regions = {}
        self.opaque: list[str] = []
        self._tp_size = tp_size

    def add(
        self,
        name: str,
        row_tokens: int,
        buffers: Iterable[Buffer],
        ring: Ring | None = None,
        page_size: int = 0,
    ) -> None:
        alike: dict[Part, list[Buffer]] = {}
        for buffer in buffers:
            alike.setdefault(self._shape(buffer), []).append(buffer)
        # Layers of another width get a part of their own. A buffer is known by name and layer.
        parts = [
            msgspec.structs.replace(shape, layers=tuple(buffer.layer for buffer in group))
            for shape, group in alike.items()
        ]
        self.streams.append(Stream(name, row_tokens, tuple(parts), ring, page_size))
        self.regions[name] = [buffer.region for group in alike.values() for buffer in group]
        self.opaque += dict.fromkeys(f"{name}/{part.name}" for part in parts if part.opaque)

    def _shape(self, buffer: Buffer) -> Part:
        part = Part(buffer.part, (), buffer.dtype, (), order=buffer.order, draft=buffer.draft)
        if buffer.sections is not None:
            shares = {"group": buffer.group, "stripe_rows": buffer.stripe_rows}
            described = msgspec.structs.replace(
                part, sections=buffer.sections, repeat=buffer.repeat, **shares
            )
            with contextlib.suppress(LayoutError):
                if described.row_bytes(self._tp_size) == buffer.row_bytes:
                    return described
        one_each = (Section(self._tp_size, buffer.row_bytes),)
        return msgspec.structs.replace(part, sections=one_each, opaque=True)
