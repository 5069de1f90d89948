"""A peer's numbers are checked before memory is touched. A bad one ends a request or a link."""

import contextlib

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.geometry import Position
from sgl_disagg_ext.layout.staircase import ALL_LAYERS
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.frames import lone_frame, messages_in
from sgl_disagg_ext.protocol.limits import MAX_GRANTS
from sgl_disagg_ext.protocol.links import Link
from sgl_disagg_ext.protocol.outgoing import Uplink
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import (
    AUX,
    DIRECT,
    MIB,
    ROWS,
    TOKEN_BYTES,
    Decode,
    Prefill,
    Wire,
    descriptors,
    rows_of,
    shard,
)

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PAGES = [*range(10, 50), *range(100, 140)]
ROW_BYTES = TOKEN_BYTES // 4
FIRST_TOKEN = AUX["first_token"]

EDGES = [-(1 << 63), -1, 0, 1, 4, 5, 8, 40, 79, 80, 81, ROWS - 1, ROWS, 1 << 25, (1 << 62) - 1]
numbers = st.sampled_from([*EDGES, (1 << 64) - 1])
why = st.just(failure("aborted", "no reason"))


def listed(*rows):
    return np.array(rows, dtype="<i8").tobytes()


GOOD_GRANTS = [
    m.Grant(0, 0, 0, Chunk(0, 0, 4, 0, 40), False, slot=0),
    m.Grant(0, 0, 0, Chunk(0, 0, 4, 0, 80, True), False, rows=listed(*range(40), *range(200, 240))),
]


def altered(good, **fields):
    """`good` with up to two fields changed, so that most checks are reached."""
    change = st.one_of([st.tuples(st.just(name), value) for name, value in fields.items()])
    return st.lists(change, max_size=2).map(lambda changes: replace(good, **dict(changes)))


def bad_grants(good):
    edges = dict.fromkeys(("band", "first_piece", "stop_piece", "start", "stop"), numbers)
    chunks = altered(good.chunk, direct=st.booleans(), **edges)
    rows = st.sampled_from(EDGES).map(lambda last: listed(*range(79), last)) | st.binary(max_size=9)
    return altered(
        good,
        generation=numbers,
        chunk=chunks,
        slot=st.none() | numbers,
        rows=rows,
        attempt=numbers,
        last=st.just(True),
    )


def as_one_choice(*strategies):
    """Hypothesis flattens nested choices, which would make the other branches rare."""
    return st.one_of(strategies).map(lambda message: message)


to_prefill = st.one_of(
    *map(bad_grants, GOOD_GRANTS),
    as_one_choice(
        st.builds(m.Open, numbers, numbers),
        st.builds(m.Request, numbers, numbers, numbers),
        st.builds(m.Go, numbers),
        st.builds(m.Done, numbers, st.none() | why),
        st.builds(m.Flush, st.text(max_size=2)),
        st.builds(m.Matched, numbers),
    ),
)

WHOLE = m.Offer(0, 0, {"kv": 80}, ALL_LAYERS, True, aux=FIRST_TOKEN)
to_decode = st.one_of(
    altered(
        WHOLE,
        generation=numbers,
        attempt=numbers,
        stops=st.dictionaries(st.sampled_from(["kv", "kv", "swa"]), numbers, max_size=2),
        layers=numbers,
        last=st.just(False),
        aux=st.none() | st.binary(max_size=5),
    ),
    altered(
        m.Written(0, "done"),
        number=st.integers(0, 3),
        outcome=st.sampled_from(["failed", "skipped"]),
        start=numbers,
        rotation=numbers,
    ),
    as_one_choice(
        st.builds(m.Welcome, numbers, st.booleans(), numbers, numbers, st.binary(max_size=2)),
        st.builds(m.Matched, numbers),
        st.builds(m.Fail, numbers, why),
        st.builds(m.Flushed, st.text(max_size=2)),
        st.builds(m.Go, numbers),
    ),
)


def offering_prefill():
    """It has offered PAGES, and the grants are for the test to make."""
    wire = Wire(Prefill(rule=DIRECT), Decode(early_requests=0, withhold_limit=0))
    outgoing = wire.prefill.open(1)
    wire.decode.open(1, wire, pages=range(80))
    wire.talk()
    wire.prefill.offer_all(outgoing, PAGES)
    return wire, outgoing


def inside(regions, address, size):
    return any(r.address <= address and address + size <= r.address + r.size for r in regions)


def rows_touched(regions, address, size):
    (base,) = [r.address for r in regions if inside([r], address, size)]
    return set(range((address - base) // ROW_BYTES, (address - base + size - 1) // ROW_BYTES + 1))


@SEEDED
@given(st.lists(to_prefill, min_size=1, max_size=5))
def test_prefill_reads_only_what_it_offered_and_writes_only_registered_memory(messages):
    wire, _ = offering_prefill()
    prefill, decode, writes = wire.prefill, wire.decode, []
    for message in messages:
        if not wire.tell(prefill, message):
            break
        writes += prefill.start_writes()
    for write in writes:
        assert set(rows_of(write)) <= set(PAGES)
        for source, target, size in zip(*descriptors(write), strict=True):
            if write.gather is None:
                assert rows_touched(prefill.regions, source, size) <= set(PAGES)
                assert inside(decode.regions, target, size)
            else:
                assert size <= write.run.count * MIB
                assert inside([prefill.staging.region], source, size)
                assert inside(
                    decode.regions if write.direct else [decode.staging.region], target, size
                )
        prefill.sender.wrote(write, "done")
    wire.cut()
    assert not (prefill.sender.rooms or prefill.slots.in_use)


@SEEDED
@given(st.lists(to_decode, min_size=1, max_size=5))
def test_decode_lands_only_on_the_requests_pages_and_succeeds_only_when_they_are_full(messages):
    wire = Wire(Prefill(), Decode(rule=DIRECT))
    decode, receiver = wire.decode, wire.decode.receiver
    incoming = decode.open(1, wire, pages=PAGES)
    for message in messages:
        receiver.granting.grant()
        if not wire.tell(decode, message):
            break
    for granted in wire.downlink.grants.values():
        assert 0 <= granted.chunk.start < granted.chunk.stop <= len(PAGES)
    assert all(set(each.target.rows.tolist()) <= set(PAGES) for each in decode.landings)
    kept = [each.target for each in decode.landings if each.attempt is each.download.attempt]
    landed = [(at, row) for target in kept for at in target.pieces.address for row in target.rows]
    assert len(landed) == len(set(landed))
    if incoming.status is Status.SUCCESS:
        assert len(landed) == 4 * len(PAGES)
    assert len(decode.stored_aux) == (incoming.status is Status.SUCCESS)
    wire.cut()
    assert incoming.ended and decode.slots.in_use == decode.slots.withheld


def grant(good, **changes):
    in_chunk = {name: changes.pop(name) for name in Chunk.__struct_fields__ if name in changes}
    return replace(GOOD_GRANTS[good], chunk=replace(GOOD_GRANTS[good].chunk, **in_chunk), **changes)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (grant(0, band=1), "band 1 is not in the plan"),
        (grant(0, band=-1), "band -1 is not in the plan"),
        (grant(0, stop_piece=5), "pieces 0 to 5"),
        (grant(0, start=80, stop=81), "end before 81"),
        (grant(0, stop=0), "not in any prompt"),
        (grant(0, stop=80, slot=7), "does not fit the staging"),
        (grant(0, slot=8), "slot 8 is not one of the receiver's 8"),
        (grant(0, slot=None), "slot None"),
        (grant(1, rows=listed(*range(79), ROWS)), f"row {ROWS} is outside"),
        (grant(1, rows=listed(*range(79), -1)), "row -1 is outside"),
        (grant(1, rows=listed(0)), "one row for each position"),
    ],
)
def test_a_bad_grant_fails_its_request_and_starts_no_write(bad, complaint):
    wire, outgoing = offering_prefill()
    assert wire.tell(wire.prefill, bad)
    assert wire.prefill.start_writes() == []
    assert complaint in outgoing.failure.detail
    assert wire.prefill.slots.in_use == 0


def test_grants_past_the_window_break_the_link():
    wire, outgoing = offering_prefill()
    assert not all(wire.tell(wire.prefill, GOOD_GRANTS[1]) for _ in range(MAX_GRANTS + 1))
    assert "granted at once" in outgoing.failure.detail


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"stops": {"kv": 79}}, "prefill's end at 79, decode's at 80"),
        ({"stops": {"kv": 81}, "last": False}, "prefill's end at 81, decode's at 80"),
        ({"stops": {"kv": 80, "swa": 80}}, "not in the plan"),
        ({"stops": {}}, "leaves something out"),
        ({"layers": 1}, "leaves something out"),
        ({"aux": b"abc"}, "does not have 4 bytes"),
    ],
)
def test_a_bad_offer_fails_its_request_and_draws_no_grant(changes, complaint):
    wire = Wire(Prefill(), Decode())
    incoming = wire.decode.open(1, wire, pages=PAGES)
    assert wire.tell(wire.decode, replace(WHOLE, **changes))
    wire.decode.receiver.granting.grant()
    assert complaint in incoming.failure.detail
    assert not wire.downlink.grants


def test_an_answer_that_leaves_a_hole_fails_its_request():
    wire = Wire(Prefill(), Decode(rule=DIRECT))
    _, incoming = wire.requested(1, PAGES)
    wire.tell(wire.decode, m.Written(0, "done", start=1))
    assert "prefill's begin at 1 or later, decode's at 0" in incoming.failure.detail


def test_a_peers_failure_stays_on_one_log_line():
    wire = Wire(Prefill(), Decode())
    incoming = wire.decode.open(1, wire, pages=PAGES)
    noisy = replace(failure("aborted", ""), detail="a\nb\x1b[2J", peer="c\nd")
    wire.tell(wire.decode, m.Fail(0, noisy))
    assert str(incoming.failure).isprintable()


@pytest.mark.parametrize("pages", [[-1], [ROWS]])
def test_the_schedulers_own_pages_are_checked_too(pages):
    wire = Wire(Prefill(), Decode())
    assert "is outside" in wire.decode.open(1, wire, pages=pages).failure.detail
    outgoing, _ = wire.offered(2, pages, decode_pages=[0])
    assert "is outside" in outgoing.failure.detail


def paths_to_numbers(tree, path=()):
    if isinstance(tree, dict | list | tuple):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from paths_to_numbers(tree[key], (*path, key))
    elif isinstance(tree, int):
        yield path


def test_no_number_in_a_hello_draws_an_unexpected_error():
    own, encoded = shard(), msgspec.msgpack.encode(Wire(Prefill(), Decode()).uplink.hello)
    accepted = 0
    for *parents, last in paths_to_numbers(msgspec.msgpack.decode(encoded)):
        for number in (-1, 0, 3, 64, 1 << 30, (1 << 64) - 1):
            node = tree = msgspec.msgpack.decode(encoded)
            for key in parents:
                node = node[key]
            node[last] = number
            with contextlib.suppress(DisaggError):
                link = Uplink(Link({}), own, *messages_in(lone_frame(tree)))
                accepted += 1
                assert link.targets.capacity["kv"] <= ROWS * link.hello.shard.layout.tp_size
    assert accepted


def test_a_hello_from_a_pipeline_of_another_depth_is_refused():
    hello = Wire(Prefill(), Decode()).uplink.hello
    deep = replace(hello, shard=replace(hello.shard, position=Position(pp_size=4096)))
    with pytest.raises(DisaggError, match="prefill has PP 1, decode has PP 4096"):
        Uplink(Link({}), shard(), deep)
