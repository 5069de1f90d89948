"""A peer's numbers are checked before memory is touched. A bad one ends a request or a link."""

import contextlib

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sgl_disagg_ext.errors import DisaggError, ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.geometry import Position
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel, lone_frame
from sgl_disagg_ext.protocol.outgoing import DecodeLink
from sgl_disagg_ext.protocol.states import Status, failure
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
tuples = st.lists(numbers, max_size=3).map(tuple)
why = st.just(failure("aborted", "no reason"))


def listed(*rows):
    return np.array(rows, dtype="<i8").tobytes()


GOOD_GRANTS = [
    m.Grant(0, 0, Chunk(0, 0, 4, 0, 40), False, slot=0),
    m.Grant(0, 0, Chunk(0, 0, 4, 0, 80, True), False, rows=listed(*range(40), *range(200, 240))),
]


def altered(good, **fields):
    """`good` with up to two fields changed, so that most checks are reached."""
    change = st.one_of([st.tuples(st.just(name), value) for name, value in fields.items()])
    return st.lists(change, max_size=2).map(lambda changes: replace(good, **dict(changes)))


def bad_grants(good):
    edges = dict.fromkeys(("band", "first_piece", "stop_piece", "start", "stop"), numbers)
    chunks = altered(good.chunk, direct=st.booleans(), ahead=st.just(True), **edges)
    rows = st.sampled_from(EDGES).map(lambda last: listed(*range(79), last)) | st.binary(max_size=9)
    return altered(
        good,
        generation=numbers,
        chunk=chunks,
        slot=st.none() | numbers,
        rows=rows,
        early=st.just(True),
    )


def as_one_choice(*strategies):
    """Hypothesis flattens nested choices, which would make the other branches rare."""
    return st.one_of(strategies).map(lambda message: message)


to_prefill = st.one_of(
    *map(bad_grants, GOOD_GRANTS),
    as_one_choice(
        st.builds(m.Open, numbers, numbers),
        st.builds(m.Request, numbers, numbers),
        st.builds(m.Go, numbers),
        st.builds(m.Done, numbers),
        st.builds(m.Fail, numbers, why),
        st.builds(m.Flush, st.text(max_size=2)),
        st.builds(m.Matched, numbers),
    ),
)

WHOLE = m.Span("kv", 0, 80)
spans = altered(WHOLE, stream=st.just("swa"), start=numbers, stop=numbers)
to_decode = st.one_of(
    altered(
        m.Ready(0, (WHOLE,), 80, FIRST_TOKEN),
        generation=numbers,
        spans=st.lists(spans, max_size=2).map(tuple),
        tokens=st.none() | numbers,
        aux=st.none() | st.binary(max_size=5),
        redo=st.lists(spans, max_size=1).map(tuple),
    ),
    altered(
        m.Ahead(0, (WHOLE,), {"kv": (0, 2)}),
        spans=st.lists(spans, max_size=2).map(tuple),
        buffers=st.fixed_dictionaries({"kv": tuples}),
        tokens=numbers,
    ),
    st.builds(m.Written, st.integers(0, 3), st.sampled_from(["done", "done", "failed", "skipped"])),
    as_one_choice(
        st.builds(m.Welcome, numbers, st.booleans(), numbers, numbers, st.binary(max_size=2)),
        st.builds(m.Matched, numbers),
        st.builds(m.Fail, numbers, why),
        st.builds(m.Flushed, st.text(max_size=2)),
        st.builds(m.Go, numbers),
    ),
)


def tell(machine, link, message):
    for decoded in link.channel.open(lone_frame(message)):
        machine.handle(link, decoded)


def offering_prefill():
    """It has offered PAGES, and the grants are for the test to make."""
    wire = Wire(Prefill(rule=DIRECT), Decode())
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
        try:
            tell(prefill.sender, wire.to_decode, message)
        except ProtocolError:
            break
        writes += prefill.start_writes()
    for write in writes:
        assert set(rows_of(write)) <= set(PAGES)
        for source, target, size in zip(*descriptors(write), strict=True):
            if write.gather is None:
                assert rows_touched(prefill.regions, source, size) <= set(PAGES)
                assert inside(decode.regions, target, size)
            else:
                assert size <= write.slots * MIB
                assert inside([prefill.staging.region], source, size)
                assert inside(
                    decode.regions if write.direct else [decode.staging.region], target, size
                )
        prefill.sender.wrote(write, True)
    wire.cut()
    assert not (prefill.sender.rooms or prefill.sender.slots.in_use)


@SEEDED
@given(st.lists(to_decode, min_size=1, max_size=5))
def test_decode_lands_only_on_the_requests_pages_and_succeeds_only_when_they_are_full(messages):
    wire = Wire(Prefill(), Decode(rule=DIRECT))
    decode, receiver = wire.decode, wire.decode.receiver
    incoming = decode.open(1, wire, pages=PAGES)
    for message in messages:
        try:
            tell(receiver, wire.to_prefill, message)
        except ProtocolError:
            break
        receiver.grant()
    for arrival in [*decode.landings, *wire.to_prefill.arrivals.values()]:
        assert set(arrival.rows.tolist()) <= set(PAGES)
    kept = [arrival for arrival in decode.landings if not arrival.void]
    landed = [(at, row) for a in kept for at in a.pieces.address for row in a.rows]
    assert len(landed) == len(set(landed))
    if incoming.status is Status.SUCCESS:
        assert len(landed) == 4 * len(PAGES)
    assert len(decode.stored_aux) == (incoming.status is Status.SUCCESS)
    wire.cut()
    assert incoming.ended and receiver.slots.in_use == receiver.withheld.slots


def test_an_offer_ahead_cannot_reach_past_the_prompts_end():
    wire = Wire(Prefill(), Decode(shard(page_size=4)))
    incoming = wire.decode.open(1, wire, pages=range(20))

    tell(wire.decode.receiver, wire.to_prefill, m.Ahead(0, (WHOLE,), {"kv": (0,)}))
    tell(wire.decode.receiver, wire.to_prefill, m.Ahead(0, (), {}, 78))
    wire.decode.receiver.grant()

    assert "offered up to 80, but the prompt ends at 78" in incoming.failure.detail


def grant(good, **changes):
    in_chunk = {name: changes.pop(name) for name in Chunk.__struct_fields__ if name in changes}
    return replace(GOOD_GRANTS[good], chunk=replace(GOOD_GRANTS[good].chunk, **in_chunk), **changes)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (grant(0, band=1), "band 1 is not in the plan"),
        (grant(0, band=-1), "band -1 is not in the plan"),
        (grant(0, stop_piece=5), "pieces 0 to 5"),
        (grant(0, stop=81), "never offered"),
        (grant(0, stop=80, slot=7), "does not fit the staging"),
        (grant(0, slot=8), "slot 8 is not one of decode's 8"),
        (grant(0, slot=None), "slot None"),
        (grant(1, rows=listed(*range(79), ROWS)), f"row {ROWS} is outside"),
        (grant(1, rows=listed(*range(79), -1)), "row -1 is outside"),
        (grant(1, rows=listed(0)), "one row for each position"),
        (grant(1, first_piece=1, early=True), "leaves out some of its band"),
    ],
)
def test_a_bad_grant_fails_its_request_and_starts_no_write(bad, complaint):
    wire, outgoing = offering_prefill()
    tell(wire.prefill.sender, wire.to_decode, bad)
    assert wire.prefill.start_writes() == []
    assert complaint in outgoing.failure.detail
    assert wire.prefill.sender.slots.in_use == 0


def test_grants_past_the_window_break_the_link():
    wire, _ = offering_prefill()
    with pytest.raises(ProtocolError, match="granted at once"):
        for _ in range(1025):
            tell(wire.prefill.sender, wire.to_decode, GOOD_GRANTS[1])


@pytest.mark.parametrize(
    ("span", "tokens", "aux", "complaint"),
    [
        (("kv", 1, 80), 80, FIRST_TOKEN, "leaves a gap"),
        (("kv", 0, 79), 80, FIRST_TOKEN, "offered up to 79, not 80"),
        (("kv", 0, 81), None, None, "prefill has at least 81 tokens, decode has 0 cached and 80"),
        (("kv", 0, 79), 79, FIRST_TOKEN, "prefill has 79 tokens, decode has 0 cached and 80"),
        (("swa", 0, 80), 80, FIRST_TOKEN, "swa was offered out of turn"),
        (("kv", 0, 80), 80, b"abc", "does not have 4 bytes"),
    ],
)
def test_a_bad_offer_fails_its_request_and_draws_no_grant(span, tokens, aux, complaint):
    wire = Wire(Prefill(), Decode())
    incoming = wire.decode.open(1, wire, pages=PAGES)
    tell(wire.decode.receiver, wire.to_prefill, m.Ready(0, (m.Span(*span),), tokens, aux))
    wire.decode.receiver.grant()
    assert complaint in incoming.failure.detail
    assert not wire.to_prefill.arrivals


def test_prefill_ranks_that_disagree_within_the_last_page_fail_the_request():
    decode = Decode(shard(page_size=16))
    longer, shorter = (Wire(Prefill(shard(tp=2, tp_rank=rank)), decode) for rank in range(2))
    incoming = decode.open(1, longer, shorter, pages=[3])
    tell(decode.receiver, longer.to_prefill, m.Ready(0, (m.Span("kv", 0, 16),)))
    tell(decode.receiver, shorter.to_prefill, m.Ready(0, (m.Span("kv", 0, 10),), 10))
    decode.receiver.grant()
    assert "16" in incoming.failure.detail and "10" in incoming.failure.detail


def test_a_peers_failure_stays_on_one_log_line():
    wire = Wire(Prefill(), Decode())
    incoming = wire.decode.open(1, wire, pages=PAGES)
    noisy = replace(failure("aborted", ""), detail="a\nb\x1b[2J", peer="c\nd")
    tell(wire.decode.receiver, wire.to_prefill, m.Fail(0, noisy))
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
    own, encoded = shard(), msgspec.msgpack.encode(Decode().hello("link", "epoch"))
    accepted = 0
    for *parents, last in paths_to_numbers(msgspec.msgpack.decode(encoded)):
        for number in (-1, 0, 3, 64, 1 << 30, (1 << 64) - 1):
            node = tree = msgspec.msgpack.decode(encoded)
            for key in parents:
                node = node[key]
            node[last] = number
            with contextlib.suppress(DisaggError):
                channel = Channel(FROM_DECODE)
                link = DecodeLink(own, *channel.open(lone_frame(tree)), channel)
                accepted += 1
                assert link.targets.capacity["kv"] <= ROWS * link.hello.shard.layout.tp_size
    assert accepted


def test_a_hello_from_a_pipeline_of_another_depth_is_refused():
    hello = Decode().hello("link", "epoch")
    deep = replace(hello, shard=replace(hello.shard, position=Position(pp_size=4096)))
    with pytest.raises(DisaggError, match="prefill has PP 1, decode has PP 4096"):
        DecodeLink(shard(), deep, Channel(FROM_DECODE))
