"""Which prefill ranks and decode ranks talk about a request.

Every prefill rank has at least one partner even if it has nothing to send, or it would never
learn that the request may go on.
"""

from itertools import product

from msgspec.structs import replace

from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.plan import make_plan


def writes_aux(source: Shard, target: Shard) -> bool:
    """One prefill rank sends each decode rank its aux row. TP rank 0 sends that of rank 0."""
    at = source.position
    stage = at.pp_size - 1 if target.position.pp_size == 1 else target.position.pp_rank
    tp_rank = target.position.tp_rank * source.layout.tp_size // target.layout.tp_size
    return (at.pp_rank, at.tp_rank) == (stage, tp_rank)


def are_partners(source: Shard, target: Shard) -> bool:
    if source.position.pp_size > 1:
        # SGLang lets stage 0 answer for the whole pipeline, so it hears from every decode rank.
        stages = (0, target.position.pp_rank)
        return target.position.pp_size == 1 or source.position.pp_rank in stages
    nearest = source.position.tp_rank * target.layout.tp_size // source.layout.tp_size
    return (
        nearest == target.position.tp_rank
        or writes_aux(source, target)
        or bool(make_plan(source, target))
    )


def partner_ranks(source: Shard, target: Shard) -> frozenset[int]:
    """The `group_rank` of each rank in `target`'s group that is a partner of `source`."""
    group = (
        Shard(target.layout, replace(target.position, pp_rank=pp, tp_rank=tp))
        for pp, tp in product(range(target.position.pp_size), range(target.layout.tp_size))
    )
    return frozenset(shard.group_rank for shard in group if are_partners(source, shard))
