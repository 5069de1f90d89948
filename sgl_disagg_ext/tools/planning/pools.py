"""Divides one GPU's memory among its pools, by SGLang's rules and the backend's."""

from bisect import bisect_left
from dataclasses import dataclass

from msgspec import Struct

from sgl_disagg_ext.decode.sizing import DEFAULT_MAX_RUNNING, size_mamba_pool
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.settings import MIB
from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.layouts import INDEX, STATE, WINDOW
from sgl_disagg_ext.tools.planning.wishes import GIB, Server, Wishes

# SGLang's defaults.
_MAMBA_FULL_MEMORY_RATIO = 0.9
_SWA_FULL_TOKENS_RATIO = 0.8
_SWA_EVICTION_INTERVAL = 128
_RESERVED_DECODE_TOKENS = 512
_SMALL_BATCH = 32
_LOWEST_AUTOMATIC_LIMIT = 2048

# More than any memory holds; it keeps the search within what a range can count.
_MAX_REQUESTS = 1 << 48


class Pools(Struct, frozen=True, kw_only=True):
    """Counts are those of one attention DP group, and bytes those of one GPU."""

    kv_tokens: int
    kv_bytes: int
    window_tokens: int
    window_bytes: int
    mamba_slots: int
    mamba_bytes: int
    # The requests of typical length that fit at once.
    requests: int
    limited_by: str


@dataclass(frozen=True)
class Budget:
    """One GPU's memory after the weights, and what a token or a slot of each pool costs there."""

    server: Server
    wishes: Wishes
    free_bytes: int
    layout: Layout
    window: int

    @property
    def for_pools(self) -> int:
        return self.free_bytes - self.wishes.staging_mb * MIB

    @property
    def token_bytes(self) -> int:
        return self.row_bytes(KV) + self.row_bytes(INDEX) // self.layout.page_size

    def row_bytes(self, name: str) -> int:
        stream = self.layout.stream(name)
        return stream.row_bytes(self.layout.tp_size) if stream else 0

    def mamba_bytes(self, slots: int) -> int:
        """SGLang keeps one more slot, for padding."""
        return (slots + 1) * self.row_bytes(STATE)

    def pages_down(self, tokens: float) -> int:
        return int(tokens) // self.layout.page_size * self.layout.page_size

    def pages_up(self, tokens: int) -> int:
        return ceil_div(tokens, self.layout.page_size) * self.layout.page_size

    def pools(self, tokens: int, window_tokens: int, slots: int, limits: dict[str, int]) -> Pools:
        limit = min(limits, key=limits.__getitem__)
        if limits[limit] < 1:
            raise self.too_small(limit)
        return Pools(
            kv_tokens=tokens,
            kv_bytes=tokens * self.token_bytes,
            window_tokens=window_tokens,
            window_bytes=window_tokens * self.row_bytes(WINDOW),
            mamba_slots=slots,
            mamba_bytes=self.mamba_bytes(slots),
            requests=limits[limit],
            limited_by=limit,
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
    """Its radix cache can use any memory, so all of it is divided by SGLang's fixed ratios."""
    prompt = budget.pages_up(budget.wishes.input_len)
    limits: dict[str, int] = {}
    slots = window_tokens = 0
    if slot_bytes := budget.row_bytes(STATE):
        # SGLang sizes this pool before staging is charged.
        share = budget.free_bytes * _MAMBA_FULL_MEMORY_RATIO / (1 + _MAMBA_FULL_MEMORY_RATIO)
        slots = max(0, int(share // slot_bytes) - 1)
        each = slots_per_request(radix_cache=True, extra_buffer=True, overlap=True)
        limits["Mamba state"] = slots // each
    cell = budget.token_bytes + _SWA_FULL_TOKENS_RATIO * budget.row_bytes(WINDOW)
    tokens = budget.pages_down(max(0, budget.for_pools - budget.mamba_bytes(slots)) // cell)
    limits["KV cache"] = tokens // prompt
    if budget.row_bytes(WINDOW):
        window_tokens = budget.pages_down(tokens * _SWA_FULL_TOKENS_RATIO)
        tail = budget.window + budget.layout.page_size
        # SGLang refuses to start with a pool of no more than one window.
        limits["window cache"] = window_tokens // min(prompt, tail) if window_tokens > tail else 0
    automatic = max(_LOWEST_AUTOMATIC_LIMIT, tokens * 512 // context_len)
    limits["SGLang's request limit"] = min(automatic, DEFAULT_MAX_RUNNING)
    return budget.pools(tokens, window_tokens, slots, limits)


def size_decode(budget: Budget) -> Pools:
    """Sizes the other pools for as many typical requests as fit, and gives KV the rest."""
    wishes, groups = budget.wishes, budget.server.attn_dp
    # On average a request is half done, and SGLang admits none unless each has its reserve.
    growth = max(wishes.output_len, wishes.output_len // 2 + _RESERVED_DECODE_TOKENS)
    length = budget.pages_up(wishes.input_len + growth)
    limits = {"SGLang's request limit": DEFAULT_MAX_RUNNING}
    if wishes.max_running_requests:
        limits = {"--max-running-requests": max(1, wishes.max_running_requests // groups)}
    cap = None
    if wishes.max_mamba_cache_size:
        cap = limits["--max-mamba-cache-size"] = wishes.max_mamba_cache_size // groups
    if wishes.max_total_tokens:
        limits["--max-total-tokens"] = budget.pages_down(wishes.max_total_tokens) // length

    def costs(running: int) -> dict[str, int]:
        return {
            "KV cache": running * length * budget.token_bytes,
            "window cache": _decode_window_tokens(budget, running) * budget.row_bytes(WINDOW),
            "Mamba state": budget.mamba_bytes(running),
        }

    def overflows(running: int) -> bool:
        return sum(costs(running).values()) > budget.for_pools

    # A small batch gets extra slots and can cost more than a larger one, so each is searched apart.
    allowed = min(*limits.values(), _MAX_REQUESTS)
    large = bisect_left(range(_SMALL_BATCH + 1, allowed + 1), True, key=overflows)
    small = bisect_left(range(1, min(allowed, _SMALL_BATCH) + 1), True, key=overflows)
    running = _SMALL_BATCH + large if large else small
    if running < allowed:
        one_more = costs(running + 1)
        limits[max(one_more, key=one_more.__getitem__)] = running
    if not running:
        return budget.pools(0, 0, 0, limits)

    slots = _decode_mamba_slots(budget, running, cap, sum(costs(running).values()))
    spare = budget.for_pools - budget.mamba_bytes(slots) - costs(running)["window cache"]
    tokens = spare // budget.token_bytes
    tokens = budget.pages_down(min(tokens, wishes.max_total_tokens or tokens))
    # Under --max-total-tokens, which the launch flags set, the window pool is no larger than it.
    return budget.pools(tokens, min(_decode_window_tokens(budget, running), tokens), slots, limits)


def _extra_slots(running: int) -> int:
    """Room for requests in transfer, beside the running ones."""
    return 2 * running if running <= _SMALL_BATCH else 0


def _decode_window_tokens(budget: Budget, running: int) -> int:
    if not budget.row_bytes(WINDOW):
        return 0
    page_size = budget.layout.page_size
    arriving = budget.window + page_size
    generating = arriving + _SWA_EVICTION_INTERVAL + page_size
    return budget.pages_up(running * generating + _extra_slots(running) * arriving)


def _decode_mamba_slots(budget: Budget, running: int, cap: int | None, spent: int) -> int:
    if not (slot_bytes := budget.row_bytes(STATE)):
        return 0
    affordable = running + (budget.for_pools - spent) // slot_bytes
    return size_mamba_pool(
        cap=min(cap or affordable, affordable),
        affordable=affordable,
        max_running=running,
        extra_slots=_extra_slots(running),
        per_request=slots_per_request(radix_cache=False, extra_buffer=False, overlap=True),
        radix_cache=False,
    ).slots


def slots_per_request(*, radix_cache: bool, extra_buffer: bool, overlap: bool) -> int:
    """A request's peak. Speculation adds none: its scratch states lie outside the pool."""
    if not radix_cache:
        return 1
    # The live state, the cached state that it has locked, and the checkpoint that it is making.
    tracking = 0 if not extra_buffer else 2 if overlap else 1
    return 3 + tracking
