"""Divides one GPU's memory among its pools, by SGLang's rules and the backend's."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from sgl_disagg_ext.decode.sizing import DEFAULT_MAX_RUNNING, size_mamba_pool
from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.costs import DEFAULT_CHUNK_TOKENS, Costs, costs_of
from sgl_disagg_ext.tools.planning.wishes import GIB, Server, Wishes

# SGLang's defaults.
_MAMBA_FULL_MEMORY_RATIO = 0.9
_SWA_FULL_TOKENS_RATIO = 0.8
_COMPRESSED_SWA_RATIO = 0.1
_SWA_EVICTION_INTERVAL = 128
_RESERVED_DECODE_TOKENS = 512
_SMALL_BATCH = 32
_LOWEST_AUTOMATIC_LIMIT = 2048

# More than any memory holds; it keeps the search within what a range can count.
_MAX_REQUESTS = 1 << 48


class Pools(Struct, frozen=True, kw_only=True):
    """Counts are those of one attention DP group, and bytes those of one GPU."""

    # Where ranks take turns to hold the tokens, those of one rank.
    kv_tokens: int
    kv_bytes: int
    window_tokens: int
    window_bytes: int
    mamba_slots: int
    mamba_bytes: int
    # The requests of typical length that fit at once.
    requests: int
    limited_by: str
    # State for each request, and scratch space, which lie outside the three pools.
    other_bytes: int = 0
    # The window pool's tokens for each of the KV's, where SGLang sizes it so.
    window_ratio: float | None = None


@dataclass(frozen=True)
class Budget:
    """One GPU's memory after the weights, and what a token or a slot of each pool costs there."""

    server: Server
    wishes: Wishes
    free_bytes: int
    layout: Layout
    window: int
    # By default, those of `layout` alone.
    given_costs: Costs | None = None
    # SGLang always sizes DeepSeek-V4's window pool as a share of its KV pool.
    is_compressed: bool = False

    @cached_property
    def costs(self) -> Costs:
        return self.given_costs or costs_of([self.layout])

    @property
    def for_pools(self) -> int:
        return self.free_bytes - self.wishes.staging_bytes

    @property
    def token_bytes(self) -> float:
        return self.costs.token

    @property
    def page_size(self) -> int:
        """That of one rank's pool. Under DCP, the layout's page has one of these on each rank."""
        return self.layout.page_size // self.server.dcp

    def row_bytes(self, name: str) -> int:
        stream = self.layout.stream(name)
        return stream.row_bytes(self.layout.tp_size) if stream else 0

    def mamba_bytes(self, slots: int) -> int:
        """SGLang keeps one more slot, for padding."""
        return (slots + 1) * self.costs.mamba_slot

    def other_bytes(self, running: int, in_transfer: int = 0) -> int:
        """These too have room for one more."""
        costs = self.costs
        each = (running + in_transfer + 1) * costs.request + (running + 1) * costs.running_request
        return costs.fixed + each

    def pages_down(self, tokens: float) -> int:
        return int(tokens) // self.page_size * self.page_size

    def pages_up(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size) * self.page_size

    def held_of(self, tokens: int) -> int:
        """The tokens that a request of this length takes in each rank's KV pool."""
        return self.pages_up(ceil_div(tokens, self.costs.token_ranks))

    def pools(
        self,
        tokens: int,
        window_tokens: int,
        slots: int,
        limits: dict[str, int],
        other_bytes: int = 0,
        window_ratio: float | None = None,
    ) -> Pools:
        limit = min(limits, key=limits.__getitem__)
        if limits[limit] < 1:
            raise self.too_small(limit)
        return Pools(
            kv_tokens=tokens,
            kv_bytes=round(tokens * self.token_bytes),
            window_tokens=window_tokens,
            window_bytes=round(window_tokens * self.costs.window_token),
            mamba_slots=slots,
            mamba_bytes=self.mamba_bytes(slots),
            requests=limits[limit],
            limited_by=limit,
            other_bytes=other_bytes,
            window_ratio=window_ratio,
        )

    def too_small(self, limit: str) -> ModelError:
        role = self.server.role
        if limit.startswith("--"):
            return ModelError(f"{limit} leaves {role} no room for one request. Raise it.")
        return ModelError(
            f"Not one request fits on {role}: the weights and staging leave "
            f"{max(self.for_pools, 0) / GIB:.2f} GiB a GPU, too little for its {limit}. "
            f"Raise --{role}-tp or --mem-fraction-static, or lower --input-len."
        )


def size_prefill(budget: Budget, context_len: int) -> Pools:
    """Its radix cache can use any memory, so all of it is divided, by SGLang's fixed ratios."""
    server, own, costs = budget.server, budget.server.tuning, budget.costs
    prompt = budget.held_of(budget.wishes.input_len)
    limits: dict[str, int] = {}
    running = max(1, own.max_running_requests // server.attn_dp) if own.max_running_requests else 0
    if slots := _prefill_mamba_slots(budget, running):
        flag = own.max_mamba_cache_size and "--max-mamba-cache-size"
        limits[flag or "Mamba state"] = slots // _slots_of_each(server)
    elif costs.mamba_slot:
        raise budget.too_small("Mamba state")

    ratio = _prefill_window_ratio(budget, running)
    window_tokens = 0 if ratio else _prefill_window_tokens(budget, running)
    other = budget.other_bytes(running)
    taken = other + budget.mamba_bytes(slots) + window_tokens * costs.window_token
    if running and costs.fixed < budget.for_pools <= taken:
        raise ModelError(
            f"Prefill sets aside {taken / GIB:.1f} GiB of each GPU for {running:,} requests, and "
            f"the weights and staging leave {budget.for_pools / GIB:.1f} GiB. "
            "Lower its --max-running-requests or --max-mamba-cache-size."
        )
    cell = costs.token + (ratio or 0) * costs.window_token
    tokens, name = budget.pages_down(max(0, budget.for_pools - taken) // cell), "KV cache"
    if own.max_total_tokens and own.max_total_tokens < tokens:
        tokens, name = budget.pages_down(own.max_total_tokens), "--max-total-tokens"
    limits[name] = tokens // prompt
    if ratio:
        window_tokens = budget.pages_down(tokens * ratio)
        tail = budget.window + budget.page_size
        # SGLang refuses to start with a pool of no more than one window.
        limits["window cache"] = window_tokens // min(prompt, tail) if window_tokens > tail else 0
    if running:
        limits = {"--max-running-requests": running} | limits
    else:
        automatic = max(_LOWEST_AUTOMATIC_LIMIT, tokens * 512 // context_len)
        limits["SGLang's request limit"] = min(automatic, DEFAULT_MAX_RUNNING)
    return budget.pools(tokens, min(window_tokens, tokens), slots, limits, other, ratio)


def _prefill_mamba_slots(budget: Budget, running: int) -> int:
    server, own = budget.server, budget.server.tuning
    if not budget.costs.mamba_slot:
        return 0
    if own.max_mamba_cache_size:
        return own.max_mamba_cache_size // server.attn_dp
    if running and not server.has_radix_cache:
        return running
    # SGLang sizes this pool before staging is charged.
    ratio = own.mamba_full_memory_ratio or _MAMBA_FULL_MEMORY_RATIO
    return max(0, int(budget.free_bytes * ratio / (1 + ratio) // budget.costs.mamba_slot) - 1)


def _prefill_window_ratio(budget: Budget, running: int) -> float | None:
    """Without a radix cache, SGLang sizes the window pool for --max-running-requests instead."""
    own = budget.server.tuning
    is_chunked = (own.chunked_prefill_size or DEFAULT_CHUNK_TOKENS) > 0
    for_requests = running and is_chunked and not budget.server.has_radix_cache
    if not budget.costs.window_token or (for_requests and not budget.is_compressed):
        return None
    default = _COMPRESSED_SWA_RATIO if budget.is_compressed else _SWA_FULL_TOKENS_RATIO
    return own.swa_full_tokens_ratio or default


def _prefill_window_tokens(budget: Budget, running: int) -> int:
    if not budget.costs.window_token:
        return 0
    server, own = budget.server, budget.server.tuning
    steps = server.speculation.num_draft_tokens if server.speculation else 1
    chunk = (own.chunked_prefill_size or DEFAULT_CHUNK_TOKENS) // server.attn_dp
    in_flight = chunk * (1 if own.disable_overlap_schedule else 2)
    return budget.pages_up(running * _window_of_each(budget, steps) + in_flight + budget.page_size)


def size_decode(budget: Budget) -> Pools:
    """Sizes the other pools for as many typical requests as fit, and gives KV the rest."""
    wishes, server, costs = budget.wishes, budget.server, budget.costs
    reserved = server.tuning.num_reserved_decode_tokens
    reserved = _RESERVED_DECODE_TOKENS if reserved is None else reserved
    # On average a request is half done, and SGLang admits none unless each has its reserve.
    growth = max(wishes.output_len, wishes.output_len // 2 + reserved)
    length, each = budget.held_of(wishes.input_len + growth), _slots_of_each(server)
    ratio = _decode_window_ratio(budget, length)
    limits = {"SGLang's request limit": DEFAULT_MAX_RUNNING}
    if wishes.max_running_requests:
        limits = {"--max-running-requests": max(1, wishes.max_running_requests // server.attn_dp)}
    cap = None
    if wishes.max_mamba_cache_size:
        cap = wishes.max_mamba_cache_size // server.attn_dp
        limits["--max-mamba-cache-size"] = cap // each
    if wishes.max_total_tokens:
        most = budget.pages_down(wishes.max_total_tokens)
        in_window = budget.pages_down(most * ratio) // _window_of_each(budget) if ratio else most
        limits["--max-total-tokens"] = min(most // length, in_window)

    def needs(running: int) -> dict[str, float]:
        tokens, window_tokens = running * length, _decode_window_tokens(budget, running)
        pools = {
            "KV cache": tokens * costs.token,
            "window cache": window_tokens * costs.window_token,
        }
        if ratio:
            # The two pools grow together, so the one that runs out first sets the size of both.
            for_window = budget.pages_up(
                math.ceil(budget.pages_up(running * _window_of_each(budget)) / ratio)
            )
            name = "KV cache" if tokens >= for_window else "window cache"
            pools = {name: max(tokens, for_window) * (costs.token + ratio * costs.window_token)}
        other = budget.other_bytes(running, _extra_slots(server, running))
        return pools | {"Mamba state": budget.mamba_bytes(running * each), "other state": other}

    def overflows(running: int) -> bool:
        return sum(needs(running).values()) > budget.for_pools

    # A small batch gets extra slots and can cost more than a larger one, so each is searched apart.
    allowed = min(*limits.values(), _MAX_REQUESTS)
    large = bisect_left(range(_SMALL_BATCH + 1, allowed + 1), True, key=overflows)
    small = bisect_left(range(1, min(allowed, _SMALL_BATCH) + 1), True, key=overflows)
    running = _SMALL_BATCH + large if large else small
    if running < allowed:
        one_more = needs(running + 1)
        limits[max(one_more, key=one_more.__getitem__)] = running
    if not running:
        return budget.pools(0, 0, 0, limits)

    slots = _decode_mamba_slots(budget, running, cap, math.ceil(sum(needs(running).values())))
    other = budget.other_bytes(running, _extra_slots(server, running))
    window_tokens = 0 if ratio else _decode_window_tokens(budget, running)
    spare = (
        budget.for_pools - budget.mamba_bytes(slots) - other - window_tokens * costs.window_token
    )
    fitting = spare // (costs.token + (ratio or 0) * costs.window_token)
    tokens = budget.pages_down(min(fitting, wishes.max_total_tokens or fitting))
    # Under --max-total-tokens, which the launch flags set, the window pool is no larger than it.
    window_tokens = budget.pages_down(tokens * ratio) if ratio else min(window_tokens, tokens)
    return budget.pools(tokens, window_tokens, slots, limits, other, ratio)


def _extra_slots(server: Server, running: int) -> int:
    """Room for requests in transfer, beside the running ones."""
    if (given := server.tuning.disaggregation_decode_extra_slots) is not None:
        return given
    return 2 * running if running <= _SMALL_BATCH else 0


def _window_of_each(budget: Budget, steps: int = 1) -> int:
    """A running request's window, the tokens that await eviction, and those allocated ahead."""
    ahead = 1
    if draft := budget.server.speculation:
        pages = ceil_div(budget.page_size - 1 + draft.num_steps, budget.page_size)
        branch = draft.num_steps if draft.eagle_topk == 1 else pages * budget.page_size
        ahead = 2 * max(branch * draft.eagle_topk, draft.num_draft_tokens)
    return budget.window + _SWA_EVICTION_INTERVAL * steps + 2 * budget.page_size + ahead - 1


def _decode_window_ratio(budget: Budget, length: int) -> float | None:
    server = budget.server
    if not budget.costs.window_token or not (budget.is_compressed or server.has_radix_cache):
        return None
    if ratio := server.tuning.swa_full_tokens_ratio:
        return ratio
    if server.has_radix_cache:
        return _COMPRESSED_SWA_RATIO if budget.is_compressed else _SWA_FULL_TOKENS_RATIO
    # Nothing is cached, so the pools are best in the proportion that one request needs.
    return min(1, math.ceil(1000 * _window_of_each(budget) / length) / 1000)


def _decode_window_tokens(budget: Budget, running: int) -> int:
    if not budget.costs.window_token:
        return 0
    arriving = _extra_slots(budget.server, running) * (budget.window + budget.page_size)
    return budget.pages_up(running * _window_of_each(budget) + arriving)


def _decode_mamba_slots(budget: Budget, running: int, cap: int | None, spent: int) -> int:
    if not (slot_bytes := budget.costs.mamba_slot):
        return 0
    each, extra = _slots_of_each(budget.server), _extra_slots(budget.server, running)
    affordable = running * each + (budget.for_pools - spent) // slot_bytes
    return size_mamba_pool(
        cap=min(cap or (running + extra) * each, affordable),
        affordable=affordable,
        max_running=running,
        extra_slots=extra,
        per_request=each,
        radix_cache=budget.server.has_radix_cache,
    ).slots


def _slots_of_each(server: Server) -> int:
    return slots_per_request(
        radix_cache=server.has_radix_cache,
        extra_buffer=server.tuning.mamba_radix_cache_strategy != "no_buffer",
        overlap=not server.tuning.disable_overlap_schedule,
    )


def slots_per_request(*, radix_cache: bool, extra_buffer: bool, overlap: bool) -> int:
    """A request's peak. Speculation adds none: its scratch states lie outside the pool."""
    if not radix_cache:
        return 1
    # The live state, the cached state that it has locked, and the checkpoint that it is making.
    tracking = 0 if not extra_buffer else 2 if overlap else 1
    return 3 + tracking
