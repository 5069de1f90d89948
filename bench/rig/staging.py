"""Drives the built-in backend's staging buffer as SGLang's queues do."""

from types import SimpleNamespace as Namespace
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.decode import DecodeTransferQueue
from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin

from bench.rig.stand_in import REQUEST_ROW, StandIn

# SGLang's default for --chunked-prefill-size on an H100 or H200. It sizes the staged chunks.
CHUNK_TOKENS = 8192


def attach_handler(scheduler: StandIn, manager: Any) -> None:
    queue = Namespace(scheduler=scheduler, tp_rank=scheduler.tp_rank)
    DecodeTransferQueue._init_staging_handler(queue, manager)


def reserve_staging(scheduler: StandIn, room: int, tokens: int, prefix: int) -> None:
    """Prefill asks for room on decode before the forward pass, so this is not timed."""
    req = Namespace(
        bootstrap_room=room,
        pending_bootstrap=False,
        extend_end=tokens,
        disagg_decode_prefix_len=prefix,
    )
    batch = Namespace(reqs=[req])
    SchedulerDisaggregationPrefillMixin.maybe_prefetch_staging_for_batch(scheduler, batch)


class StagedReceiver:
    """A built-in receiver that succeeds only once its chunks have been scattered."""

    def __init__(self, receiver: Any, room: int, prefix: int) -> None:
        self._receiver, self._room = receiver, room
        self._handler = receiver.kv_mgr._staging_handler
        kv = Namespace(req_pool_idx=REQUEST_ROW, cache_protected_len=prefix)
        self._queued = Namespace(req=Namespace(bootstrap_room=room, kv=kv), kv_receiver=receiver)
        self._earlier_chunks = self._handler.staging_allocator.next_alloc_id
        self.init, self.failure_exception = receiver.init, receiver.failure_exception

    def send_metadata(self, *args: Any, **kwargs: Any) -> None:
        if not self._receiver.require_staging:
            raise RuntimeError("SGLang uses its staging buffer only between unequal TP sizes")
        self._handler.register_decode_req(self._room, self._queued)
        self._receiver.send_metadata(*args, **kwargs)

    def poll(self) -> int:
        handler, queued = self._handler, self._queued
        if not handler.is_staging_room(self._room):
            return int(self._receiver.poll())
        if not handler.is_done(queued):
            handler.advance_scatter(queued)
        status = KVPoll.Failed if handler.is_failed(queued) else self._receiver.poll()
        return int(status if handler.is_done(queued) else min(status, KVPoll.Transferring))

    def clear(self) -> None:
        self._handler.unregister_decode_req(self._room)
        self._receiver.clear()
        if self._handler.staging_allocator.next_alloc_id == self._earlier_chunks:
            raise RuntimeError("SGLang moved the request without its staging buffer")
