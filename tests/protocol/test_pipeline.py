import pytest

from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import Decode, Prefill, Wire, shard


@pytest.fixture
def wires():
    """Two stages of two ranks each, feeding one decode rank."""
    decode = Decode()
    ranks = [(pp_rank, tp_rank) for pp_rank in range(2) for tp_rank in range(2)]
    return [Wire(Prefill(shard(2, tp_rank, 2, pp_rank)), decode) for pp_rank, tp_rank in ranks]


def talk(wires):
    for wire in wires * 2:
        wire.talk()


def test_the_first_stage_waits_until_every_stage_has_the_request(wires):
    wires[0].decode.open(1, *wires, pages=range(8))
    first, *_ = [wire.prefill.open(1) for wire in wires[:3]]
    talk(wires)
    assert first.status is Status.BOOTSTRAPPING
    wires[3].prefill.open(1)
    talk(wires)
    assert first.status is Status.WAITING_FOR_INPUT


def test_one_rank_of_the_last_stage_writes_the_first_tokens_metadata(wires):
    decode = wires[0].decode
    incoming = decode.open(1, *wires, pages=range(8))
    rooms = [wire.prefill.open(1) for wire in wires]
    talk(wires)
    for index in (2, 3, 0, 1):
        assert not decode.stored_aux
        wire = wires[index]
        wire.prefill.offer_all(rooms[index], range(8), {"first_token": bytes([index] * 4)})
        wire.write_all()
    sent = [x.aux for wire in wires for x in wire.heard if isinstance(x, m.Offer)]
    assert sent == [None, None, b"\2\2\2\2", None]
    assert decode.stored_aux == [{"first_token": b"\2\2\2\2"}]
    assert incoming.status is Status.SUCCESS
