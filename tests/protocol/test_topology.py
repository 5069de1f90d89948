import pytest
from msgspec.structs import replace

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.geometry import Position
from sgl_disagg_ext.protocol.topology import RankRecord, Serving, Topology
from tests.protocol.wiring import shard

WHOLE = [Position(dp_rank=dp, tp_rank=tp, dp_size=2) for dp in range(2) for tp in range(2)]


def topology(positions):
    ranks = tuple(RankRecord(at, f"epoch{i}", "host", 1) for i, at in enumerate(positions))
    return Topology("instance", Serving(), (shard(tp=2).layout,), ranks)


def test_partners_come_from_the_named_dp_rank():
    assert [x.shard.position for x in topology(WHOLE).partners(shard(), 1)] == WHOLE[2:]
    assert [x.shard.position for x in topology(WHOLE).partners(shard(4, 3), 0)] == [WHOLE[1]]
    with pytest.raises(LayoutError, match="DP rank 2, but prefill has DP 2"):
        topology(WHOLE).partners(shard(), 2)


def test_a_whole_dp_rank_may_be_absent():
    assert [len(topology(WHOLE[2:]).partners(shard(), rank)) for rank in (0, 1)] == [0, 2]


@pytest.mark.parametrize(
    "last",
    [
        [],
        [WHOLE[3], WHOLE[3]],
        [replace(WHOLE[3], dp_rank=5)],
        [replace(WHOLE[3], tp_rank=2)],
        [replace(WHOLE[3], pp_rank=1)],
        [replace(WHOLE[3], dp_size=1)],
    ],
    ids=["missing", "twice", "DP rank", "TP rank", "PP rank", "DP size"],
)
def test_a_topology_has_each_rank_exactly_once(last):
    with pytest.raises(ValueError, match="not whole"):
        topology(WHOLE[:3] + last)
