import itertools
import random

import numpy as np
import pytest

from sgl_disagg_ext.layout.chunks import (
    Chunk,
    ChunkLimits,
    PathRule,
    direct_writes,
)
from sgl_disagg_ext.layout.plan import Band, Side
from sgl_disagg_ext.layout.staircase import Staircase
from sgl_disagg_ext.layout.stripes import Stripe

MIB = 1 << 20


def band_of(pieces, length, whole):
    side = Side(*np.zeros((3, pieces), dtype=np.int64))
    return Band("kv", length, whole, 1, side, side)


def cases():
    rng = random.Random(0)
    for _ in range(100):
        length = rng.choice((1, 256, 1152, 65536, MIB - 4, MIB))
        band = band_of(rng.choice((1, 2, 7, 64, 300)), length, rng.random() < 0.6)
        start = rng.choice((0, 5, 1000))
        yield rng, band, start, start + rng.choice((1, 2, 17, 300 if length < 65536 else 40))


def assert_tiles(chunks, band, start, stop):
    covered = np.zeros((len(band), stop - start), dtype=int)
    for chunk in chunks:
        assert chunk.band == 3 and start <= chunk.start < chunk.stop <= stop
        covered[chunk.pieces, chunk.start - start : chunk.stop - start] += 1
    assert (covered == 1).all()
    assert sum(chunk.size(band) for chunk in chunks) == covered.size * band.length


def packed_chunks(index, band, start, stop, slot_bytes, size=0):
    granted = Staircase(start)
    while gaps := granted.gaps(len(band), stop):
        yield (chunk := Chunk(index, *gaps[-1]).head(band, slot_bytes, size or slot_bytes))
        granted.rise(chunk.stop_piece, chunk.stop)


def test_a_staircase_lacks_exactly_what_it_was_never_raised_to():
    rng = random.Random(0)
    for _ in range(200):
        stairs, heights = Staircase(2, left=1), np.array([99] + [2] * 7)
        for right, height in ((rng.randint(0, 8), rng.randint(0, 9)) for _ in range(6)):
            assert (
                stairs.covers(max(2, right), height) == (heights[: max(2, right)] >= height).all()
            )
            lacking = {x: gap.bottom for gap in stairs.gaps(right, height) for x in range(*gap[:2])}
            assert lacking == {x: heights[x] for x in range(right) if heights[x] < height}
            stairs.rise(right, height)
            heights[:right] = np.maximum(heights[:right], height)


@pytest.mark.parametrize("stripe", [Stripe(), Stripe(3, 1, 1), Stripe(2, 0, 4)])
def test_a_stripes_rows_fit_the_room_that_is_kept_for_them(stripe):
    for start, rotation, rows in itertools.product(range(9), range(stripe.ranks), range(1, 12)):
        count = stripe.positions_for(rows)
        blocks = np.arange(start, start + count) // stripe.block_rows
        own = ((blocks + rotation) % stripe.ranks == stripe.rank).sum()
        assert own <= stripe.most_among(count) <= rows


def test_packed_chunks_cover_a_band_once_and_fit_a_slot():
    for rng, band, start, stop in cases():
        slot_bytes = rng.choice((MIB, MIB + 4096, 8 * MIB))
        chunks = list(packed_chunks(3, band, start, stop, slot_bytes))
        assert_tiles(chunks, band, start, stop)
        assert all(not chunk.direct and chunk.size(band) <= slot_bytes for chunk in chunks)


def test_packed_chunks_are_even_and_leave_no_sliver():
    chunks = packed_chunks(0, band_of(33, 1024, False), 0, 1024, MIB, 16 * MIB)

    assert [chunk.stop_piece - chunk.first_piece for chunk in chunks] == [11, 11, 11]


@pytest.mark.parametrize("descriptors", [256, None])
def test_direct_writes_cover_a_band_once_within_the_wires_limits(descriptors):
    limits = ChunkLimits(0, 32 * MIB, descriptors)
    for rng, band, start, stop in cases():
        chance = rng.choice((0, 0.1, 1))
        jumps = [at for at in range(start + 1, stop) if rng.random() < chance]
        breaks, size = [at - start for at in jumps], limits.direct_bytes
        cuts = direct_writes(range(len(band)), stop - start, band.length, breaks, limits, size)
        writes = [
            (Chunk(3, some.start, some.stop, start + rows.start, start + rows.stop), runs)
            for some, rows, runs in cuts
        ]
        assert_tiles([chunk for chunk, _ in writes], band, start, stop)
        for chunk, runs in writes:
            assert runs == 1 + sum(chunk.start < at < chunk.stop for at in jumps)
            assert not descriptors or runs * (chunk.stop_piece - chunk.first_piece) <= descriptors
            assert chunk.size(band) <= limits.direct_bytes


@pytest.mark.parametrize(
    ("whole", "runs", "direct"), [(True, 4, True), (True, 5, False), (False, 1, False)]
)
def test_the_direct_path_needs_long_runs(whole, runs, direct):
    assert PathRule(16 << 10).prefers_direct(band_of(8, 1024, whole), 64, runs) is direct
