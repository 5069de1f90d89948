"""Makes `/flush_cache`, and the flush after a weight update, work with requests in flight."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import FlushCacheReqOutput
from sglang.srt.runtime_context import get_disagg, get_parallel

from sgl_disagg_ext.plugin import caches, retraction
from sgl_disagg_ext.plugin.handle import RoomHandle
from sgl_disagg_ext.plugin.manager import current_scheduler
from sgl_disagg_ext.plugin.placement import own_settings
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.failures import failure

Original = Callable[..., Any]

_FLUSHED = failure("mismatch", "the cache was flushed while the request was using its KV")


def answer(original: Original, wrapper: Any, request: Any) -> Any:
    """SGLang would wait for a paused server to become idle, and deadlock a pipelined decode."""
    scheduler, parallel = current_scheduler(), get_parallel()
    if release().is_paused(scheduler):
        has_flushed = scheduler.flush_cache()
    elif parallel.pp_size > 1 and get_disagg().disaggregation_mode == "decode":
        caches.disown()
        has_flushed = True
    else:
        return original(wrapper, request)
    return FlushCacheReqOutput(success=has_flushed) if parallel.pp_rank == 0 else None


def flush(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> bool:
    is_paused = release().is_paused(scheduler)
    # A pipeline's stages could disagree on whether they are idle. And SGLang 0.5 would free the
    # pages of failed requests, which a late write can still reach.
    must_keep_pages = (is_paused and get_parallel().pp_size > 1) or _withholds_pages(scheduler)
    if not must_keep_pages and original(scheduler, *args, **kwargs):
        caches.note_empty()
        return True
    return is_paused and _disown_cache(scheduler)


def flush_after_update(original: Original, updater: Any, request: Any, *args: Any) -> Any:
    """The weights have changed, so the cache must go even if the flush is refused."""
    if not request.flush_cache and own_settings().reuse:
        # The old weights' KV would pass for that of the new ones in another server's cache.
        caches.disown_for_waiting_too()

    def flush_or_disown(**options: Any) -> bool:
        return bool(flush_cache(**options)) or _disown_cache(current_scheduler())

    flush_cache, updater.flush_cache = updater.flush_cache, flush_or_disown
    try:
        return original(updater, request, *args)
    finally:
        updater.flush_cache = flush_cache


def _withholds_pages(scheduler: Any) -> bool:
    queue = getattr(scheduler, "disagg_decode_transfer_queue", None)
    return queue is not None and bool(queue.has_pending_deferred_releases())


def _disown_cache(scheduler: Any) -> bool:
    """False if requests still run on their old KV, as the operator asks with a pause in place."""
    live = caches.disown_for_waiting_too()
    release().forget_encoded_media()
    batches = [
        scheduler.running_batch,
        scheduler.last_batch,
        *getattr(scheduler, "running_mbs", ()),
    ]
    if any(batch is not None and not batch.is_empty() for batch in batches):
        return False
    if get_disagg().disaggregation_mode == "decode":
        retraction.recompute_all_saved(scheduler)
    for req in live:
        handle: RoomHandle | None = req.mooncake_ext_handle
        if req.kv.req_pool_idx is not None and handle is not None and handle.builds_on_own_kv():
            handle.give_up(_FLUSHED)
    return True
