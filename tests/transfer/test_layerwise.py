"""Real ranks send a forward pass's layers as their events fire."""

import numpy as np
import pytest

from sgl_disagg_ext.kernels.copier import Finished
from sgl_disagg_ext.layout.layer_steps import LayerSteps
from sgl_disagg_ext.protocol.source import Forecast
from sgl_disagg_ext.transfer.passes import ForwardPass
from tests.transfer.ranks import Gate, begin
from tests.waiting import wait_for

LAYERS, PAGES = 8, list(range(3, 43))
LAYER_BYTES = len(PAGES) * 4 * 256


class Running:
    """A request whose pass has begun. Its pages hold another request's bytes until `finish`."""

    def __init__(self, ranks, path, mark=Finished):
        prefills, decodes = ranks.pair(1, 2, path=path, layers=LAYERS)
        self.transfer = begin(prefills, decodes, PAGES, event=Finished(), send=False)
        self.prefill, self.outgoing = prefills[0], self.transfer.outgoing[0]
        self.prefill.fill(999, PAGES)
        steps = LayerSteps(self.prefill.node.shard.layout, 2 * LAYER_BYTES)
        self.forward = ForwardPass(self.prefill.rank, steps, mark)
        self.forward.add(self.outgoing, Forecast(0, len(PAGES), np.array(PAGES), []))

    def run_layer(self, layer):
        self.forward.layer_begins(layer)
        self.prefill.pools[layer][PAGES] = self.prefill._words(
            self.transfer.room, layer, len(PAGES)
        )

    def landed(self):
        """Decode hears of an early grant's bytes only at its end, so this counts on prefill."""
        return self.outgoing.bytes

    def finish(self, pages=PAGES):
        self.forward.end()
        self.prefill.rank.send(self.outgoing, self.prefill.computed(self.transfer.room, pages))
        self.transfer.assert_arrives()


@pytest.mark.parametrize("path", ["packed", "direct", "mapped", "nixl-packed", "nixl-direct"])
def test_finished_layers_land_before_the_pass_ends_and_none_is_sent_twice(ranks, path):
    running = Running(ranks, path)

    for layer in range(LAYERS):
        running.run_layer(layer)
    wait_for(lambda: running.landed() == 7 * LAYER_BYTES)
    running.finish()

    assert running.landed() == LAYERS * LAYER_BYTES
    assert running.prefill.metric("early_bytes_total") == 7 * LAYER_BYTES


def test_the_scheduler_does_not_wait_for_an_event_and_nothing_is_read_before_it(ranks):
    device = Gate()
    running = Running(ranks, "packed", lambda: device)

    for layer in range(LAYERS):
        running.forward.layer_begins(layer)
    running.forward.end()
    # Another request gets through meanwhile, so the transfer thread has had its chance.
    begin([running.prefill], running.transfer.decodes, range(100, 140)).assert_arrives()
    assert running.landed() == 0

    running.prefill.fill(running.transfer.room, PAGES)
    device.is_open = True
    wait_for(lambda: running.landed() == LAYERS * LAYER_BYTES)
    running.finish()
    assert running.prefill.metric("early_bytes_total") == 0


@pytest.mark.parametrize("path", ["packed", "direct", "mapped", "nixl-packed", "nixl-direct"])
def test_bytes_from_pages_that_were_swapped_are_replaced(ranks, path):
    running, cached = Running(ranks, path), list(range(300, 260, -1))
    running.forward.layer_begins(LAYERS - 1)
    wait_for(running.landed)
    running.prefill.fill(running.transfer.room, cached)

    running.finish(cached)

    assert running.prefill.metric("early_withdrawals_total") == 1


def test_a_model_that_returns_to_an_earlier_layer_has_it_sent_again(ranks):
    running = Running(ranks, "packed")
    running.forward.layer_begins(4)
    wait_for(running.landed)

    for layer in range(LAYERS):
        running.run_layer(layer)
    running.finish()

    assert running.forward.went_back
    assert running.prefill.metric("early_withdrawals_total") == 1
