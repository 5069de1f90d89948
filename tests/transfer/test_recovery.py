"""A fault fails at most one request, with its cause, and the next one goes through."""

import ctypes
import errno
import itertools
import socket

import psutil
import pytest
import requests

from bench.bare import await_status
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.transfer import inbound
from tests.transfer.ranks import ROOMS, begin
from tests.waiting import wait_for


def assert_back_at_rest(prefills, decodes):
    machines = [p.rank.sender for p in prefills] + [d.rank.receiver for d in decodes]
    wait_for(lambda: not any(machine.rooms or machine.local.slots.in_use for machine in machines))


def break_next_writes(prefill, count):
    left = itertools.count(count, -1)
    prefill.spy.before_write = lambda *_: next(left) > 0


def damage_next_writes(prefill, count):
    """The flipped bit is in what Mooncake reads, after the source pool's digest was taken."""
    left = itertools.count(count, -1)

    def flip(source, target, length):
        if next(left) > 0:
            ctypes.c_uint8.from_address(source + length - 1).value ^= 1

    prefill.spy.before_write = flip


@pytest.fixture
def linked(ranks):
    def start(*tp_sizes, **fields):
        prefills, decodes = ranks.pair(*tp_sizes, **fields)
        begin(prefills, decodes).assert_arrives()
        return prefills, decodes

    return start


def test_a_failed_packed_write_is_sent_again(linked):
    prefills, decodes = linked(path="packed")
    break_next_writes(prefills[0], 2)

    begin(prefills, decodes).assert_arrives()

    assert decodes[0].metric("retries_total", cause="write_failed") == 2
    assert_back_at_rest(prefills, decodes)


@pytest.mark.parametrize(("path", "failures"), [("packed", 3), ("direct", 1)])
def test_failed_writes_blacklist_no_peer(linked, path, failures):
    prefills, decodes = linked(path=path)
    break_next_writes(prefills[0], failures)

    failed = begin(prefills, decodes)

    assert [why.cause for why in failed.outcomes()] == ["write_failed"] * 2
    wait_for(lambda: failed.incoming[0].settled)
    for transfer in [begin(prefills, decodes, [page]) for page in range(512)]:
        transfer.assert_arrives()
    assert_back_at_rest(prefills, decodes)


def test_a_damaged_chunk_is_sent_again(linked):
    prefills, decodes = linked(1, 2, path="packed", limits={"checksum": True})
    damage_next_writes(prefills[0], 1)

    begin(prefills, decodes).assert_arrives()

    assert sum(d.metric("retries_total", cause="checksum") for d in decodes) == 1


@pytest.mark.parametrize("path", ["packed", "direct"])
def test_lasting_damage_names_the_buffer(linked, path):
    prefills, decodes = linked(path=path, limits={"checksum": True})
    damage_next_writes(prefills[0], 1000)

    _, why = begin(prefills, decodes, range(8), range(8)).outcomes()

    assert why.cause == "checksum"
    assert "kv/k of layer" in why.detail
    assert "(3 tries)" in why.detail


def test_the_checksum_sees_a_scatter_that_misses(linked):
    prefills, decodes = linked(path="packed", limits={"checksum": True})
    copier = decodes[0].copier
    copier.scatter = lambda pieces, rows, slot, digest: copier.digest(pieces, rows)

    assert begin(prefills, decodes).outcomes()[1].cause == "checksum"


@pytest.mark.parametrize(("side", "kernel"), [(0, "gather"), (1, "scatter")])
def test_an_exception_fails_one_request(linked, side, kernel):
    sides = linked(path="packed")
    copier = sides[side][0].copier
    setattr(copier, kernel, lambda *_: 1 / 0)

    outcomes = begin(*sides).outcomes()
    delattr(copier, kernel)

    assert all("ZeroDivisionError" in why.detail for why in outcomes)
    begin(*sides).assert_arrives()
    assert_back_at_rest(*sides)


@pytest.mark.parametrize("side", ["outgoing", "incoming"])
def test_an_abort_reaches_every_rank_of_the_other_side(linked, side):
    prefills, decodes = linked(2, 1) if side == "incoming" else linked(1, 2)
    transfer = begin(prefills, decodes, send=False)
    aborting = (prefills if side == "outgoing" else decodes)[0]

    aborting.rank.fail(getattr(transfer, side)[0], failure("aborted", "the client left"))

    assert {why.detail for why in transfer.outcomes()} == {"the client left"}
    assert_back_at_rest(prefills, decodes)


@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_an_index_outside_the_pool_touches_nothing(linked, side):
    prefills, decodes = linked(pages=64)
    before = len(prefills[0].spy.writes)
    prefills[0].fill = lambda *_: None

    outcomes = begin(prefills, decodes, *[[1, 64], [1, 2]][:: -1 if side else 1]).outcomes()

    assert all("row 64 is outside the 64 registered rows" in why.detail for why in outcomes)
    assert len(prefills[0].spy.writes) == before


def test_rooms_that_reach_one_side_only_end_and_leave_nothing(linked):
    prefills, decodes = linked(limits={"bootstrap_timeout": 0.5, "waiting_timeout": 0.5})
    unasked = prefills[0].open(next(ROOMS))
    unanswered = decodes[0].connect(next(ROOMS), prefills[0].address)
    await_status(unanswered, Status.WAITING_FOR_INPUT)
    decodes[0].request(unanswered, [1])

    wait_for(lambda: unasked.ended and unanswered.ended)

    assert "BOOTSTRAP_TIMEOUT" in unasked.failure.detail
    assert "prefill is alive" in unanswered.failure.detail
    assert_back_at_rest(prefills, decodes)
    wait_for(lambda: len(prefills[0].rank.sender.lobby) == 0)


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        ({"model": "other"}, "name differs: prefill has test, decode has other"),
        ({"dtype": "float16"}, "prefill has bfloat16, decode has float16"),
        ({"heads": 8}, "prefill has [4 × 256 B], decode has [8 × 256 B]"),
        ({"layers": 3}, "prefill has kv/k in 2 layers (0–1), decode has kv/k in 3 layers"),
        ({"token": "wrong"}, "SGL_DISAGG_TOKEN is missing or differs"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mismatch_shows_both_values_and_prefill_lives_on(ranks, decode, message):
    prefills, decodes = ranks.pair(token="right")

    (why,) = begin(prefills, ranks.decodes(**{"token": "right"} | decode)).outcomes()

    assert why.cause == "mismatch"
    assert message in why.detail
    assert why.stage == "handshake"
    assert prefills[0].address in why.peer
    begin(prefills, decodes).assert_arrives()


def test_the_control_socket_needs_the_token_too(ranks):
    prefills, (decode,) = ranks.prefills(token="right"), ranks.decodes(token="right")
    decode.node.settings = type(decode.node.settings)(token="wrong")

    (why,) = begin(prefills, [decode]).outcomes()

    assert "SGL_DISAGG_TOKEN differs between prefill and decode" in why.detail
    assert prefills[0].spy.writes == []


def test_another_protocol_version_shows_both(ranks, monkeypatch):
    prefills, decodes = ranks.pair()
    monkeypatch.setattr("sgl_disagg_ext.bootstrap.client.PROTOCOL_VERSION", 1)

    (why,) = begin(prefills, decodes).outcomes()

    assert "the protocol version differs: prefill has 2, decode has 1" in why.detail


@pytest.mark.parametrize("path", ["direct", "mapped"])
def test_a_test_write_that_lands_elsewhere_keeps_every_request_off_the_link(ranks, path):
    prefills, (decode,) = ranks.pair(path=path)
    read = decode.copier.read
    decode.copier.read = lambda ranges: read([(at + 512, size) for at, size in ranges])

    (why,) = begin(prefills, [decode]).outcomes()

    assert (why.cause, "test write did not land" in why.detail) == ("write_failed", True)
    assert not any(pool.any() for pool in decode.pools)
    decode.copier.read = read
    wait_for(lambda: not any(begin(prefills, [decode]).outcomes()))


def test_a_bootstrap_port_that_never_answers_holds_up_no_other_prefill(linked):
    prefills, decodes = linked(limits={"peer_timeout": 2})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        stuck = decodes[0].connect(next(ROOMS), address)

        begin(prefills, decodes).assert_arrives()

        assert stuck.status is Status.BOOTSTRAPPING
        assert await_status(stuck, Status.SUCCESS) is Status.FAILED
    assert stuck.failure.cause == "unreachable"
    assert address in str(stuck.failure)


def test_a_socket_that_cannot_be_made_is_tried_again(ranks, monkeypatch):
    prefills, decodes = ranks.pair()
    make, errors = inbound.dial, [OSError(errno.EMFILE, "Too many open files")]

    def short_of_files(*arguments):
        if errors:
            raise errors.pop()
        return make(*arguments)

    monkeypatch.setattr(inbound, "dial", short_of_files)

    begin(prefills, decodes).assert_arrives()

    assert not errors


def test_requests_cost_no_sockets_and_no_http_calls(linked):
    prefills, decodes = linked(2, 2)
    sockets = len(psutil.Process().net_connections("tcp"))

    for _ in range(100):
        begin(prefills, decodes).assert_arrives()

    assert len(psutil.Process().net_connections("tcp")) <= sockets
    scrape = Metrics.parse(requests.get(f"http://{prefills[0].address}/metrics", timeout=30).text)
    served = "sgl_disagg_bootstrap_requests_total"
    assert scrape.total(served, route="lookup") == len(decodes)
    assert scrape.total(served, route="query_dp_ranks") == 0
