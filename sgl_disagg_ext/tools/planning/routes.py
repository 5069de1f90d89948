"""What each prefill rank sends to each decode rank for one request, by the backend's planner."""

from collections.abc import Iterator

from msgspec import Struct

from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Shard
from sgl_disagg_ext.layout.plan import bytes_per_row, make_plan, overlaps
from sgl_disagg_ext.tools.planning.layouts import rows_sent


class Share(Struct, frozen=True):
    stream: str
    part: str
    # The first and the last. None for a part that is not made of heads.
    heads: tuple[int, int] | None
    # Ranks that hold the same heads share out the layers.
    layers: int
    of_layers: int


class Route(Struct, frozen=True):
    prefill_rank: int
    decode_rank: int
    shares: list[Share]
    bytes: int


class Transfer(Struct, frozen=True):
    bytes_per_request: int
    bytes_by_stream: dict[str, int]
    routes: list[Route]


def plan_transfer(prefill: Layout, decode: Layout, tokens: int, window: int) -> Transfer:
    rows = {s.name: rows_sent(s, tokens, window, decode.page_size) for s in decode.streams}
    totals = dict.fromkeys(rows, 0)
    routes = []
    for source in _shards(prefill):
        for target in _shards(decode):
            if not (shares := list(_shares(source, target))):
                continue
            plan = make_plan(source, target)
            sizes = {name: count * bytes_per_row(plan, name) for name, count in rows.items()}
            totals = {name: total + sizes[name] for name, total in totals.items()}
            ranks = source.position.tp_rank, target.position.tp_rank
            routes.append(Route(*ranks, shares, sum(sizes.values())))
    return Transfer(sum(totals.values()), totals, routes)


def _shards(layout: Layout) -> list[Shard]:
    return [Shard(layout, Position(tp_rank=rank)) for rank in range(layout.tp_size)]


def _shares(source: Shard, target: Shard) -> Iterator[Share]:
    for stream in source.layout.streams:
        for part in stream.parts:
            if not _have_units_in_common(part, source, target):
                continue
            layers = range(len(part.layers))
            owed = [found for at in layers if (found := list(overlaps(part, at, source, target)))]
            if owed:
                units = owed[0][0].units
                heads = (units[0], units[-1]) if part.name in ("k", "v", "temporal") else None
                yield Share(stream.name, part.name, heads, len(owed), len(layers))


def _have_units_in_common(part: Part, source: Shard, target: Shard) -> bool:
    """Rules out most pairs of two large servers without a look at every layer."""
    for section in part.sections:
        held = section.owned(source.position.tp_rank, source.layout.tp_size)
        wanted = section.owned(target.position.tp_rank, target.layout.tp_size)
        if max(held.start, wanted.start) < min(held.stop, wanted.stop):
            return True
    return False
