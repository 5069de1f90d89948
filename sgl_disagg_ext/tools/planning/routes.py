"""What each prefill rank sends to each decode rank for one request, by the backend's planner."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.compatibility import check_sources
from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Shard
from sgl_disagg_ext.layout.plan import make_plan, overlaps
from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.layouts import rows_sent

_MADE_OF_HEADS = ("k", "v", "draft_k", "draft_v", "temporal")


class Share(Struct, frozen=True):
    stream: str
    part: str
    # The first and the last. None for a part that is not made of heads.
    heads: tuple[int, int] | None
    # Ranks that hold the same heads share out the layers.
    layers: int
    of_layers: int
    # Where ranks take turns to hold the tokens, the route carries one in this many.
    token_ranks: int = 1


class Route(Struct, frozen=True):
    # In a pipeline, ranks are counted stage by stage.
    prefill_rank: int
    decode_rank: int
    shares: list[Share]
    bytes: int


class Transfer(Struct, frozen=True):
    bytes_per_request: int
    bytes_by_stream: dict[str, int]
    routes: list[Route]


def plan_transfer(prefill: Layout, decode: Layout, tokens: int, window: int) -> Transfer:
    return plan_between_stages([prefill], [decode], tokens, window)


def plan_between_stages(
    prefill: Sequence[Layout], decode: Sequence[Layout], tokens: int, window: int
) -> Transfer:
    try:
        check_pairing(prefill, decode)
    except LayoutError as error:
        raise ModelError(f"The two servers would refuse each other: {error}.") from None
    sources, targets = _shards(prefill), _shards(decode)
    rows = {s.name: rows_sent(s, tokens, window, decode[0].page_size) for s in decode[0].streams}
    layers: Counter[tuple[str, str]] = Counter()
    for stream in (stream for stage in prefill for stream in stage.streams):
        layers.update({(stream.name, part.name): len(part.layers) for part in stream.parts})
    totals = dict.fromkeys(rows, 0)
    routes = []
    for source in sources:
        for target in targets:
            if not (shares := [s for s in _shares(source, target, layers) if rows[s.stream]]):
                continue
            before = sum(totals.values())
            for band in make_plan(source, target):
                count = band.stripe.count_before(rows[band.stream], 0)
                totals[band.stream] += count * band.length * len(band)
            size = sum(totals.values()) - before
            routes.append(Route(source.group_rank, target.group_rank, shares, size))
    return Transfer(sum(totals.values()), totals, routes)


def _shards(stages: Sequence[Layout]) -> list[Shard]:
    return [
        Shard(layout, Position(tp_rank=rank, pp_rank=stage, pp_size=len(stages)))
        for stage, layout in enumerate(stages)
        for rank in range(layout.tp_size)
    ]


def check_pairing(prefill: Sequence[Layout], decode: Sequence[Layout]) -> None:
    sources, targets = (
        [
            Shard(layout, Position(pp_rank=at, pp_size=len(stages)))
            for at, layout in enumerate(stages)
        ]
        for stages in (prefill, decode)
    )
    for target in targets:
        check_sources(sources, target)


def _shares(source: Shard, target: Shard, layers: Counter[tuple[str, str]]) -> Iterator[Share]:
    if target.position.pp_size > 1 and source.position.pp_rank != target.position.pp_rank:
        return
    wanted = {(s.name, part.name): part for s in target.layout.streams for part in s.parts}
    for stream in source.layout.streams:
        for part in stream.parts:
            theirs = wanted.get(key := (stream.name, part.name))
            if theirs is None or not _have_units_in_common(part, theirs, source, target):
                continue
            each = (overlaps(part, at, source, target, theirs) for at in range(len(part.layers)))
            if owed := [found for found in map(list, each) if found]:
                units = owed[0][0].units
                heads = (units[0], units[-1]) if part.name in _MADE_OF_HEADS else None
                turns = max(side.group if side.stripe_rows else 1 for side in (part, theirs))
                yield Share(*key, heads, len(owed), layers[key], turns)


def _have_units_in_common(ours: Part, theirs: Part, source: Shard, target: Shard) -> bool:
    """Rules out most pairs of two large servers without a look at every layer."""
    for section in ours.sections:
        held, wanted = (
            section.owned(shard.position.tp_rank // part.group, part.groups(shard.layout.tp_size))
            for part, shard in ((ours, source), (theirs, target))
        )
        if max(held.start, wanted.start) < min(held.stop, wanted.stop):
            return True
    return False
