"""A rank of the model whose prefill first runs a modelled forward pass, under the shipped hooks."""

import time
from types import SimpleNamespace
from typing import Any, get_type_hints

from bench.fast_wire import profiles
from bench.fast_wire.clock import Clock
from bench.fast_wire.rank import ModelRank


class ForwardStream:
    """The scheduler launches layers ahead of the device, which runs them in order."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.layer_seconds = self.idle_from = 0.0

    def launch_layer(self, **_: Any) -> None:
        self.clock.hold(profiles.LAYER_LAUNCH_SECONDS)
        self.idle_from = max(self.idle_from, time.monotonic()) + self.layer_seconds


class Event:
    def record(self, stream: ForwardStream) -> None:
        self._clock, self._fires = stream.clock, stream.idle_from

    def query(self) -> bool:
        return time.monotonic() >= self._fires

    def synchronize(self) -> None:
        self._clock.release_until(self._fires + profiles.WAKE_SECONDS)


class PassRank(ModelRank):
    def set_up(self, **given: Any) -> None:
        super().set_up(**given)
        stream = self._stream = ForwardStream(self._clock)
        scheduler, attention = self.scheduler, SimpleNamespace(forward=stream.launch_layer)
        self._layers = range(scheduler.model_config.num_hidden_layers)
        scheduler.tp_worker.model_runner.attn_backend = attention
        scheduler.attn_cp_group = SimpleNamespace(world_size=1)
        scheduler.device_module = SimpleNamespace(Event=Event, current_stream=lambda: stream)
        scheduler.run_batch = lambda batch: [attention.forward(layer_id=x) for x in self._layers]

    set_up.__annotations__ = get_type_hints(ModelRank.set_up)

    def set_pass(self, seconds: float) -> None:
        """With 0 there is none."""
        self._stream.layer_seconds = seconds / len(self._layers)

    def transfer(self, busy: bool = False, at: float = 0.0) -> dict[str, float]:
        """Prefill's time still begins with its `send`, which follows the pass."""
        if self.scheduler.role == "prefill" and self._stream.layer_seconds:
            time.sleep(max(0.0, at - time.monotonic()))
            self.scheduler.run_batch(self.scheduler.batch_of(self._request, self._handle))
            self._clock.release_until(self._stream.idle_from)
        elif not busy:
            # An idle rank polls less often the longer it has waited, which would blur its time.
            at += self._stream.layer_seconds * len(self._layers)
        return super().transfer(busy, at)
