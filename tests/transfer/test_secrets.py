"""A host that a request names learns no secret, and gains nothing by relaying to a real prefill."""

import pytest
from msgspec.structs import replace

from bench.bare import await_status
from sgl_disagg_ext.addresses import split_address
from sgl_disagg_ext.errors import DisaggError, LayoutError
from sgl_disagg_ext.protocol.messages import Recompute
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.transfer.control.dialing import dial
from sgl_disagg_ext.transfer.door import Door
from sgl_disagg_ext.transfer.recompute import OwnServer, key_proof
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


@pytest.mark.parametrize(("key", "port"), [(None, 0), ("guess", 0), ("key", 1)])
def test_a_recompute_is_no_way_around_the_api_key(ranks, key, port):
    record = ranks.prefills()[0].rank.record
    proof = key_proof(key, replace(record, port=record.port + port), "link")

    with pytest.raises(DisaggError, match="the same --api-key"):
        OwnServer("unused", (1, 1), "key").recompute(Recompute(1, b"{}", proof), record, "link")


def test_a_recompute_that_fails_ends_the_request_with_its_cause(ranks):
    (prefill,), (decode,) = ranks.pair()
    incoming = decode.connect(next(ROOMS), prefill.address)
    await_status(incoming, Status.WAITING_FOR_INPUT)

    decode.rank.recompute(incoming, b"{}", None)

    assert await_status(incoming, Status.SUCCESS) is Status.FAILED
    assert incoming.failure.cause == "recompute"
    assert "belongs to no HTTP server" in incoming.failure.detail
