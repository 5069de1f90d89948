import json

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.scenario import load_scenario
from sgl_disagg_ext.tools.loadtest.steps import plan_steps


def replay(tmp_path, length, ids, times=(1.5, 61.5), **flags):
    """Two requests that share their first two blocks: the gap between them, and shared tokens."""
    path = tmp_path / "t.jsonl"
    records = [
        {
            "timestamp": time,
            "input_length": length,
            "output_length": 1,
            "hash_ids": [1, 2, *range(first, first + ids - 2)],
        }
        for time, first in zip(times, (1000, 2000), strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, records)))
    (step,) = plan_steps(load_scenario(None, {"trace": path, "vocab_size": 2**30, **flags}))
    first, second = (request.body()["input_ids"] for request in step.requests)
    return step.requests[1].due, sum(a == b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("ids", [32, 33])
def test_finds_small_blocks_and_asks_for_the_unit_of_time(tmp_path, ids):
    with pytest.raises(DisaggError, match=r"16-token blocks.*--time-unit s"):
        replay(tmp_path, 521, ids)
    assert replay(tmp_path, 521, ids, time_unit="s") == (60, 32)
    assert replay(tmp_path, 521, ids, time_unit="ms") == (0.06, 32)


def test_asks_for_the_block_size_when_two_fit(tmp_path):
    with pytest.raises(DisaggError, match=r"64 or 128 tokens. Pass --block-tokens"):
        replay(tmp_path, 130, 2, time_unit="s")
    assert replay(tmp_path, 130, 2, time_unit="s", block_tokens=64) == (60, 128)


def test_mooncakes_units_need_no_flag(tmp_path, caplog):
    assert replay(tmp_path, 1400, 3, times=(0, 250)) == (0.25, 1024)
    assert not caplog.text


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("ids", [3, 88])
def test_times_since_1970_show_their_own_unit(tmp_path, ticks, ids):
    times = (1_750_000_000 * ticks, 1_750_000_060 * ticks)
    assert replay(tmp_path, 1400, ids, times)[0] == pytest.approx(60)


@pytest.mark.parametrize(
    ("times", "doubt", "unit", "seconds"),
    [
        ((1.5, 61.5), "fractional timestamps", "s", 60),
        ((0, 2), "2 requests in 0.002 s", "s", 2),
        ((0, 500_000), "2 requests in 500 s", "us", 0.5),
    ],
)
def test_asks_for_the_unit_where_milliseconds_are_unlikely(tmp_path, times, doubt, unit, seconds):
    with pytest.raises(DisaggError, match=f"{doubt}.*Pass --time-unit"):
        replay(tmp_path, 1400, 3, times)
    assert replay(tmp_path, 1400, 3, times, time_unit=unit)[0] == seconds


def test_asks_for_the_block_size_when_none_fits(tmp_path):
    with pytest.raises(DisaggError, match=r"more hash_ids.*Pass --block-tokens"):
        replay(tmp_path, 1400, 8, time_unit="s")
    assert replay(tmp_path, 1400, 8, time_unit="s", block_tokens=175) == (60, 350)
