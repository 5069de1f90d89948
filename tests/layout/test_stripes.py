"""Ranks that take turns to hold a request's rows, against a deal that is written out in full."""

import itertools
import random

import numpy as np
import pytest

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.compatibility import check_pair
from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Section, Stream
from sgl_disagg_ext.layout.rows import RowMap
from sgl_disagg_ext.layout.stripes import Stripe


def layout(model=None, **shares):
    part = Part("latent", (0,), "bfloat16", (Section(1, 64),), **shares)
    return Layout(model or {}, 2, 1, (Stream(KV, 1, (part,)),))


@pytest.mark.parametrize(("ranks", "block"), list(itertools.product((2, 3, 8), (1, 4))))
def test_any_range_of_positions_is_dealt_out_once(ranks, block):
    draw = random.Random(ranks * block)
    for _ in range(50):
        rotation, own_pages = draw.randrange(ranks), draw.sample(range(100), 20)
        holders = itertools.islice(itertools.cycle(range(ranks)), rotation, None)
        # For each position: its rank, its row there, and the row that SGLang names.
        dealt = [
            (rank, page * block + offset, (page * ranks + rank) * block + offset)
            for page, rank in zip(own_pages, holders, strict=False)
            for offset in range(block)
        ]
        named = RowMap(0, np.array([row for _, _, row in dealt]))
        first, last = sorted(draw.sample(range(len(dealt) + 1), 2))
        for rank in range(ranks):
            stripe = Stripe(ranks, rank, block, on_source=True)
            start, stop = (stripe.count_before(at, rotation) for at in (first, last))
            wanted = [rows for holder, *rows in dealt[first:last] if holder == rank]

            assert stop - start == len(wanted)
            if wanted:
                sides = stripe.source_rows, stripe.target_rows
                found = [side(named.between, start, stop, rotation) for side in sides]
                assert np.transpose(found).tolist() == wanted


def test_a_page_of_another_rank_is_never_read():
    out_of_turn = RowMap(0, np.array([2, 3, 5, 4]))

    with pytest.raises(ProtocolError, match="do not go round the 2 ranks"):
        Stripe(2, 0, 1, on_source=True).source_rows(out_of_turn.between, 0, 2, 0)


def test_two_striped_sides_are_refused_by_name():
    with pytest.raises(LayoutError, match="shards its KV over 2, decode has --dcp-size 2"):
        check_pair(layout(group=2, stripe_rows=4), layout(group=2, stripe_rows=1))
