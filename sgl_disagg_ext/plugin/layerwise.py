"""`SGL_DISAGG_LAYERWISE`: learns a batch's pages before its forward pass, and sees its layers run.

The attention backend's class depends on the model and the device. So this wraps methods of the
scheduler's own objects, where `hooks.py` wraps classes. With the setting off, nothing is wrapped.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_exec, get_memory

from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.layout.layer_steps import LayerSteps
from sgl_disagg_ext.plugin.forecasts import Forecasts
from sgl_disagg_ext.plugin.pool_classes import class_name
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.plugin.sender import ExtKVSender
from sgl_disagg_ext.transfer.passes import ForwardPass
from sgl_disagg_ext.transfer.prefill import PrefillRank

logger = logging.getLogger(__name__)

# In these, a layer's KV is written once, by that layer.
_PLAIN_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool")
_WRAPPING_POOLS = ("HybridLinearKVPool", "SWAKVPool")
_AS_USUAL = "SGL_DISAGG_LAYERWISE: %s, so the KV is sent after the forward pass."


def steps_for(scheduler: Any, layout: Layout, step_bytes: int) -> LayerSteps | None:
    """None, after a line in the log, if this server cannot tell when a layer's KV is final."""
    if obstacle := _obstacle(scheduler, layout):
        logger.warning(_AS_USUAL, obstacle)
        return None
    steps = LayerSteps(layout, step_bytes)
    logger.info("Requests of %d tokens or more are sent layer by layer.", steps.fewest_tokens)
    return steps


def _obstacle(scheduler: Any, layout: Layout) -> str | None:
    if not release().forecasts_pages:
        return "it needs SGLang 1.0"
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    inner = getattr(pool, "full_kv_pool", pool) if class_name(pool) in _WRAPPING_POOLS else pool
    if class_name(inner) not in _PLAIN_POOLS:
        return f"{class_name(inner)} may change a layer's KV later"
    if layout.has_groups() or scheduler.attn_cp_group.world_size > 1:
        return "under context parallelism, other ranks compute a part of each layer"
    if get_exec().overlap.enable_two_batch_overlap:
        return "two-batch overlap runs each layer twice"
    if get_memory().enable_unified_memory:
        return "unified memory may move pages"
    return None


class Layerwise:
    def __init__(self, scheduler: Any, rank: PrefillRank, steps: LayerSteps) -> None:
        self._rank, self._steps, self._device = rank, steps, scheduler.device_module
        self._forecasts = Forecasts(scheduler, rank, steps)
        self._pass: ForwardPass | None = None
        self._stream: Any = None
        self._trusts_the_order = True
        self._has_met_hidden_layers = False
        scheduler.run_batch = partial(self._run_batch, scheduler.run_batch)
        backend = scheduler.tp_worker.model_runner.attn_backend
        backend.forward = partial(self._run_layer, backend.forward)
        # Mamba2 layers call this one directly.
        if (linear := getattr(backend, "linear_attn_backend", None)) is not None:
            linear.forward = partial(self._run_layer, linear.forward)

    def _run_batch(self, original: Callable[..., Any], batch: Any, *args: Any, **named: Any) -> Any:
        extends = self._trusts_the_order and batch.forward_mode.is_extend()
        ours = [r for r in batch.reqs if extends and isinstance(r.disagg_kv_sender, ExtKVSender)]
        forecasts = [found for req in ours if (found := self._forecasts.of(req))]
        if not forecasts:
            return original(batch, *args, **named)
        running = self._pass = ForwardPass(self._rank, self._steps, self._mark)
        for outgoing, forecast in forecasts:
            running.add(outgoing, forecast)
        try:
            result = original(batch, *args, **named)
        finally:
            self._pass = None
        running.end()
        self._learn_from(running)
        return result

    def _run_layer(self, original: Callable[..., Any], *args: Any, **named: Any) -> Any:
        if self._pass is not None:
            self._stream = self._device.current_stream()
            if (layer := _layer_of(args, named)) is not None:
                self._pass.layer_begins(layer)
        return original(*args, **named)

    def _mark(self) -> Any:
        event = self._device.Event()
        event.record(self._stream)
        return event

    def _learn_from(self, ended: ForwardPass) -> None:
        if ended.went_back:
            self._trusts_the_order = False
            logger.warning(_AS_USUAL, "the model returns to an earlier layer's KV")
        elif ended.latest_layer is None and not self._has_met_hidden_layers:
            self._has_met_hidden_layers = True
            logger.warning(_AS_USUAL, "a full graph hides the layers of the batches that it runs")


def _layer_of(args: tuple[Any, ...], named: dict[str, Any]) -> int | None:
    """The fourth argument is the layer for attention, and its number for Mamba2."""
    given = named.get("layer") or named.get("layer_id", args[3] if len(args) > 3 else None)
    number = getattr(given, "layer_id", given)
    return number if isinstance(number, int) else None
