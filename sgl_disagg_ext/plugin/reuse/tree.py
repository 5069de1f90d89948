"""SGLang's prefix cache and its pools, as lending and pulling use them.

Every rank of a server must make the same calls here in the same turn of its loop, or their caches
would drift apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_WINDOW
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils.device import async_d2h

from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.plugin.reuse.rules import refusal


class Span(NamedTuple):
    """Where some tokens of a prompt lie: their slots, those of their last window, and the state."""

    tokens: Any
    window: Any = None
    state: Any = None


# For each value of SGLang's `StateType` that the cache keeps: the field of `Span` that locates it.
LOCATED_BY = {
    "block_scale": "tokens",
    "dsa": "tokens",
    "minimax_dense_kv": "tokens",
    "minimax_index_k": "tokens",
    "swa": "window",
    "block_scale_swa": "window",
    "mamba": "state",
}


class Room(NamedTuple):
    """What a pool has free or could evict, and its size."""

    spare: int
    size: int


class Tree:
    """Raises ConfigError if this cache does not hold all that a prompt needs."""

    def __init__(self, scheduler: Any, state_types: Sequence[Any]) -> None:
        self._cache = cache = scheduler.tree_cache
        self._allocator, self._device = cache.token_to_kv_pool_allocator, scheduler.device_module
        self._kinds = [str(getattr(kind, "value", kind)) for kind in state_types]
        _require_fit(cache, self._kinds)
        self._storage, self.page_size = cache.kv_storage(), int(cache.page_size)
        self._token_pool, windows, self._state_pool = self._allocator.sub_pool_roles()
        self._window_pool = windows[0] if windows else None
        self.window = int(cache.sliding_window_size or 0)
        self._mamba_pool = getattr(scheduler.req_to_token_pool, "mamba_pool", None)

    @property
    def is_loading(self) -> bool:
        """HiCache puts a node in the tree while its KV is still on the way from the host."""
        return bool(getattr(self._cache, "ongoing_load_back", None))

    def match(self, req: Any, most: int) -> Any:
        """The longest cached prefix of up to `most` tokens. The request itself is not changed."""
        return self._cache.match_prefix(MatchPrefixParams(key=self._key(req, most)))

    def lock(self, node: Any) -> Any:
        return self._cache.lock(node)

    def unlock(self, lock: Any) -> None:
        self._cache.unlock(lock)

    def window_nodes(self, node: Any, tokens: int) -> list[Any] | None:
        """The nodes that hold the last `tokens` up to `node`. None if any has lost its window."""
        (path,), core = self._cache.path_token_lens([node]), self._cache.tree_core
        from_the_end = path if path and path[0][0] == node else reversed(path)
        nodes = []
        for each, length in from_the_end:
            if tokens <= 0:
                break
            if core.get_component_device_value(each, self._cache.slot_id(TREE_WINDOW)) is None:
                return None
            nodes.append(each)
            tokens -= length
        return nodes

    def span_to(self, node: Any, window_tokens: int) -> Span:
        """All that lies on the path to `node`, with the window of its last `window_tokens`."""
        span = Span(self._cache.path_device_indices(node))
        if window_tokens:
            window = self._storage.window_ids(self._window_pool, span.tokens[-window_tokens:])
            span = span._replace(window=window)
        if self._state_pool is not None:
            slot = self._cache.slot_id(TREE_STATE)
            span = span._replace(state=self._cache.tree_core.get_component_device_value(node, slot))
        return span

    def window_tokens(self, page_size: int) -> int:
        return ceil_div(self.window, page_size) * page_size

    def rooms(self) -> dict[str, Room]:
        """By the field of `Span`, for the pools that this model has."""
        cache, free = self._cache, self._storage.available_units
        spare = free(self._token_pool) + cache.full_evictable_size()
        rooms = {"tokens": Room(spare, self._allocator.size_full)}
        if self._window_pool is not None:
            spare = free(self._window_pool) + cache.window_evictable_size(self._window_pool)
            rooms["window"] = Room(spare, self._allocator.size_swa)
        if self._state_pool is not None:
            spare = self._allocator.state_slots.available_size() + cache.mamba_evictable_size()
            rooms["state"] = Room(spare, self._mamba_pool.size)
        return rooms

    def sizes(self, tokens: int) -> dict[str, int]:
        """What a span of that many tokens takes of each pool."""
        window = min(tokens, self.window_tokens(self.page_size))
        return {"tokens": tokens, "window": window, "state": int(self._state_pool is not None)}

    def allocate(self, tokens: int) -> Span | None:
        """It evicts what it must."""
        sizes, storage = self.sizes(tokens), self._storage
        windows = {self._window_pool: sizes["window"]} if sizes["window"] else {}
        demand = KVDemand(full_tokens=tokens, window_tokens=windows, state_slots=sizes["state"])
        self._cache.evict_for_alloc(demand)
        span = Span(
            storage.take_units(self._token_pool, tokens),
            storage.take_units(self._window_pool, sizes["window"]) if windows else None,
            storage.take_state_slots(self._state_pool, 1) if sizes["state"] else None,
        )
        if any(size and getattr(span, name) is None for name, size in sizes.items()):
            self.free(span)
            return None
        return span

    def free(self, span: Span) -> None:
        for pool, slots in ((self._token_pool, span.tokens), (self._window_pool, span.window)):
            if slots is not None:
                self._storage.release_taken(pool, slots)
        if span.state is not None:
            self._storage.free_state_slots(self._state_pool, span.state)

    def insert(self, req: Any, node: Any, span: Span) -> None:
        """`span` continues the request's prompt from `node`. The cache owns it from now on."""
        cache, before = self._cache, self._cache.path_device_indices(node)
        tokens, window_starts = span.tokens.to(torch.int64), {}
        stop = len(before) + len(tokens)
        if span.window is not None:
            last = tokens[-len(span.window) :]
            self._storage.bind_window(self._window_pool, last, span.window.to(torch.int64))
            window_starts[cache.slot_id(TREE_WINDOW)] = stop - len(last)
        inserted = cache.insert(
            InsertParams(
                key=self._key(req, stop),
                value=torch.cat([before, tokens]),
                mamba_value=span.state,
                prev_prefix_len=len(before),
                inserted_len=stop,
                priority=req.priority or 0,
                component_evicted_seqlens=window_starts,
            )
        )
        if span.state is not None and inserted.mamba_exist:
            self._storage.free_state_slots(self._state_pool, span.state)

    def on_host(self, span: Span) -> tuple[Any, list[Any], Any]:
        """Its pages, and its list for each state. Both are valid once the event has fired."""
        lists = {
            name: async_d2h(self._listed(name)(slots))
            for name, slots in span._asdict().items()
            if slots is not None
        }
        (event := self._device.Event()).record()
        return lists["tokens"], [lists[LOCATED_BY[kind]] for kind in self._kinds], event

    def _listed(self, name: str) -> Callable[[Any], Any]:
        if name == "state":
            return lambda slots: self._allocator.state_ids(self._state_pool).ids(slots).clone()
        return lambda slots: slots[:: self.page_size] // self.page_size

    def _key(self, req: Any, tokens: int) -> Any:
        """With EAGLE, a key is made of pairs of tokens, and so needs one token more."""
        is_paired = bool(self._cache.tree_core.is_eagle)
        return RadixKey.from_req(req, req.origin_input_ids, is_bigram=is_paired)[:tokens]


def reusable_tokens(req: Any) -> int:
    """How much of its prompt may come from another server's cache."""
    is_more_than_tokens = (
        req.input_embeds is not None
        or req.positional_embed_overrides is not None
        or req.bidir_prefix_len >= 0
        or req.session is not None
    )
    if is_more_than_tokens or req.skip_radix_cache_insert:
        return 0
    return int(req._compute_max_prefix_len(len(req.origin_input_ids)))


def _require_fit(cache: Any, kinds: Sequence[str]) -> None:
    if type(cache) is not UnifiedRadixCache:
        raise refusal(f"the prefix cache {type(cache).__name__}")
    if cache.disable:
        raise refusal("this model or these flags, for which SGLang turns the prefix cache off")
    if others := sorted(set(kinds) - LOCATED_BY.keys()):
        raise refusal(f"state that the prefix cache does not keep ({', '.join(others)})")
    if len(cache.window_slots()) > 1 or cache.window_reprefill_tail_tokens():
        raise refusal("several windows, or one that SGLang must compute again")
    if ("swa" in kinds) != cache.supports_swa():
        raise refusal("a window that the prefix cache does not keep")
    if "mamba" in kinds and (
        not cache.supports_mamba() or get_exec().mamba.decode_state_free_radix
    ):
        raise refusal("a decode cache without Mamba state")
    if cache._mamba_host_only_checkpoint():
        raise refusal("Mamba checkpoints in host memory")
