"""Follows one forward pass, and has each group of layers offered once the device has finished it.

A layer counts as final when a later one begins. So it does not matter how often a layer calls its
attention, or whether it stores its KV before or after that.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sgl_disagg_ext.kernels.copier import Pollable
from sgl_disagg_ext.layout.layer_steps import LayerSteps
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.source import Forecast
from sgl_disagg_ext.transfer.prefill import PrefillRank


@dataclass
class _Request:
    outgoing: Outgoing
    forecast: Forecast
    layers_in_a_step: int
    offered_below: int


class ForwardPass:
    """The scheduler's thread calls it. `mark` records an event behind the device's work so far."""

    def __init__(self, rank: PrefillRank, steps: LayerSteps, mark: Callable[[], Pollable]) -> None:
        self._rank, self._steps, self._mark = rank, steps, mark
        self._requests: list[_Request] = []
        self._end: Pollable | None = None
        self.latest_layer: int | None = None
        # A layer has run after a later one, so the order says nothing of what is final.
        self.went_back = False

    def add(self, outgoing: Outgoing, forecast: Forecast) -> None:
        size = forecast.stop - forecast.start, forecast.states is not None
        forecast = forecast._replace(has_ended=self._has_ended)
        every, first = self._steps.layers_in_a_step(*size), self._steps.layers.start
        self._requests.append(_Request(outgoing, forecast, every, first))

    def layer_begins(self, layer: int) -> None:
        if self.latest_layer is not None and layer < self.latest_layer:
            self.went_back = True
            self.give_up()
        self.latest_layer = layer
        # The last step follows the pass, so it is kept to one layer.
        last = layer == self._steps.layers[-1]
        due = [
            x
            for x in self._requests
            if layer - x.offered_below >= (1 if last else x.layers_in_a_step)
        ]
        if due:
            self._offer(due, layer, self._mark())

    def end(self) -> None:
        """The last layers need not wait for the scheduler to take the pass's result."""
        self._end = self._mark()
        if self.latest_layer is not None and self._requests:
            self._offer(self._requests, self._steps.layers.stop, self._end)
        self._requests = []

    def give_up(self) -> None:
        for request in self._requests:
            self._rank.distrust_forecasts(request.outgoing)
        self._requests = []

    def _offer(self, requests: list[_Request], below: int, event: Pollable) -> None:
        for request in requests:
            request.offered_below = below
        self._rank.send_ahead([(x.outgoing, x.forecast) for x in requests], below, event)

    def _has_ended(self) -> bool:
        return self._end is not None and self._end.query()
