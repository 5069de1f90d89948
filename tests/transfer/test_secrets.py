"""A host that a request names learns no secret, and gains nothing by relaying to a real prefill."""

import pytest
from msgspec.structs import replace

from bench.bare import await_status
from sgl_disagg_ext.addresses import split_address
from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.transfer.control.dialing import dial
from sgl_disagg_ext.transfer.door import Door
from tests.transfer.impostor import Relay
from tests.transfer.ranks import ROOMS, begin
from tests.waiting import wait_for

TOKEN = "a-secret-token"


def test_a_relay_to_the_bootstrap_port_sees_neither_a_proof_nor_the_topology(ranks):
    (prefill,), (decode,) = ranks.pair(token=TOKEN)

    with Relay(split_address(prefill.address)) as relay:
        incoming, rejected = decode.connect(next(ROOMS), relay.address), prefill.open(next(ROOMS))
        Door("decode", decode.node.settings).reject(relay.address, rejected.room, "no")

        assert await_status(incoming, Status.WAITING_FOR_INPUT) is Status.WAITING_FOR_INPUT
        assert wait_for(lambda: rejected.failure).cause == "rejected"
    assert b"GET /v1/identity" in relay.from_caller
    assert TOKEN.encode() not in relay.from_caller
    assert b"SGL-Disagg-Proof" not in relay.from_caller
    assert b" 200 " not in relay.from_target


def test_a_relay_that_puts_itself_into_the_challenge_gets_a_useless_proof(ranks):
    (prefill,), (decode,) = ranks.pair(token=TOKEN)

    with Relay(split_address(prefill.address)) as relay:
        relay.rewrite = lambda said: said.replace(prefill.address.encode(), relay.address.encode())
        incoming = decode.connect(next(ROOMS), relay.address)

        assert await_status(incoming, Status.SUCCESS) is Status.FAILED
    assert b"SGL-Disagg-Proof" in relay.from_caller
    assert TOKEN.encode() not in relay.from_caller
    assert b" 200 " not in relay.from_target


def test_a_relay_to_the_control_port_gets_a_useless_proof(ranks):
    (prefill,) = ranks.prefills(token=TOKEN)
    record = prefill.rank.record

    with Relay((record.host, record.port)) as relay, pytest.raises(LayoutError, match="TOKEN"):
        dial(replace(record, port=relay.port), TOKEN, 10)

    assert b"Proof" in relay.from_caller
    assert TOKEN.encode() not in relay.from_caller
    dial(record, TOKEN, 10).close()


def test_decode_does_not_link_to_a_rank_that_lacks_the_token(ranks, monkeypatch):
    monkeypatch.setattr("sgl_disagg_ext.transfer.control.listener.are_equal", lambda *_: True)
    prefills = ranks.prefills()

    (why,) = begin(prefills, ranks.decodes(token=TOKEN)).outcomes()

    assert (why.cause, "SGL_DISAGG_TOKEN differs" in why.detail) == ("mismatch", True)
    assert not prefills[0].rank.uplinks.open
