"""SGLang's pools for prefill ranks that share out pages or layers. No attention runs here."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from sglang.srt.runtime_context import get_parallel


def shard_ranks(latent: bool) -> tuple[int, int]:
    """This rank's number in the group that shards the pages, and the size of that group."""
    parallel = get_parallel()
    if not parallel.enable_kv_cache_sharding:
        return 0, 1
    if parallel.attn_cp_size > 1 or not latent:
        return parallel.attn_cp_rank, parallel.attn_cp_size
    return parallel.attn_tp_rank, parallel.attn_tp_size


def groups_for_sharding() -> dict[str, Any]:
    """The built-in backend reads its place among the sharding ranks from their process groups."""
    parallel = get_parallel()
    if not getattr(parallel, "enable_kv_cache_sharding", False):
        return {}
    return {
        f"{name}_group": SimpleNamespace(
            world_size=getattr(parallel, f"{name}_size"),
            rank_in_group=getattr(parallel, f"{name}_rank"),
        )
        for name in ("attn_cp", "attn_tp")
    }


def spread_class(plain: Any, latent: bool, draft: bool) -> Callable[..., Any]:
    """The class that SGLang takes in place of `plain` under this rank's flags."""
    if get_parallel().enable_kv_cache_sharding:
        return partial(_sharded, plain.__name__, *shard_ranks(latent))
    if get_parallel().enable_dsa_cache_layer_split and not draft:
        return _split_by_layer
    return plain


def _sharded(name: str, rank: int, ranks: int, **sizes: Any) -> Any:
    from sglang.srt.mem_cache import page_interleave, page_interleave_pool

    page = sizes["page_size"]
    spec = page_interleave.PageShardSpec(rank, ranks, page, page * ranks, page)
    group = SimpleNamespace(world_size=ranks, rank_in_group=rank, cpu_group=None, device=None)
    gathers = {"PyNcclCommunicator": mock.Mock(), "_multicast_gather_supported": lambda **_: False}
    with mock.patch.multiple(page_interleave_pool, **gathers):
        pool_class = getattr(page_interleave_pool, f"PageInterleave{name}")
        return pool_class(shard_spec=spec, shard_group=group, **sizes)


def _split_by_layer(**sizes: Any) -> Any:
    from sglang.srt.mem_cache.dsa_cache_layer_split import LayerSplitDSATokenToKVPool as Pool

    rank, ranks = get_parallel().attn_cp_rank, get_parallel().attn_cp_size
    with mock.patch.object(Pool, "_init_layer_broadcast_comm"):
        return Pool(layer_shard_rank=rank, layer_shard_size=ranks, **sizes)
