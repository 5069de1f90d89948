"""On real sockets and Mooncake: what ends a request at once, and what a rank says of its health."""

import threading
import time

import pytest

from bench.bare import await_status
from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch.ports import free_port
from tests.transfer.ranks import ROOMS, begin
from tests.waiting import wait_for

# What SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE=100000 gives with an interval of 100 s.
PATIENT = {"peer_timeout": 1e7}


def test_a_closed_port_ends_a_request_however_patient_the_settings(ranks):
    prefills, (decode,) = pair = ranks.pair(limits=PATIENT)
    begin(*pair).assert_arrives()
    waiting = begin(*pair, send=False).incoming[0]

    prefills[0].close()

    late = decode.connect(next(ROOMS), prefills[0].address)
    stranger = decode.connect(next(ROOMS), f"127.0.0.1:{free_port()}")
    for incoming in (waiting, late, stranger):
        assert await_status(incoming, Status.SUCCESS, timeout=5) is Status.FAILED
    assert waiting.failure.detail == "prefill is shutting down"
    assert "Connection refused" in stranger.failure.detail


@pytest.mark.parametrize("path", ["packed", "direct"])
def test_a_prefill_that_shuts_down_ends_its_writes_first_and_leaves_nothing_withheld(ranks, path):
    (prefill,), (decode,) = pair = ranks.pair(path=path)
    writing, holds = threading.Event(), []
    prefill.spy.before_write = lambda *_: writing.set() or time.sleep(0.01)
    decode.rank.receiver.withheld.add = lambda link, grants: holds.append(grants)
    transfers = [begin(*pair, range(50, 60), send=False), begin(*pair, range(100, 120))]
    assert writing.wait(10)

    prefill.close()

    wait_for(lambda: all(transfer.incoming[0].settled for transfer in transfers))
    wait_for(lambda: not decode.node.local.slots.in_use)
    assert holds == []


def test_a_decode_that_shuts_down_tells_prefill(ranks):
    _, (decode,) = pair = ranks.pair()
    transfer = begin(*pair, send=False)

    decode.close()

    assert {why.detail for why in transfer.outcomes()} == {"decode is shutting down"}


def test_a_link_that_cannot_carry_a_write_makes_prefill_unhealthy_until_one_can(ranks):
    (prefill,), _ = pair = ranks.pair(path="direct")
    begin(*pair).assert_arrives()
    prefill.spy.before_write = lambda *_: True
    prefill.spy.send_probe = lambda session: -1

    assert [why.cause for why in begin(*pair).outcomes()] == ["write_failed"] * 2

    assert "cannot write to decode" in wait_for(lambda: prefill.complaint)
    prefill.spy.before_write = lambda *_: None
    del prefill.spy.send_probe
    wait_for(lambda: not any(begin(*pair).outcomes()))
    wait_for(lambda: prefill.complaint is None)


def test_models_that_differ_in_a_fact_do_not_link(ranks):
    def scaled(*layers):
        return {"about": About(model={f"kv_scales {n}": value for n, value in layers})}

    prefills = ranks.prefills(limits=scaled((0, "1"), (1, "0.5")))

    (why,) = begin(prefills, ranks.decodes(limits=scaled((1, "2")))).outcomes()

    assert why.cause == "mismatch"
    assert "the KV scaling of layer 1 differs: prefill has 0.5, decode has 2" in why.detail
    begin(prefills, ranks.decodes(limits=scaled((1, "0.5"), (2, "3")))).assert_arrives()


@pytest.mark.parametrize(
    ("hosts", "allowed"), [("10.0.0.0/8, *.svc", False), ("10.0.0.0/8, 127.0.0.0/8", True)]
)
def test_decode_asks_only_the_hosts_that_it_may(ranks, hosts, allowed):
    prefills = ranks.prefills(token="secret")
    settings = Settings(staging_mb=8, token="secret", prefill_hosts=hosts)

    *_, why = begin(prefills, ranks.decodes(settings=settings)).outcomes()

    assert (why is None) is allowed
    assert allowed or (why.cause, "SGL_DISAGG_PREFILL_HOSTS" in why.detail) == ("rejected", True)
