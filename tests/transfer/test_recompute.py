"""A recompute's way from a decode rank, over its link, to the tokenizer of prefill's server."""

import asyncio
import threading

import pytest
from msgspec.structs import replace

from bench.bare import SERVER_KEY, await_status
from sgl_disagg_ext.bootstrap import relay
from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.errors import BootstrapError, DisaggError
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.transfer import decode as decode_rank
from sgl_disagg_ext.transfer.recompute import OwnServer, key_proof
from tests.transfer.ranks import ROOMS
from tests.waiting import wait_for


@pytest.fixture
def bodies():
    """What a tokenizer has been handed. It refuses an empty list."""
    handed, loop = [], asyncio.new_event_loop()

    def handle(name, body):
        if body == b"[]":
            raise DisaggError("it is full")
        handed.append(body)

    async def listen():
        return await relay.listen(SERVER_KEY, handle)

    server, thread = loop.run_until_complete(listen()), threading.Thread(target=loop.run_forever)
    thread.start()
    yield handed
    loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def recompute(ranks, body=b"{}", key="key"):
    (prefill,), (decode,) = ranks.pair()
    client = BootstrapClient(prefill.node.settings, 5, key=SERVER_KEY)
    prefill.rank.join(OwnServer(client, prefill.address, "key"))
    incoming = decode.connect(next(ROOMS), prefill.address)
    await_status(incoming, Status.WAITING_FOR_INPUT)
    decode.request(incoming, [3, 4])
    decode.rank.recompute(incoming, body, key)
    return decode, incoming


def test_it_is_handed_over_and_is_withdrawn_when_decode_gives_up(ranks, bodies):
    large = b'"' + b"x" * (20 << 20) + b'"'
    decode, incoming = recompute(ranks, large)
    wait_for(lambda: bodies)

    decode.rank.fail(incoming, failure("aborted", "the client has gone"))

    wait_for(lambda: bodies == [large, b""])


@pytest.mark.parametrize(("key", "port"), [(None, 0), ("guess", 0), ("key", 1)])
def test_it_is_no_way_around_the_api_key(ranks, bodies, monkeypatch, key, port):
    def proof(key, rank, link):
        return key_proof(key, replace(rank, port=rank.port + port), link)

    monkeypatch.setattr(decode_rank, "key_proof", proof)

    _, incoming = recompute(ranks, key=key)

    assert "the same --api-key" in wait_for(lambda: incoming.failure).detail
    assert not any(bodies)


def test_a_refusal_ends_the_request_with_its_cause(ranks, bodies):
    _, incoming = recompute(ranks, b"[]")

    assert wait_for(lambda: incoming.failure).cause == "recompute"
    assert "it is full" in incoming.failure.detail


def test_without_a_tokenizer_the_request_ends_too(ranks):
    _, incoming = recompute(ranks)

    assert "tokenizer cannot be reached" in wait_for(lambda: incoming.failure).detail


@pytest.mark.parametrize("key", ["", "another server's"])
def test_only_the_servers_own_ranks_may_use_the_route(ranks, bodies, key):
    (prefill,) = ranks.prefills()

    with pytest.raises(BootstrapError, match="answered 403"):
        BootstrapClient(prefill.node.settings, 5, key=key).recompute(prefill.address, "a", b"{}")
    assert bodies == []
