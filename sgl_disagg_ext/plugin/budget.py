"""Makes SGLang's memory budget and its allocation follow our sizes."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_context, get_disagg, get_exec, get_memory, get_schedule

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.decode.sizing import DEFAULT_MAX_RUNNING, MambaSizes, size_mamba_pool
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.placement import own_settings
from sgl_disagg_ext.settings import MIB

logger = logging.getLogger(__name__)


def charge_staging(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    return _less_staging(original(*args, **kwargs))


def charge_staging_after_capture(
    original: Callable[..., Any], configurator: Any, budget: int, *, cap_tokens: int | None = None
) -> Any:
    """SGLang gives a cap only after graph capture. That budget still has the staging in it."""
    if cap_tokens is not None:
        budget = _less_staging(budget)
    return original(configurator, budget, cap_tokens=cap_tokens)


def _less_staging(available: int) -> int:
    staging_mb = own_settings().all_staging_bytes // MIB
    if staging_mb and available <= staging_mb * MIB:
        raise ConfigError(
            f"The KV cache's {available // MIB} MiB cannot spare {staging_mb} MiB for staging. "
            "Lower SGL_DISAGG_STAGING_MB or raise --mem-fraction-static."
        )
    return available - staging_mb * MIB


def cap_mamba_pool(original: Callable[..., float], configurator: Any, free_gib: float) -> float:
    """Rewrites the three settings that both the budget and the allocation read."""
    if get_disagg().disaggregation_mode != "decode":
        return original(configurator, free_gib)
    dp_size = configurator.attn_dp_size
    cap, max_running = get_schedule().max_mamba_cache_size, get_schedule().max_running_requests
    mamba = get_exec().mamba
    caches_no_state = getattr(mamba, "decode_state_free_radix", False)
    radix_cache = not (get_memory().disable_radix_cache or caches_no_state)
    affordable = None
    if cap is None and (radix_cache or max_running is None):
        original(configurator, free_gib)
        affordable = get_schedule().max_mamba_cache_size
    ratio = configurator._calculate_mamba_ratio()
    # The extra buffer is a slot beside the state's own, and two under the overlap scheduler.
    extra = 1 if get_schedule().disable_overlap_schedule else 2
    held = 1 + (extra if mamba.enable_mamba_extra_buffer else 0)
    sizes = size_mamba_pool(
        cap=None if cap is None else cap // dp_size,
        affordable=affordable,
        max_running=None if max_running is None else max(1, max_running // dp_size),
        extra_slots=get_disagg().disaggregation_decode_extra_slots,
        per_request=max(ratio, held),
        radix_cache=radix_cache,
    )
    decided = {
        "max_mamba_cache_size": sizes.slots * dp_size,
        "disaggregation_decode_extra_slots": sizes.in_transfer,
    }
    # Otherwise the flag stays unset, so that SGLang can lower it, say to its largest CUDA graph.
    if max_running is not None or sizes.running < min(sizes.slots // ratio, DEFAULT_MAX_RUNNING):
        decided["max_running_requests"] = sizes.running * dp_size
    get_context().override(BACKEND_NAME, **decided)
    _sizes[:] = [sizes]
    return original(configurator, free_gib)


_sizes: list[MambaSizes] = []


def confirm_mamba_pool(request_pool: Any) -> None:
    for sizes in _sizes:
        allocated = request_pool.mamba_pool.size
        if allocated != sizes.slots:
            raise ConfigError(f"SGLang allocated {allocated} Mamba slots instead of {sizes.slots}.")
        logger.info(
            "Mamba pool: %d slots at %d a request, %d running, %d in transfer; limited by %s",
            *(allocated, sizes.slots_per_request, request_pool.size, request_pool.pre_alloc_size),
            sizes.limited_by
            if request_pool.size >= sizes.running
            else "SGLang's own request limit",
        )
