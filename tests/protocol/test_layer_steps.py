"""The steps of a forward pass cost few chunks."""

import pytest

from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.source import Forecast
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import AUX, Decode, Prefill, Wire, rows_of

LAYERS, PAGES = 16, list(range(8))


class Pass:
    """One request on a model whose parts have rows of these sizes."""

    def __init__(self, *row_bytes, **decode):
        layers = tuple(range(LAYERS))
        parts = (Part(f"p{size}", layers, "uint8", (Section(1, size),)) for size in row_bytes)
        layout = Layout({}, 1, 1, (Stream("kv", 1, tuple(parts)),), {"first_token": 4})
        own = Shard(layout, Position())
        self.wire = Wire(Prefill(own, 64, least_step_bytes=4096), Decode(own, 64, **decode))
        self.outgoing, self.incoming = self.wire.requested(1, PAGES)
        self.forecast = Forecast(0, len(PAGES), PAGES, [])
        self.layer_bytes = sum(row_bytes) * len(PAGES)

    def offer(self, below):
        self.wire.prefill.sender.offer_layers(self.outgoing, self.forecast, below)
        self.wire.talk()

    def assert_needs_only_the_last_offer(self):
        assert self.outgoing.bytes == LAYERS * self.layer_bytes
        self.wire.prefill.offer_all(self.outgoing, PAGES, AUX)
        assert self.wire.write_all() == []
        assert self.incoming.status == Status.SUCCESS


@pytest.mark.parametrize(("second_part", "its_writes"), [(16, 1), (512, LAYERS)])
def test_a_minor_part_goes_once_and_still_before_the_last_offer(second_part, its_writes):
    running, writes = Pass(1024, second_part), []

    for layer in range(LAYERS):
        running.offer(layer + 1)
        writes += running.wire.write_all()

    assert len(writes) == LAYERS + its_writes
    running.assert_needs_only_the_last_offer()


def test_the_steps_that_come_while_the_link_lags_are_merged():
    running = Pass(1024)

    for layer in range(LAYERS):
        running.offer(layer + 1)
    layers_written = [len(write.gather.pieces.address) for write in running.wire.write_all()]

    assert layers_written == [1, LAYERS - 1]
    running.assert_needs_only_the_last_offer()


def test_the_last_layer_needs_no_round_trip_even_if_nothing_was_granted_before_the_pass():
    running = Pass(1024, early_requests=0, withhold_limit=0)
    assert not any(isinstance(message, m.Grant) for message in running.wire.heard)
    running.offer(LAYERS // 2)
    running.offer(LAYERS - 1)
    running.wire.write_all()

    running.wire.prefill.sender.offer_layers(running.outgoing, running.forecast, LAYERS)
    (write,) = running.wire.prefill.start_writes()

    assert write.size == running.layer_bytes


def test_a_wrong_forecast_starts_a_second_attempt_from_the_true_pages():
    running, true_pages = Pass(1024), [page + 100 for page in PAGES]
    running.offer(LAYERS)
    running.wire.write_all()

    running.wire.prefill.offer_all(running.outgoing, true_pages)
    (write,) = running.wire.write_all()

    assert (rows_of(write), write.size) == (true_pages, LAYERS * running.layer_bytes)
    assert running.incoming.status == Status.SUCCESS
