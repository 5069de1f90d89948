"""Works out, before a forward pass, the pages and states that SGLang will send after it.

A wrong forecast costs only time, because `protocol/source.py` compares it with the truth.
"""

from typing import Any

from sgl_disagg_ext.layout.layer_steps import LayerSteps
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.source import Forecast
from sgl_disagg_ext.transfer.prefill import PrefillRank

# Any other part of a recurrent state may be written outside its own layer.
_PLAIN_STATE = {"conv", "temporal"}


class Forecasts:
    def __init__(self, scheduler: Any, rank: PrefillRank, steps: LayerSteps) -> None:
        self._scheduler, self._rank, self._steps = scheduler, rank, steps
        self._layout = rank.node.shard.layout

    def of(self, req: Any) -> tuple[Outgoing, Forecast] | None:
        """None if this pass of the request is better sent in one piece."""
        sender, length = req.disagg_kv_sender, len(req.origin_input_ids)
        if req.pending_bootstrap or length - sender.outgoing.prefix < self._steps.fewest_tokens:
            return None
        self._check_continuity(req)
        page_size, last = self._layout.page_size, req.extend_end >= length
        start = max(req.start_send_idx, sender.forecast_until)
        stop = length if last else req.extend_end - req.extend_end % page_size
        if start >= stop or self._steps.count(stop - max(start, req.prefix_len), last) < 2:
            return None
        sender.forecast_until = stop
        slots = self._scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx, start:stop]
        slots = self._scheduler.token_to_kv_pool_allocator.translate_kv_indices_for_transfer(slots)
        pages = _to_host(slots[::page_size] // page_size)
        return sender.outgoing, Forecast(start, stop, pages, self._states(req) if last else None)

    def _check_continuity(self, req: Any) -> None:
        """A request that starts over may get its old pages back, after others have used them."""
        sender = req.disagg_kv_sender
        if sender.forecast_until and sender.next_pass != (req.prefix_len, req.retraction_count):
            self._rank.distrust_forecasts(sender.outgoing)
        sender.next_pass = req.extend_end, req.retraction_count

    def _states(self, req: Any) -> list[Any]:
        states: list[Any] = []
        for stream in self._layout.streams[1:]:
            if stream.name == "mamba" and {part.name for part in stream.parts} <= _PLAIN_STATE:
                states.append(_to_host(self._recurrent_slot(req)))
            else:
                states.append(_to_host(self._window_pages(req)) if stream.name == "swa" else None)
        return states

    def _recurrent_slot(self, req: Any) -> Any:
        requests = self._scheduler.req_to_token_pool
        numbering = self._scheduler.token_to_kv_pool_allocator.state_ids(requests.state_sub_pool)
        return numbering.ids(requests.req_index_to_mamba_index_mapping[req.kv.req_pool_idx]).clone()

    def _window_pages(self, req: Any) -> Any:
        from sglang.srt.mem_cache.base_prefix_cache import window_sub_pool_of
        from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

        allocator = self._scheduler.token_to_kv_pool_allocator
        storage = kv_storage_of(self._scheduler.req_to_token_pool, allocator)
        kept = storage.resume_units(
            window_sub_pool_of(allocator),
            req,
            token_start=req.disagg_decode_prefix_len,
            token_boundary=len(req.origin_input_ids),
        )
        return kept.unit_ids.clone()


def _to_host(indices: Any) -> Any:
    """The forward pass waits for this copy's stream, so a layer's event covers the copy too."""
    return release().to_host(indices)
