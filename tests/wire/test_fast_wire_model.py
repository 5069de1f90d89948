"""The floors of `bench.fast_wire`, and what its model can count. Nothing here judges a time."""

import pytest

from bench.fast_wire.profiles import PROFILE_VARIABLE, PROFILES
from bench.floors.cases import LONG, MEDIUM, SHORT
from bench.floors.measure import BUILT_IN, Result, Samples
from bench.floors.report import require_floors
from bench.floors.verdicts import judge
from bench.rig.driver import Rig, Servers, call
from bench.rig.shapes import DENSE, Request
from bench.transfer.cells import OURS
from sgl_disagg_ext.errors import DisaggError

SIZE = 1000


def result(tokens, ours, theirs=None, tp=(1, 1), page_size=64):
    """Each side is its idle and its busy time."""
    samples = {
        name: Samples(SIZE, [times[0]], [times[1]], [1.0], [1.0])
        for name, times in {OURS.name: ours, BUILT_IN: theirs}.items()
        if times
    }
    return Result("case", "dense", *tp, page_size, tokens, samples)


@pytest.mark.parametrize(
    ("results", "wire", "missed"),
    [
        ([result(SHORT, (1.1, 1.1), (1, 1))], None, []),
        ([result(SHORT, (1.2, 1), (1, 1))], None, ["÷ built-in, idle"]),
        ([result(MEDIUM, (1, 1.1), (1, 1))], None, ["÷ built-in, busy"]),
        ([result(MEDIUM, (1, 1), (9, 9), page_size=1)], None, ["÷ built-in, idle"]),
        (
            [result(MEDIUM, (1, 1), (1, 1)), result(MEDIUM, (1.1, 1), tp=(1, 4))],
            None,
            ["÷ built-in at equal TP, idle"],
        ),
        ([result(LONG, (1.3, 1.9), (2, 2))], SIZE, ["÷ wire, idle"]),
        ([result(LONG, (1.2, 2.1), (3, 3))], SIZE, ["÷ wire, busy"]),
        ([result(LONG, (1, 0.9), tp=(2, 4))], SIZE, ["÷ wire, idle"]),
    ],
)
def test_a_missed_floor_is_named_and_fails_the_run(results, wire, missed):
    verdicts = judge(results, wire)

    assert [verdict.measure for verdict in verdicts if not verdict.met] == missed
    if missed:
        with pytest.raises(DisaggError, match="floors are missed"):
            require_floors(verdicts)


@pytest.mark.matrix
def test_the_calls_of_a_request_grow_with_its_chunks_and_not_with_its_descriptors(tmp_path):
    env = {PROFILE_VARIABLE: "400g", "SGL_DISAGG_STAGING_MB": "1024"} | PROFILES["400g"].env

    def calls(rig, page_size):
        with Servers(rig, DENSE, (1, 1), (page_size,) * 2, MEDIUM, env) as servers:
            servers.start(OURS)
            servers.assign(Request(tokens=MEDIUM, shuffled=True))
            servers.transfer(OURS.name)
            before = call(servers.ranks, "counts")
            servers.transfer(OURS.name)
            after = call(servers.ranks, "counts")
        return [{key: b[key] - a[key] for key in a} for a, b in zip(before, after, strict=True)]

    with (
        (tmp_path / "log").open("wb") as log,
        Rig(log, rank_class="bench.fast_wire.rank:ModelRank") as rig,
    ):
        # 2,048 descriptors, and 131,072 if they were not packed.
        (direct, direct_decode), (packed, packed_decode) = calls(rig, 64), calls(rig, 1)

    assert (direct["writes"], direct["launches"], direct["releases"]) == (1, 0, 2)
    assert direct_decode["launches"] == direct_decode["releases"] == 0
    assert 1 <= packed["writes"] == packed["launches"] == packed_decode["launches"] <= 2
    assert packed["releases"] + packed_decode["releases"] <= 8 * packed["writes"]
