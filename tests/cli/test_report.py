import json
import os
import re
import shutil
import subprocess
from collections import Counter

import msgspec
import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.comparison import compare_runs
from sgl_disagg_ext.tools.loadtest.plots import step_charts
from sgl_disagg_ext.tools.loadtest.results import read_run
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.slowest_table import slowest_table
from sgl_disagg_ext.tools.loadtest.summary import summarize
from tests.workload.commands import REPOSITORY, run, run_json
from tests.workload.mock_sglang import MockServer

VERSION_1 = REPOSITORY / "tests/loadtest/results-v1.jsonl"
# Written by `loadtest` of commit 9283264, through a router to a real pair.
RELEASED = REPOSITORY / "tests/loadtest/results-0.1.0.jsonl"
# Written by `loadtest` of commit 20fe8d7, straight to a pair of mock servers.
VERSION_2 = REPOSITORY / "tests/loadtest/results-v2.jsonl"
# Written by `loadtest` of commit 8b25659, straight to a pair of mock servers.
VERSION_3 = REPOSITORY / "tests/loadtest/results-v3.jsonl"
# Two chats of three turns with a pair of mock servers. The second fails in its second turn.
VERSION_4 = REPOSITORY / "tests/loadtest/results-v4.jsonl"
MARKUP = '<img src="x">'


def test_version_1_results_give_the_figures_worked_out_from_their_lines():
    (step,) = run_json("report", VERSION_1)["runs"][0]["steps"]
    assert list(step["counts"].values()) == [5, 2, 1, 1, 1, 0]
    assert (step["ttft_ms"]["mean"], step["tpot_ms"]["mean"]) == pytest.approx((200, 60))
    assert (step["output_tokens_per_second"], step["goodput_per_second"]) == (11, 0.5)
    assert step["transfer"]["share_of_ttft"] == pytest.approx(0.25)
    assert step["transfer"]["bytes_per_second"] == pytest.approx(20_000)
    assert step["diagnosis"]["side"] == "decode"


def test_the_first_releases_results_open_and_list_their_slowest_requests(tmp_path):
    records = [json.loads(line) for line in RELEASED.read_text().splitlines()]
    requests = [r for r in records if r.get("type") == "request" and r["step"] == 1]
    requests.sort(key=lambda request: request["sent"] - request["first_token"])

    (summary,) = run_json("report", RELEASED)["runs"]
    shown = run("report", RELEASED, "--html", tmp_path / "r.html").stdout

    assert (summary["counts"]["planned"], summary["counts"]["done"]) == (12, 12)
    slowest = summary["steps"][1]["slowest"]
    assert [slow["rid"] for slow in slowest] == [request["rid"] for request in requests[:5]]
    assert {ms for slow in slowest for ms in slow["phases_ms"].values()} == {None}
    for text in (shown, (tmp_path / "r.html").read_text(encoding="utf-8")):
        assert requests[0]["rid"] in text
        assert "transfer and the room are not reported" in text


def held_in(stored, read):
    """Whether every value of the file is in what was read from it."""
    if isinstance(stored, dict):
        return all(held_in(value, getattr(read, key)) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(held_in, stored, read))
    return stored == read


@pytest.mark.parametrize("path", [RELEASED, VERSION_2, VERSION_3, VERSION_4], ids=list("1234"))
def test_older_results_open_whole(path):
    header, *records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    opened = read_run(path)
    del header["format"]
    for record in records:
        del record["type"]
    assert held_in(header, opened.header)
    assert held_in(records, [one for step in opened.steps for one in (*step.requests, step.end)])
    assert ("did not start cold" in run("report", path).stdout) == (header["version"] < 3)


def test_a_turn_that_its_step_does_not_plan_is_refused(tmp_path):
    (tmp_path / "r.jsonl").write_bytes(VERSION_4.read_bytes().replace(b'"turn":2', b'"turn":3'))
    with pytest.raises(DisaggError, match="turn does not fit"):
        run("report", tmp_path / "r.jsonl")


def test_version_2_results_keep_their_rooms_and_phases():
    lines = map(json.loads, VERSION_2.read_text(encoding="utf-8").splitlines())
    stored = {line["rid"]: line for line in lines if "phases" in line}
    slow = run_json("report", VERSION_2)["runs"][0]["steps"][0]["slowest"][0]
    assert slow["room"] == stored[slow["rid"]]["room"]
    assert slow["phases_ms"]["prefill"] == stored[slow["rid"]]["phases"]["prefill"] * 1000


EXTREMES = ["1e308", "-1e308", "5e-324", "1e-307", "0", "-1", "1e12", str(2**62), "9" * 400]


def test_any_number_in_results_gives_a_report_or_names_the_file(tmp_path):
    """Each field in turn gets the value on every line."""
    text, path = VERSION_2.read_text(encoding="utf-8"), tmp_path / "r.jsonl"
    clean, outcomes = read_run(VERSION_2), Counter()
    for field in sorted(set(re.findall(r'"(\w+)":\d', text)) - set(Scenario.__struct_fields__)):
        for value in EXTREMES:
            path.write_text(re.sub(rf'("{field}":)[\d.e-]+', rf"\g<1>{value}", text))
            try:
                opened = read_run(path)
            except DisaggError as error:
                assert "r.jsonl" in str(error)
                outcomes["refused"] += 1
                continue
            assert not re.search(
                r"Infinity|NaN", json.dumps(msgspec.to_builtins(summarize(opened)))
            )
            for level in compare_runs([opened, clean]):
                assert not re.search("inf|nan", str([(r.cells, r.change) for r in level.rows]))
                step_charts([step.requests for step in level.results if step])
                slowest_table(level.steps[0].slowest if level.steps[0] else [])
            outcomes["shown"] += 1
    assert min(outcomes["refused"], outcomes["shown"]) > 50


@pytest.mark.parametrize("line", [0, 1])
def test_deep_nesting_in_results_is_refused(tmp_path, line):
    lines = VERSION_2.read_text(encoding="utf-8").splitlines()
    lines[line] = lines[line][:-1] + ',"more":' + "[" * 50_000 + "]" * 50_000 + "}"
    (tmp_path / "r.jsonl").write_text("\n".join(lines))
    with pytest.raises(DisaggError, match=r"r\.jsonl"):
        run("report", tmp_path / "r.jsonl")


def test_a_slow_requests_ids_stay_text(tmp_path):
    path, rid = tmp_path / "r.jsonl", json.dumps(f"{MARKUP}[red]\x1b")
    path.write_bytes(VERSION_1.read_bytes().replace(b'"rid":"b"', f'"rid":{rid}'.encode()))
    assert rf"{MARKUP}[red]\x1b" in run("report", path, "--html", tmp_path / "r.html").stdout
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<code>&lt;img" in page and "<img" not in page


def test_a_file_cut_in_the_middle_of_a_character_opens(tmp_path):
    whole = VERSION_1.read_bytes()
    (tmp_path / "cut.jsonl").write_bytes(whole[: whole.index("…".encode()) + 1])
    (step,) = run_json("report", tmp_path / "cut.jsonl", "--html", tmp_path / "r.html")["runs"][0][
        "steps"
    ]
    assert (step["ending"], step["counts"]["done"], step["counts"]["unrecorded"]) == (
        "cut_off",
        2,
        1,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":5', "format version 5.*upgrade"),
        ("sgl-disagg-loadtest", "sgl-disagg-reference", "is a sgl-disagg-reference file"),
        ('"index":1,', '"index":1', r"r\.jsonl:3: damaged"),
        ('"index":1,', '"index":0,', "repeated record"),
        ('"unsent":1', '"unsent":2', "more requests than the first line plans"),
        ('"first_token":0.1', '"first_token":0.7', r"r\.jsonl:2: .*out of order"),
    ],
)
def test_refuses_what_it_cannot_trust(tmp_path, old, new, message):
    (tmp_path / "r.jsonl").write_bytes(VERSION_1.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(DisaggError, match=message):
        run("report", tmp_path / "r.jsonl")


@pytest.fixture
def comparison(tmp_path):
    """A report on two sweeps that have one step in common."""
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    with MockServer() as server:
        flags = ("loadtest", server.url, "--requests", 4, "--output-len", 3, "--warmup", 0)
        run(*flags, "--concurrency", "1,2", "--output", first, "--label", MARKUP)
        run(*flags, "--concurrency", "2,4", "--output", second, "--baseline", first)
    return second.with_suffix(".html")


def test_the_page_is_self_contained_escaped_and_never_overwritten(comparison):
    page = comparison.read_text(encoding="utf-8")
    assert "&lt;img" in page
    assert not re.search(r'<(script|link|img)|(src|href)="|url\(|@import', page)
    assert "different settings: concurrency." in page
    with pytest.raises(DisaggError, match="exists"):
        run("report", VERSION_1, "--html", comparison)
    assert comparison.read_text(encoding="utf-8") == page


@pytest.mark.slow
def test_the_page_opens_in_a_browser(comparison, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not on PATH")
    # The page allows no script, so the one that measures it runs in a page around it.
    (tmp_path / "measure.html").write_text(
        f"""<iframe src="{comparison.name}" width="1200" height="900"></iframe><script>
        onload = () => {{
          const page = frames[0].document, all = (what) => [...page.querySelectorAll(what)];
          const drawn = (run) => all(`.${{run}} polyline`).filter(l => l.getBBox().width).length;
          document.body.textContent = `lines ${{drawn("run0")}} ${{drawn("run1")}}`
            + ` images ${{all("img").length}}`
            + ` overflow ${{page.documentElement.scrollWidth > 1200}}`;
        }};</script>"""
    )
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"),
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [browser, *flags, "--dump-dom", (tmp_path / "measure.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    # Each run has four lines across the sweep, and four in each of its two steps.
    assert "lines 12 12 images 0 overflow false" in shown
