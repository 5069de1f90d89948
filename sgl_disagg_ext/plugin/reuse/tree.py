"""SGLang's prefix cache and its pools, as lending and pulling use them.

Every rank of a server must make the same calls here in the same turn of its loop, or their caches
would drift apart.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.plugin.reuse.rules import refusal

TOKENS, WINDOW, STATE = "tokens", "window", "state"
# Where some tokens of a prompt lie: by pool, their slots, those of their last window, the state's.
Span = dict[str, Any]

# For each value of SGLang's `StateType` that the cache keeps: the pool whose slots locate it.
LOCATED_BY = {
    "block_scale": TOKENS,
    "dsa": TOKENS,
    "minimax_dense_kv": TOKENS,
    "minimax_index_k": TOKENS,
    "swa": WINDOW,
    "block_scale_swa": WINDOW,
    "mamba": STATE,
}


class Prefix(NamedTuple):
    """The cached beginning of a prompt. HiCache has `on_host` more tokens of it in host memory."""

    node: Any
    slots: Any
    on_host: int


class Room(NamedTuple):
    """What a pool has free or could evict, and its size."""

    spare: int
    size: int


class Tree:
    """Raises ConfigError if this cache does not hold all that a prompt needs."""

    def __init__(self, scheduler: Any, state_types: Sequence[Any]) -> None:
        self._cache = cache = scheduler.tree_cache
        self._kinds = [str(getattr(kind, "value", kind)) for kind in state_types]
        _require_fit(cache, self._kinds)
        self._allocator = allocator = cache.token_to_kv_pool_allocator
        self._requests = scheduler.req_to_token_pool
        self._device = torch.get_device_module(self._requests.req_to_token.device)
        self._forward_stream = scheduler.tp_worker.model_runner.forward_stream
        self.page_size, self.window = int(cache.page_size), int(cache.sliding_window_size or 0)
        self._pools = {TOKENS: allocator}
        if cache.supports_swa():
            self._pools = {TOKENS: allocator.full_attn_allocator}
            self._pools[WINDOW] = allocator.swa_attn_allocator
        if cache.supports_mamba():
            self._pools[STATE] = self._requests.mamba_allocator

    @property
    def is_loading(self) -> bool:
        """HiCache puts a node in the tree while its KV is still on the way from the host."""
        return bool(getattr(self._cache, "ongoing_load_back", None))

    def match(self, req: Any, most: int) -> Prefix:
        """The longest prefix of up to `most` tokens. The request itself is not changed."""
        found = self._cache.match_prefix(MatchPrefixParams(key=self._key(req, most)))
        node, root = found.last_device_node, self._cache.root_node_handle(req.extra_key)
        slots = self._cache.tree_core.collect_full_device_indices(node, root)
        return Prefix(node, slots, found.host_hit_length)

    def lock(self, prefix: Prefix) -> Any:
        """This also locks the prefix's last window, and its state."""
        return prefix.node, self._cache.inc_lock_ref(prefix.node).to_dec_params()

    def unlock(self, lock: Any) -> None:
        self._cache.dec_lock_ref(*lock)

    def window_tokens(self, page_size: int) -> int:
        return ceil_div(self.window, page_size) * page_size

    def span_of(self, req: Any, prefix: Prefix, window: int) -> Span | None:
        """None if the window's pool has lost any of the prefix's last `window` tokens."""
        core, span, stop = self._cache.tree_core, {TOKENS: prefix.slots}, len(prefix.slots)
        if window:
            if release().evicted_from_window(core, self._key(req, stop), stop - window, stop):
                return None
            span[WINDOW] = self._allocator.translate_swa_indices_for_transfer(
                span[TOKENS][-window:]
            )
        if STATE in self._pools:
            span[STATE] = core.get_component_device_value(prefix.node, ComponentType.MAMBA)
        return span if all(slots is not None for slots in span.values()) else None

    def rooms(self) -> dict[str, Room]:
        evictable = {
            TOKENS: self._cache.full_evictable_size,
            WINDOW: lambda: release().evictable_window(self._cache),
            STATE: self._cache.mamba_evictable_size,
        }
        return {
            name: Room(pool.available_size() + evictable[name](), pool.size)
            for name, pool in self._pools.items()
        }

    def sizes(self, tokens: int) -> dict[str, int]:
        """What a span of that many tokens takes of each pool."""
        sizes = {TOKENS: tokens, WINDOW: min(tokens, self.window_tokens(self.page_size)), STATE: 1}
        return {name: sizes[name] for name in self._pools}

    def allocate(self, tokens: int) -> Span | None:
        """It evicts what it must."""
        sizes = self.sizes(tokens)
        short = {name: max(0, n - self._pools[name].available_size()) for name, n in sizes.items()}
        if any(short.values()):
            window = release().window_to_evict(self._cache, short.get(WINDOW, 0))
            self._cache.evict(EvictParams(short[TOKENS], mamba_num=short.get(STATE, 0), **window))
        if any(size > self._pools[name].available_size() for name, size in sizes.items()):
            return None
        return {name: self._pools[name].alloc(size) for name, size in sizes.items()}

    def free(self, span: Span) -> None:
        for name, slots in span.items():
            self._pools[name].free(slots)

    def insert(self, req: Any, prefix: Prefix, span: Span) -> None:
        """`span` continues the request's prompt after `prefix`. The cache owns it from now on."""
        tokens, window_starts = span[TOKENS].to(torch.int64), {}
        stop = len(prefix.slots) + len(tokens)
        if WINDOW in span:
            self._allocator.set_full_to_swa_mapping(tokens[-len(span[WINDOW]) :], span[WINDOW])
            window_starts[ComponentType.SWA] = stop - len(span[WINDOW])
        inserted = self._cache.insert(
            InsertParams(
                key=self._key(req, stop),
                value=torch.cat([prefix.slots, tokens]),
                mamba_value=span.get(STATE),
                prev_prefix_len=len(prefix.slots),
                priority=req.priority or 0,
                component_evicted_seqlens=window_starts,
            )
        )
        if STATE in span and inserted.mamba_exist:
            self._pools[STATE].free(span[STATE])

    def on_host(self, span: Span) -> tuple[Any, list[Any], Any]:
        """Its pages, and its list for each state. Both are valid once the event has fired."""
        lists = {name: release().to_host(self._listed(name, x)) for name, x in span.items()}
        (event := self._device.Event()).record()
        return lists[TOKENS], [lists[LOCATED_BY[kind]] for kind in self._kinds], event

    def after_passes(self) -> Any:
        """An event that fires when the forward passes that have been launched have ended."""
        (event := self._device.Event()).record(self._forward_stream)
        return event

    def _listed(self, pool: str, slots: Any) -> Any:
        if pool == STATE:
            return self._requests.translate_mamba_indices(slots).clone()
        return slots[:: self.page_size] // self.page_size

    def _key(self, req: Any, tokens: int) -> Any:
        """With EAGLE, a key is made of pairs of tokens, and so needs one token more."""
        return release().cache_key(req, bool(self._cache.tree_core.is_eagle))[:tokens]


def reusable_tokens(req: Any) -> int:
    """How much of its prompt may come from another server's cache."""
    is_more_than_tokens = (
        req.input_embeds is not None
        or req.positional_embed_overrides is not None
        or getattr(req, "bidir_prefix_len", -1) >= 0
        or req.session is not None
    )
    if is_more_than_tokens or req.skip_radix_cache_insert:
        return 0
    return int(req._compute_max_prefix_len(len(req.origin_input_ids)))


def _require_fit(cache: Any, kinds: Sequence[str]) -> None:
    if cache.disable:
        raise refusal("this model or these flags, for which SGLang turns the prefix cache off")
    if type(cache) is not UnifiedRadixCache:
        raise refusal(f"the prefix cache {type(cache).__name__}")
    if others := sorted(set(kinds) - LOCATED_BY.keys()):
        raise refusal(f"state that the prefix cache does not keep ({', '.join(others)})")
    if kinds.count("swa") != cache.supports_swa() or release().recomputes_window(cache):
        raise refusal("a window that the prefix cache does not keep")
    if ("mamba" in kinds) != cache.supports_mamba():
        raise refusal("a prefix cache without the Mamba state")
    if getattr(cache.components.get(ComponentType.MAMBA), "host_only_checkpoint", False):
        raise refusal("Mamba checkpoints in host memory")
