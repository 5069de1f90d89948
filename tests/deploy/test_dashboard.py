"""The dashboard's queries, without a server. tests/e2e/test_metrics.py holds them to live ones."""

import pytest
import yaml

from sgl_disagg_ext.bootstrap.metrics import render_metrics
from sgl_disagg_ext.bootstrap.registry import Registry
from sgl_disagg_ext.tools.launch.metrics import Metrics as Scrape
from sgl_disagg_ext.transfer.metrics import Metrics
from tests.deploy.files import ROOT, run
from tests.deploy.promtool import assert_evaluates
from tests.deploy.queries import Selector, alerts, panels, selectors, selectors_in

LINK_SPEED = 1 << 30


@pytest.fixture(scope="module")
def families():
    registries = [Metrics(role, "TP0", "tcp").registry for role in ("prefill", "decode")]
    return [family for registry in registries for family in registry.collect()]


@pytest.fixture(scope="module")
def daemon_samples():
    return Scrape.parse(render_metrics(Registry(), {"renew": 1}).decode()).samples


def interpolated(query):
    return query.replace("$__rate_interval", "4m").replace("$instance", ".*")


def test_selectors_are_told_from_functions_and_labels():
    query = 'sum by (le) (rate(a:b{instance=~"$i", x!~"y|z"}[$__rate_interval])) / (typo > 0.5)'

    assert selectors_in(query) == {Selector("a:b", (("x", "!~", "y|z"),)), Selector("typo", ())}


def test_every_query_is_valid_promql(tmp_path):
    queries = [interpolated(query) for each in panels().values() for query in each]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    path = tmp_path / "rules.yml"
    path.write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))

    assert f"{len(queries)} rules found" in run("promtool", "check", "rules", path)


def test_every_selector_of_ours_finds_a_series(families, daemon_samples):
    samples = [sample for family in families for sample in family.samples] + daemon_samples
    ours = [selector for selector in selectors() if not selector.name.startswith("sglang:")]

    assert ours
    assert [selector for selector in ours if not selector.select(samples)] == []


def test_the_manual_lists_every_metric_and_alert(families, daemon_samples):
    names = {f.name + ("_total" if f.type == "counter" else "") for f in families}
    names |= {sample.name for sample in daemon_samples} | set(alerts())
    manual = (ROOT / "docs/metrics.md").read_text()

    assert {name for name in names if f"`{name}`" not in manual} == set()


@pytest.mark.parametrize(("busy_seconds", "overlap"), [(1, 1), (60, 1), (60, 8)])
def test_write_speed_is_bytes_over_their_time_on_the_wire(tmp_path, busy_seconds, overlap):
    """A link is busy for some seconds a minute, with both paths, on one of two ranks."""
    series = {}
    for rank, busy in (("TP0", busy_seconds), ("TP1", 0)):
        own = f'instance="p", role="prefill", rank="{rank}"'
        for name, labels, each_minute in (
            ("bytes_total", 'path="packed"', busy * LINK_SPEED // 2),
            ("bytes_total", 'path="direct"', busy * LINK_SPEED // 2),
            ("stage_seconds_total", 'stage="wire"', busy * overlap),
            ("stage_seconds_total", 'stage="gather"', busy),
        ):
            series[f"sgl_disagg_{name}{{{own}, {labels}}}"] = f"0+{each_minute}x10"
    (query,) = panels()["Write speed"]

    expected = {'{instance="p", rank="TP0"}': LINK_SPEED // overlap}
    assert_evaluates(tmp_path, series, f"round({interpolated(query)})", 10, expected)


def test_throughput_counts_a_byte_once(tmp_path):
    series = {
        f'sgl_disagg_bytes_total{{instance="{role}", role="{role}", path="packed"}}': "0+6000x10"
        for role in ("prefill", "decode")
    }
    (query,) = panels()["Throughput"]

    assert_evaluates(tmp_path, series, interpolated(query), 10, {'{path="packed"}': 100})
