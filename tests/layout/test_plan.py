import itertools
import random
from collections import Counter

import pytest

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.geometry import Section
from sgl_disagg_ext.layout.pairing import are_partners, partner_ranks, writes_aux
from sgl_disagg_ext.layout.plan import MAX_PIECE_BYTES, bytes_per_row, make_plan
from sgl_disagg_ext.layout.states import blocked_convolution, mamba2_convolution
from tests.layout.oracle import Tensor, attention, fitting_tp_sizes, follow_plans, server


def check(tensors, prefill_tp, decode_tp, layers=2):
    return follow_plans(server(tensors, layers, prefill_tp), server(tensors, layers, decode_tp))


def bytes_by_sender(sent, prefill_tp):
    return [sum(n for (origin, _), n in sent.items() if origin == r) for r in range(prefill_tp)]


def test_each_wanted_byte_is_written_exactly_once_at_every_tp_pairing():
    for heads in range(1, 65):
        rng = random.Random(heads)
        tensors = attention(heads, rng.choice((1, 4, 6, 16)), rng.choice((2, 4, 16)))
        layers = rng.randint(1, 3)
        servers = [server(tensors, layers, tp) for tp in fitting_tp_sizes(heads)]
        for prefill, decode in itertools.product(servers, repeat=2):
            follow_plans(prefill, decode)


@pytest.mark.parametrize(
    ("heads", "prefill_tp", "decode_tp"),
    [(2, 8, 1), (2, 4, 8), (8, 8, 16), (4, 8, 1), (6, 3, 2), (2, 1, 4)],
)
def test_each_head_arrives_once_in_its_place(heads, prefill_tp, decode_tp):
    sent = check(attention(heads, 256, 256), prefill_tp, decode_tp, layers=4)
    assert sum(sent.values()) == 4 * 2 * 256 * max(heads, decode_tp)


@pytest.mark.parametrize("heads", [1, 2, 3, 4])
def test_replicas_share_the_load(heads):
    for prefill_tp, decode_tp in itertools.product(fitting_tp_sizes(heads), repeat=2):
        if prefill_tp in (4, 6, 9, 16) and decode_tp in (1, 2, 3, 12):
            sent = check(attention(heads)[:1], prefill_tp, decode_tp, layers=17)
            loads = bytes_by_sender(sent, prefill_tp)
            assert max(loads) - min(loads) <= 4, (prefill_tp, decode_tp)


def test_at_equal_tp_each_rank_feeds_only_its_twin_in_whole_rows():
    ranks = server(attention(2), 3, 8)
    assert set(follow_plans(ranks, ranks)) == {(rank, rank) for rank in range(8)}
    (band,) = make_plan(ranks[5].shard, ranks[5].shard)
    assert band.whole and bytes_per_row((band,), "kv") == 3 * 2 * 4


GATED_DELTA = Tensor("conv", ((12, 6), (12, 6), (24, 6)), 1, blocked_convolution((12, 12, 24), 6))
KDA = Tensor("conv", ((12, 2),) * 3, 3, blocked_convolution((12, 12, 12), 2))
SHAPES = {
    "gated DeltaNet [q|k|v]": [GATED_DELTA, Tensor("temporal", ((12, 32),))],
    "KDA, kernel position first": [KDA],
    "Mamba2 [x|B|C], one group": [
        Tensor("conv", ((24, 6), (1, 96), (1, 96)), 1, mamba2_convolution(24, 1, 16, 6))
    ],
    "Mamba2 [x|B|C], twelve groups": [
        Tensor("conv", ((24, 6), (12, 24), (12, 24)), 1, mamba2_convolution(24, 12, 4, 6))
    ],
    "MLA": [Tensor("latent", ((1, 1152),))],
    "K wider than V": attention(12, 384, 256),
    "a draft with its own heads": [*attention(12), Tensor("draft_k", ((1, 8),))],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_section_and_buffer_is_sliced_by_its_own_geometry(shape):
    for prefill_tp, decode_tp in itertools.product((1, 2, 3, 4), repeat=2):
        check(SHAPES[shape], prefill_tp, decode_tp)


def test_random_sections_and_pipelines():
    rng = random.Random(0)
    for _ in range(60):
        tensors = [
            Tensor(
                name,
                tuple(
                    (rng.choice((1, 2, 4, 6, 12, 16)), rng.choice((1, 3, 4, 16)))
                    for _ in range(rng.randint(1, 3))
                ),
                rng.choice((1, 1, 3)),
            )
            for name in "ab"
        ]
        sizes = fitting_tp_sizes(*(heads for tensor in tensors for heads, _ in tensor.blocks))
        layers, pp = rng.randint(3, 5), rng.randint(1, 3)
        prefill = server(tensors, layers, rng.choice(sizes[:4]), pp)
        follow_plans(prefill, server(tensors, layers, rng.choice(sizes[:4]), rng.choice((1, pp))))


def test_a_long_piece_is_cut_to_fit_a_slot():
    state = [Tensor("temporal", ((2, MAX_PIECE_BYTES + 16),))]
    prefill, decode = server(state, 1, 1), server(state, 1, 2)
    follow_plans(prefill, decode)
    plan = make_plan(prefill[0].shard, decode[1].shard)
    assert [band.length for band in plan] == [MAX_PIECE_BYTES, 16]


def test_the_oracle_notices_a_convolution_that_is_sliced_as_one_block():
    with pytest.raises(AssertionError, match="wrong bytes"):
        check([GATED_DELTA._replace(sections=(Section(48, 6),))], 1, 2)


def test_the_oracle_notices_a_missing_or_a_second_sender():
    prefill, decode = server(attention(2), 2, 2), server(attention(2), 2, 1)
    for senders in (prefill[:1], prefill + prefill[:1]):
        with pytest.raises(AssertionError, match="twice, or never"):
            follow_plans(senders, decode)


def test_heads_that_do_not_fit_the_tp_size_are_refused():
    with pytest.raises(LayoutError, match="6 heads cannot be spread over TP 4"):
        Section(6, 4).owned(0, 4)


@pytest.mark.parametrize(("prefill_pp", "decode_pp"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize(("heads", "prefill_tp", "decode_tp"), [(1, 8, 1), (1, 3, 2), (6, 2, 6)])
def test_every_rank_has_a_partner_and_every_decode_rank_one_aux_writer(
    heads, prefill_tp, decode_tp, prefill_pp, decode_pp
):
    prefill = server(attention(heads), 2, prefill_tp, prefill_pp)
    decode = server(attention(heads), 2, decode_tp, decode_pp)
    sent, aux_writers = follow_plans(prefill, decode), Counter()
    for origin, (source, _) in enumerate(prefill):
        partners = {target.group_rank for target, _ in decode if are_partners(source, target)}
        assert partners and partners == partner_ranks(source, decode[-1].shard)
        for to, (target, _) in enumerate(decode):
            aux_writers[to] += writes_aux(source, target)
            if sent[origin, to] or writes_aux(source, target):
                assert target.group_rank in partners
    assert set(aux_writers.values()) == {1}
