"""Which changes between two runs get a verdict."""

import json
import re

import numpy as np
import pytest

from sgl_disagg_ext.tools.loadtest.comparison import compare_runs
from sgl_disagg_ext.tools.loadtest.results import read_run
from tests.workload.commands import run

CHAT = {"endpoint": "/v1/chat/completions"}


def write_run(path, slowness, scenario=None, version=3, later=None, **fields):
    """One request at a time. Each takes its `slowness` times 0.1 s to a token, and 0.2 s in all.

    With `later`, every second request is a later turn, and has those fields.
    """
    lines, now = [], 0.0
    for index, factor in enumerate(slowness):
        times = {"sent": now, "first_token": now + factor / 10, "last_token": now + factor / 5}
        now = times["last_token"]
        record = {"type": "request", "step": 0, "index": index, "status": "done", "ended": now}
        lines.append(record | times | {"prompt_tokens": 1000, "output_tokens": 11} | fields)
        if later is not None and index % 2:
            lines[-1] |= {"turn": 1} | later
    header = {"format": "sgl-disagg-loadtest", "version": version, "label": path.stem}
    header |= {"started": "", "tool_version": "", "target": "", "servers": []}
    header |= {"scenario": scenario or {}, "steps": [{"name": "one", "requests": len(lines)}]}
    if later is not None:
        header["steps"][0]["turns"] = 2
    end = {"type": "step_end", "step": 0, "ending": "completed", "seconds": now, "unsent": 0}
    path.write_text("".join(json.dumps(line) + "\n" for line in (header, *lines, end)))
    return path


def verdicts(first, second):
    (level,) = compare_runs([read_run(first), read_run(second)])
    return {row.figure.label: row.verdict for row in level.rows if row.verdict}


def shown(first, second):
    """The terminal's text, and the page's."""
    page = first.with_name("page.html")
    return run("report", first, second, "--html", page).stdout, page.read_text(encoding="utf-8")


def test_a_steady_change_gets_its_verdict_both_ways(tmp_path):
    jitter = np.random.default_rng(0).normal(1, 0.05, (2, 200))
    fast = write_run(tmp_path / "fast", jitter[0])
    slow = write_run(tmp_path / "slow", jitter[1] * 1.25)
    for text in shown(fast, slow):
        assert re.search(r"(?s)TTFT p50.*\+2\d% worse.*Output tokens/s.*-\d\d% worse", text)
    found = verdicts(slow, fast)
    assert (found["TTFT p50 (ms)"], found["Requests/s"]) == ("better", "better")


def test_a_change_shows_through_requests_of_very_different_sizes(tmp_path):
    sizes = np.geomspace(1, 100, 64)
    found = verdicts(write_run(tmp_path / "a", sizes), write_run(tmp_path / "b", sizes / 2))
    assert found["TTFT p50 (ms)"] == "better"


@pytest.mark.parametrize(
    "second",
    [[1.08] * 200, [30] * 16 + [1] * 184, [1] * 60 + [2.5] * 140],
    ids=["a small drift", "a slow start", "another job for most of the run"],
)
def test_what_a_machine_does_to_one_run_gets_no_verdict(tmp_path, second):
    assert verdicts(write_run(tmp_path / "a", [1] * 200), write_run(tmp_path / "b", second)) == {}


def test_runs_on_a_machine_whose_speed_wanders_seldom_get_a_verdict(tmp_path):
    """Seldom, not never: now and then, each run keeps to a speed of its own."""
    generator, large_changes, judged = np.random.default_rng(0), 0, 0
    for _ in range(40):
        # The machine's speed changes about five times in a run, by 30% or so.
        spells = np.cumsum(generator.random(400) < 1 / 40)
        speed = generator.lognormal(0, 0.3, 401)[spells] * generator.lognormal(0, 0.1, 400)
        first, second = speed.reshape(2, 200)
        large_changes += abs(np.log(first.mean() / second.mean())) > 0.2
        judged += any(verdicts(write_run(tmp_path / "a", first), write_run(tmp_path / "b", second)))
    assert judged <= 1 and large_changes >= 10


@pytest.mark.parametrize(
    ("first", "second", "count", "reason"),
    [
        ({}, {"cached_tokens": 999}, 32, r"differ \(0.0% and 99.9%\)"),
        ({"cached_tokens": 990}, {"cached_tokens": 995}, 32, "cached shares of the prompts differ"),
        (CHAT, CHAT | {"cached_tokens": 500}, 32, r"differ \(unknown and 50.0%\)"),
        (CHAT, CHAT | {"scenario": {"warm_cache": True}}, 32, "did not start cold"),
        (CHAT | {"version": 2}, CHAT | {"version": 2}, 32, "did not start cold"),
        ({}, {}, 31, "takes 32 requests"),
    ],
)
def test_a_change_that_the_servers_may_not_have_made_gets_no_verdict(
    tmp_path, first, second, count, reason
):
    slow = write_run(tmp_path / "slow", [1] * count, **first)
    fast = write_run(tmp_path / "fast", [0.29] * count, **second)
    for text in shown(slow, fast):
        assert "-71%" in text and re.search(f"No verdict: .*{reason}", text)
        assert not re.search("better|worse", text)


@pytest.mark.parametrize(
    "both",
    [{"cached_tokens": 990}, CHAT, CHAT | {"version": 2, "scenario": {"flush_cache": True}}],
)
def test_runs_that_start_alike_get_a_verdict(tmp_path, both):
    slow = write_run(tmp_path / "slow", [1] * 32, **both)
    assert verdicts(slow, write_run(tmp_path / "fast", [0.5] * 32, **both))


def test_later_turns_get_their_own_verdict_whatever_they_found_cached(tmp_path):
    computed = write_run(tmp_path / "a", [1, 1] * 16, version=4, later={})
    reused = write_run(tmp_path / "b", [1, 0.3] * 16, version=4, later={"cached_tokens": 900})
    found = verdicts(computed, reused)
    assert found["Later turns' TTFT p50 (ms)"] == "better"
    assert "First turns' TTFT p50 (ms)" not in found

    warm = write_run(tmp_path / "c", [0.3] * 32, version=4, later={}, cached_tokens=900)
    assert verdicts(computed, warm) == {}
    assert "different numbers of turns" in shown(computed, write_run(tmp_path / "d", [1] * 32))[0]


def test_a_run_that_lost_requests_gets_no_verdict(tmp_path):
    slow, lossy = write_run(tmp_path / "a", [1] * 64), write_run(tmp_path / "b", [0.5] * 64)
    lossy.write_text(lossy.read_text().replace('"done"', '"timed_out"', 1))
    assert verdicts(slow, lossy) == {}
