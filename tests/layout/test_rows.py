import numpy as np
import pytest

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.geometry import Layout, Part, Section, Stream
from sgl_disagg_ext.layout.plan import Band, Side
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.layout.rows import (
    RowMap,
    as_indices,
    check_rows,
    paged_rows,
    run_breaks,
    state_rows,
)

PARTS = (Part("k", (0, 1), "bfloat16", (Section(8, 256),)),)
KV, WINDOW, STATE = Stream("kv", 1, PARTS), Stream("swa", 1, PARTS), Stream("mamba", 0, PARTS)
HYBRID = Layout({}, 1, 4, (KV, WINDOW, STATE))


def listed(rows):
    return rows.start, rows.rows.tolist()


def test_pages_become_rows_by_token_or_by_page():
    pages = as_indices([5, 2])
    assert listed(paged_rows(KV, 4, pages, 3)) == (12, [20, 21, 22, 23, 8, 9, 10, 11])
    assert listed(paged_rows(Stream("kv", 4, PARTS), 4, pages, 3)) == (3, [5, 2])


def test_int32_pages_reach_past_4_gib():
    page = (5 << 30) // (64 * 2048)
    rows = paged_rows(KV, 64, as_indices(np.array([page], dtype=np.int32)), 0).rows
    regions = {"kv": [Region(1 << 40, 6 << 30), Region(1 << 41, 6 << 30)]}
    side = Side(*np.array([[1], [512], [2048]]))
    band = Band("kv", 512, False, 16, side, side)
    pieces = AddressMap(Layout({}, 1, 64, (KV,)), regions).locate(band, side)
    assert (pieces.address + rows[:1] * pieces.stride).tolist() == [(1 << 41) + (5 << 30) + 512]


def test_a_windows_pages_end_at_the_last_token():
    states = state_rows(HYBRID, [[7, 1], np.array([9], dtype=np.int32)], tokens=14)
    assert listed(states["swa"]) == (8, [28, 29, 30, 31, 4, 5])
    assert listed(states["mamba"]) == (0, [9])


@pytest.mark.parametrize(
    ("states", "complaint"),
    [([[1]], "1 state index lists for 2"), ([[1, 2, 3], [0]], "3 pages for 8 tokens")],
)
def test_state_lists_that_do_not_fit_are_refused(states, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        state_rows(HYBRID, states, tokens=8)


def test_clipping_never_leaves_the_map():
    rows = RowMap(4, as_indices([10, 11, 12]))
    assert listed(rows.clipped(5, 99)) == (5, [11, 12])
    assert listed(rows.clipped(0, 6)) == (4, [10, 11])
    assert [len(rows.clipped(*span).rows) for span in ((0, 2), (9, 12), (6, 5))] == [0, 0, 0]
    for span in ((3, 5), (5, 8), (6, 5)):
        with pytest.raises(ProtocolError, match="outside 4 to 7"):
            rows.between(*span)


@pytest.mark.parametrize("bad", [-1, 100])
def test_a_row_outside_the_smallest_buffer_is_refused(bad):
    regions = {"kv": [Region(1 << 30, 200 * 1024), Region(1 << 31, 100 * 1024 + 1023)]}
    capacity = AddressMap(Layout({}, 2, 1, (KV,)), regions).capacity["kv"]
    check_rows("kv", as_indices([0, 99]), capacity)
    with pytest.raises(ProtocolError, match=f"row {bad} is outside the 100 registered"):
        check_rows("kv", as_indices([0, bad]), capacity)


def test_each_buffer_needs_an_address():
    with pytest.raises(LayoutError, match="2 buffers but 1 addresses"):
        AddressMap(Layout({}, 1, 1, (KV,)), {"kv": [Region(4096, 4096)]})


def test_runs_break_where_rows_jump():
    assert run_breaks(as_indices([4, 5, 6, 9, 10, 9, 9])).tolist() == [3, 5, 6]
    assert run_breaks(as_indices(None)).tolist() == []
