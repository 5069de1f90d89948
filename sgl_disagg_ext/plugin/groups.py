"""How context parallelism makes a server's ranks share heads, tokens and layers."""

from typing import Any, NamedTuple

from msgspec.structs import replace
from sglang.srt.runtime_context import get_parallel

from sgl_disagg_ext.layout.geometry import Position


class Groups(NamedTuple):
    """Each field counts neighbouring ranks that hold the same heads."""

    # Prefill's CP ranks. They hold the same tokens too, unless the pool shards its pages.
    cp: int = 1
    # Decode's DCP ranks, which take turns to hold a token.
    dcp: int = 1
    # The same as `cp` for recurrent state, which some models split between CP ranks instead.
    state: int = 1


NO_GROUPS = Groups()


def with_cp_ranks(position: Position, pool: Any) -> tuple[int, Position, Groups]:
    """Counts the CP ranks in, and returns the TP size, the position and the groups that result."""
    parallel = get_parallel()
    size, rank = parallel.attn_cp_size, parallel.attn_cp_rank
    if getattr(pool, "layer_shard_enabled", False):
        stages = {"pp_rank": position.pp_rank * size + rank, "pp_size": position.pp_size * size}
        return parallel.attn_tp_size, replace(position, **stages), NO_GROUPS
    splits_state = getattr(parallel, "enable_cp_tp_group_sharing", False)
    groups = Groups(size, parallel.attn_dcp_size, 1 if splits_state else size)
    position = replace(position, tp_rank=position.tp_rank * size + rank)
    return parallel.attn_tp_size * size, position, groups
