"""A rank's buffers, described by the model's true totals.

Every buffer is rows of sections, and a rank owns one interval of each section. Ranks that own the
same interval hold either the same rows, or a stripe of them each.
"""

from typing import Annotated

from msgspec import Meta, Struct

from sgl_disagg_ext.errors import LayoutError

MAX_RANKS = 4096
MAX_LAYERS = 1024

Name = Annotated[str, Meta(max_length=256)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Size = Annotated[int, Meta(ge=1, le=MAX_RANKS)]

KV = "kv"


class Section(Struct, frozen=True):
    """`units` heads or groups in the whole model. One unit is a section that every rank holds."""

    units: Annotated[int, Meta(ge=1, le=1 << 20)]
    unit_bytes: Annotated[int, Meta(ge=1, le=1 << 30)]

    def owned(self, rank: int, tp_size: int) -> range:
        """Units are split evenly; with fewer units than ranks, neighbours hold replicas."""
        if self.units % tp_size and tp_size % self.units:
            raise LayoutError(f"{self.units} heads cannot be spread over TP {tp_size}")
        first = rank * self.units // tp_size
        return range(first, first + max(1, self.units // tp_size))

    def holders(self, unit: int, tp_size: int) -> range:
        first = unit * tp_size // self.units
        return range(first, first + max(1, tp_size // self.units))

    def local_bytes(self, tp_size: int) -> int:
        return len(self.owned(0, tp_size)) * self.unit_bytes


class Part(Struct, frozen=True, omit_defaults=True):
    """One buffer for each of `layers`, all of one shape. A row is the sections, `repeat` times."""

    name: Name
    layers: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    dtype: Name
    sections: Annotated[tuple[Section, ...], Meta(min_length=1, max_length=8)]
    repeat: Annotated[int, Meta(ge=1, le=64)] = 1
    order: Name = "nhd"
    # We do not know how it is split, so it pairs only with the same rank at the same TP size.
    opaque: bool = False
    # A speculative draft's buffer, which only one side may have.
    draft: bool = False
    # Sections are split between groups of this many neighbouring ranks.
    group: Size = 1
    # If it is not 0, the ranks of a group take turns to hold this many rows.
    stripe_rows: Annotated[int, Meta(ge=0, le=1 << 16)] = 0

    def groups(self, tp_size: int) -> int:
        if tp_size % self.group:
            raise LayoutError(f"TP {tp_size} cannot be cut into groups of {self.group} ranks")
        return tp_size // self.group

    def row_bytes(self, tp_size: int) -> int:
        groups = self.groups(tp_size)
        return self.repeat * sum(section.local_bytes(groups) for section in self.sections)


class Ring(Struct, frozen=True):
    """Each page of the stream `pages_of` has `rows` rows, which its positions take in turn.

    Only the last `live` positions matter, so the two sides' rings may differ in size.
    """

    pages_of: Name
    rows: Size
    live: Size


class Stream(Struct, frozen=True, omit_defaults=True):
    """Buffers that share one index list.

    A row covers `row_tokens` tokens: 1, or a page if its bytes cannot be split by token.
    With 0 it is a slot of per-request state, and the two sides' slots pair up in order.
    """

    name: Name
    row_tokens: Annotated[int, Meta(ge=0, le=1 << 16)]
    parts: Annotated[tuple[Part, ...], Meta(max_length=MAX_LAYERS)]
    # Such a stream has no index list of its own, and comes after all that have one.
    ring: Ring | None = None
    # The tokens in a page of its index list, if that is not the layout's page size.
    page_size: Annotated[int, Meta(ge=0, le=1 << 16)] = 0

    def buffers(self) -> list[tuple[Part, int]]:
        """Every (part, layer), in the order in which the rank lists their addresses."""
        return [(part, layer) for part in self.parts for layer in part.layers]

    def row_bytes(self, tp_size: int) -> int:
        return sum(part.row_bytes(tp_size) * len(part.layers) for part in self.parts)


class Layout(Struct, frozen=True):
    """The same for every TP rank of one pipeline stage."""

    # Facts that both sides must share, such as the architecture and the window.
    model: Annotated[dict[Name, Name], Meta(max_length=32)]
    tp_size: Size
    page_size: Annotated[int, Meta(ge=1, le=1 << 16)]
    streams: Annotated[tuple[Stream, ...], Meta(max_length=32)]
    # The first token's metadata: the bytes of a row in each named buffer.
    aux: Annotated[dict[Name, Annotated[int, Meta(ge=1, le=1 << 22)]], Meta(max_length=32)] = {}

    def stream(self, name: str) -> Stream | None:
        return next((stream for stream in self.streams if stream.name == name), None)

    def has_draft(self) -> bool:
        return any(part.draft for stream in self.streams for part in stream.parts)

    def has_groups(self) -> bool:
        """Whether ranks share their heads, as they do under context parallelism."""
        return any(part.group > 1 for stream in self.streams for part in stream.parts)

    def stripe_ranks(self) -> int:
        """How many ranks take turns to hold the KV's rows."""
        return max((part.group for part in self.streams[0].parts if part.stripe_rows), default=1)


class Position(Struct, frozen=True, kw_only=True):
    """Where a rank stands in its server. `tp_rank` counts within its attention group.

    The ranks of a CP group count as neighbouring TP ranks or, if they split the layers, as stages.
    """

    tp_rank: Rank = 0
    pp_rank: Rank = 0
    pp_size: Size = 1
    dp_rank: Rank = 0
    dp_size: Size = 1

    def __str__(self) -> str:
        dp = f"DP{self.dp_rank} " if self.dp_size > 1 else ""
        pp = f"PP{self.pp_rank} " if self.pp_size > 1 else ""
        return f"{dp}{pp}TP{self.tp_rank}"


class Shard(Struct, frozen=True):
    """One rank's share of the model."""

    layout: Layout
    position: Position

    def __post_init__(self) -> None:
        at = self.position
        if at.tp_rank >= self.layout.tp_size or at.pp_rank >= at.pp_size:
            raise ValueError("a TP or PP rank is not below its size")
        if at.dp_rank >= at.dp_size:
            raise ValueError("the DP rank is not below the DP size")

    @property
    def group_rank(self) -> int:
        """Its number among the ranks that serve one request, counted stage by stage."""
        return self.position.pp_rank * self.layout.tp_size + self.position.tp_rank
