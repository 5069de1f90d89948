"""A frozen server holds only its share, and what it holds starves nobody without a named cause."""

import pytest

from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import DIRECT, LARGE, ROWS, TOKENS_PER_SLOT, Decode, Prefill, Wire, shard

LONG = range(40 * TOKENS_PER_SLOT)


def frozen_server(decode, name, ranks):
    """Every rank has been granted what it may have, and never answers."""
    wires = [Wire(Prefill(about=About(server=name)), decode) for _ in range(ranks)]
    for room, wire in enumerate(wires):
        wire.offered(room, LONG)
    return wires


def rounds_to_finish(wire):
    _, incoming = wire.offered(99, LONG)
    rounds = len(list(iter(wire.write_once, [])))
    assert incoming.status is Status.SUCCESS
    return rounds


@pytest.mark.parametrize("ranks", [1, 4, 32])
@pytest.mark.parametrize("link_lost", [False, True])
def test_a_frozen_prefill_server_leaves_another_its_pace(ranks, link_lost):
    decode = Decode(slots=31)
    healthy = Wire(Prefill(), decode)
    alone = rounds_to_finish(healthy)

    for wire in frozen_server(decode, "frozen", ranks):
        if link_lost:
            wire.cut()

    assert 4 <= decode.slots.in_use <= 31 // 2
    assert rounds_to_finish(healthy) == alone
    assert decode.withheld.unhealthy_reason() is None


def test_several_frozen_servers_still_leave_slots():
    decode = Decode(slots=31)
    for name in "abc":
        frozen_server(decode, name, 8)

    assert decode.slots.free > 0
    assert rounds_to_finish(Wire(Prefill(), decode)) <= 40


@pytest.mark.parametrize("ranks", [1, 4, 32])
def test_a_frozen_decode_server_leaves_another_its_pace(ranks):
    prefill = Prefill(slots=31)
    healthy = Wire(prefill, Decode())
    alone = rounds_to_finish(healthy)

    for room in range(ranks):
        Wire(prefill, Decode(about=About(server="frozen"))).offered(room, LONG)
    prefill.start_writes()

    assert 4 <= prefill.slots.in_use <= 31 // 2
    assert rounds_to_finish(healthy) == alone


def dp_ranks(side, count, slots):
    """Links between one rank and the DP ranks of one server on `side`."""
    terms = {"slots": slots, "rows": 1 << 16, **LARGE}
    own = {"about": About(server="one"), **terms}
    shards = [shard(dp_rank=rank, dp_size=count) for rank in range(count)]
    if side == "prefill":
        decode = Decode(**terms)
        return [Wire(Prefill(each, **own), decode) for each in shards], decode
    prefill = Prefill(**terms)
    return [Wire(prefill, Decode(each, **own)) for each in shards], prefill


@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("slots", [31, 127])
@pytest.mark.parametrize("hung_slots", [8, 15, 30, 63, 500])
def test_a_dp_rank_whose_writes_hang_does_not_stop_its_sibling(side, slots, hung_slots):
    (hung, sibling), _ = dp_ranks(side, 2, slots)
    hung.offered(1, range(hung_slots * TOKENS_PER_SLOT))
    hung.prefill.start_writes()

    _, incoming = sibling.offered(2, range(60000, 60000 + 3 * TOKENS_PER_SLOT))

    assert len(list(iter(sibling.write_once, []))) <= 2
    assert incoming.status is Status.SUCCESS


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_frozen_server_of_many_dp_ranks_leaves_a_quarter_of_the_slots(side):
    wires, shared = dp_ranks(side, 64, 31)
    for room, wire in enumerate(wires):
        wire.offered(room, LONG)
        wire.prefill.start_writes()

    assert 31 // 4 <= shared.slots.free < 31 // 2


def withhold(decode, *requests):
    wire = Wire(Prefill(rule=DIRECT), decode)
    for room, pages in enumerate(requests):
        wire.offered(room, pages)
    wire.cut()
    return wire


def wait_out_the_grace(decode):
    decode.tick()
    decode.tick(GRACE_SECONDS)


@pytest.mark.parametrize(
    ("withheld", "length", "starved"),
    [
        ([8], 8, False),
        ([8, 8], 8, True),
        ([ROWS // 2], ROWS // 2, False),
        ([ROWS // 2], 2049, True),
    ],
)
def test_a_request_that_only_withheld_memory_could_serve_ends(withheld, length, starved):
    decode = Decode(rule=DIRECT, most_requests=2, withhold_limit=1)
    frozen = withhold(decode, *map(range, withheld))
    incoming = decode.open(7, Wire(Prefill(), decode))
    incoming.length = length

    wait_out_the_grace(decode)

    assert incoming.ended is starved
    assert not starved or incoming.failure.cause == "no_slots"
    assert not starved or frozen.downlink.name in incoming.failure.detail


def test_memory_that_returns_within_the_grace_fails_nobody():
    decode = Decode(rule=DIRECT, most_requests=1)
    withhold(decode, range(8))
    incoming = decode.open(7, Wire(Prefill(), decode))
    decode.receiver.tick()

    (hold,) = decode.withheld.holds
    decode.withheld.start_fence(hold)
    decode.withheld.release(hold)
    wait_out_the_grace(decode)

    assert not incoming.ended


@pytest.mark.parametrize(
    ("tokens", "other_prefills", "healthy"),
    [
        (8, set(), True),
        (ROWS // 2, set(), False),
        (ROWS // 2, {"other"}, True),
        (ROWS, {"other"}, False),
    ],
)
def test_decode_is_healthy_while_it_can_serve_another_prefill(tokens, other_prefills, healthy):
    decode = Decode(rule=DIRECT)
    withhold(decode, range(tokens))

    assert (decode.withheld.unhealthy_reason(other_prefills) is None) is healthy
