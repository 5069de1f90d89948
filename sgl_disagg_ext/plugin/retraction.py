"""What becomes of a request that decode has no room for: the store, a recompute, or a 503."""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.common import RetractionBackup, kv_to_page_indices
from sglang.srt.runtime_context import get_disagg

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.decode.store import Backup
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.rows import RowMap, as_indices, ceil_div, paged_rows, state_rows
from sgl_disagg_ext.plugin import reply
from sgl_disagg_ext.plugin.manager import current_scheduler
from sgl_disagg_ext.plugin.memory import can_offload
from sgl_disagg_ext.plugin.pools import plain_indices
from sgl_disagg_ext.plugin.recomputes import can_recompute
from sgl_disagg_ext.plugin.release import release

Original = Callable[..., Any]


def finish_step_first(original: Original, batch: Any, request_retirer: Any = None) -> Any:
    """Under the overlap scheduler a step is in flight, and has already advanced the state.

    Retracting now would save that state but drop the step's token, so take its result first.
    """
    scheduler = current_scheduler()
    steps = get_disagg().disaggregation_mode == "decode" and release().steps_in_flight(scheduler)
    if not steps:
        return release().retract(original, batch, request_retirer)
    was_short = not batch.check_decode_mem()
    while steps:
        scheduler.process_batch_result(*release().batch_and_result(steps.popleft()))
    # Tells the event loop that no result is left for it.
    scheduler.last_batch = None
    batch.filter_batch()
    if batch.is_empty() or (was_short and batch.check_decode_mem()):
        return [], scheduler.new_token_ratio_tracker.current, []
    return release().retract(original, batch, request_retirer)


def save(original: Original, req: Any, *pools_then_backend: Any) -> bool:
    *_, allocator, backend = pools_then_backend
    if backend != BACKEND_NAME:
        return bool(original(req, *pools_then_backend))
    manager = _manager()
    backup = manager.store.save(_rows_of(req)) if can_offload(allocator) else None
    if backup is not None:
        req.kv.retraction_backup = RetractionBackup(cpu_tensors=backup)
        reply.save_experts(req, manager.scheduler.batch_result_processor)
        outcome = "offloaded"
    elif can_recompute(req):
        # The request's last step must end before the recomputed KV can arrive in its old pages.
        manager.node.copier.synchronize()
        outcome = "recomputed"
    else:
        outcome = "refused"
    manager.node.metrics.count("retractions", outcome)
    _report_use()
    return outcome != "refused"


def allow_recompute(original: Original, retirer: Any, req: Any, **options: Any) -> bool:
    """SGLang's own recompute has no media, so it would end such a request at a pause."""
    can_resume = original(retirer, req, **options)
    is_recomputed = get_disagg().disaggregation_mode == "decode" and not options["offload_kv"]
    return can_recompute(req) if is_recomputed else bool(can_resume)


def recompute_all_saved(scheduler: Any) -> None:
    """Drops the KV that waits in host memory. Call this only during a pause."""
    queue = scheduler.disagg_decode_prealloc_queue
    for req in list(queue.retracted_queue):
        release().discard_backup(req, scheduler.tree_cache)
        release().hold_for_recompute(queue, req)


def requeue(
    original: Original,
    queue: Any,
    req: Any,
    is_retracted: bool = False,
    is_rebootstrap: bool = False,
) -> None:
    ours = get_disagg().disaggregation_decode_retraction_backup == BACKEND_NAME
    if ours and is_retracted and req.kv.retraction_backup is None:
        release().prepare_recompute(req)
        is_retracted, is_rebootstrap = False, True
    original(queue, req, is_retracted=is_retracted, is_rebootstrap=is_rebootstrap)


def restore(original: Original, req: Any, *pools_then_backend: Any) -> None:
    if pools_then_backend[-1] != BACKEND_NAME:
        original(req, *pools_then_backend)
        return
    _manager().store.restore(req.kv.retraction_backup.cpu_tensors, _rows_of(req))
    req.kv.retraction_backup = None
    _report_use()


def discard(original: Original, req: Any, tree_cache: Any, *backend: str) -> None:
    """SGLang 0.5 also passes the name of the backup, and would not know ours."""
    backup = req.kv.retraction_backup
    if backup is not None and isinstance(backup.cpu_tensors, Backup):
        _manager().store.discard(backup.cpu_tensors)
        _report_use()
    original(req, tree_cache, *("cpu_tensor" if name == BACKEND_NAME else name for name in backend))


def _manager() -> Any:
    return current_scheduler().disagg_decode_prealloc_queue.kv_manager


def _report_use() -> None:
    manager = _manager()
    manager.node.metrics.set(retraction_store_bytes=manager.store.used)


def _rows_of(req: Any) -> dict[str, RowMap]:
    """The same rows that a transfer of the request, as long as it now is, would fill."""
    queue = current_scheduler().disagg_decode_prealloc_queue
    tokens, payloads = release().transfer_of(queue, req)
    layout = queue.kv_manager.node.shard.layout
    slots = queue.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :tokens]
    pages, kv = as_indices(kv_to_page_indices(slots, layout.page_size)), layout.streams[0]
    rows = paged_rows(kv, layout.page_size, pages, 0).clipped(0, ceil_div(tokens, kv.row_tokens))
    states = plain_indices(queue.kv_manager.kv_args.state_types, payloads)
    return {KV: rows, **state_rows(layout, states, tokens)}
