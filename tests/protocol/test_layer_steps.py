"""The steps of a forward pass cost few chunks."""

import pytest

from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.protocol.ahead import Forecast
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import AUX, Decode, Prefill, Wire

LAYERS, PAGES = 16, list(range(8))


class Pass:
    """One request on a model whose parts have rows of these sizes."""

    def __init__(self, *row_bytes):
        layers = tuple(range(LAYERS))
        parts = (Part(f"p{size}", layers, "uint8", (Section(1, size),)) for size in row_bytes)
        layout = Layout({}, 1, 1, (Stream("kv", 1, tuple(parts)),), {"first_token": 4})
        own = Shard(layout, Position())
        self.wire = Wire(Prefill(own, slots=64, ahead_tokens=1), Decode(own, slots=64))
        self.outgoing, self.incoming = self.wire.requested(1, PAGES)
        self.forecast = Forecast(0, len(PAGES), PAGES, [])
        self.layer_bytes = sum(row_bytes) * len(PAGES)

    def offer(self, below):
        self.wire.prefill.sender.offer_ahead(self.outgoing, self.forecast, below)
        self.wire.talk()

    def assert_needs_only_the_last_offer(self):
        assert self.incoming.bytes == LAYERS * self.layer_bytes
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

    assert layers_written == [1, 1, 1, 1, 1, LAYERS - 5]
    running.assert_needs_only_the_last_offer()
