"""Each alert fires on its fault, alone, and not on the harmless case nearest to it."""

import pytest

from tests.deploy.files import MONITORING, load, manifests, run
from tests.deploy.promtool import assert_evaluates
from tests.deploy.queries import alerts

MINUTE = 20
FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'
ONCE_JUST_NOW = "0x18 1 1"
ONCE_LONG_AGO = "0 1x19"


def rank(name, values, **labels):
    own = "".join(f', {label}="{value}"' for label, value in labels.items())
    return {f'sgl_disagg_{name}{{instance="d", role="decode", rank="TP1"{own}}}': values}


def up(job, values):
    return {f'up{{instance="d", job="{job}"}}': values}


def partial_prefills(values):
    return {'sgl_disagg_bootstrap_instances{state="partial"}': values}


def failing(cause, each_minute, succeeding=1000):
    failures = rank("failures_total", f"0+{each_minute}x20", cause=cause)
    return failures | rank("transfer_seconds_count", f"0+{succeeding}x20")


def with_peer(outcome, each_minute, ok=100):
    counts = {outcome: each_minute, "ok": ok}
    series = (
        rank("peer_transfers_total", f"0+{n}x20", peer="p", outcome=o) for o, n in counts.items()
    )
    return dict(item for each in series for item in each.items())


def links(*speeds, busy=30):
    """One link for each speed, all busy for `busy` seconds a minute."""
    series = {}
    for peer, speed in enumerate(speeds):
        series |= rank("peer_bytes_total", f"0+{speed * busy}x20", peer=peer)
        series |= rank("peer_busy_seconds_total", f"0+{busy}x20", peer=peer)
    return series


def withheld(tokens, slots):
    return rank("tokens_withheld", tokens) | rank("slots_withheld", slots)


def staging(in_use):
    return rank("slots_in_use", in_use) | rank("slots", "63x20")


def store(used, capacity):
    held = rank("retraction_store_bytes", f"{used}x20")
    return held | rank("retraction_store_capacity_bytes", f"{capacity}x20")


FAULTS = [
    ("ServerDown", up("sgl-disagg", "1 0x19")),
    ("DaemonDown", up("sgl-disagg-bootstrap", "1x17 0x2")),
    ("PrefillIncomplete", partial_prefills("0 1x19")),
    ("TransfersFailing", failing("peer_lost", 20)),
    ("TransfersFailing", failing("timeout", 1, succeeding=0)),
    ("PeerFailing", with_peer("failed", 20)),
    ("PeerSlow", with_peer("slow", 20)),
    ("LinkSlow", links(100, 90, 110, 25)),
    ("SidesDiffer", rank("failures_total", ONCE_JUST_NOW, cause="mismatch")),
    ("CorruptChunks", rank("retries_total", ONCE_JUST_NOW, cause="checksum")),
    ("WritesRetried", rank("retries_total", "0+1x20", cause="write_failed")),
    ("DecodeUnhealthy", rank("healthy", "1x17 0x2")),
    ("MemoryWithheld", withheld("512x20", "0x20")),
    ("MemoryWithheld", withheld("0x20", "1x20")),
    ("StagingFull", staging("63x20")),
    ("RetractionStoreFull", store(95, 100)),
    ("RetractionsRefused", rank("retractions_total", ONCE_JUST_NOW, outcome="refused")),
]
HARMLESS = {
    "a server loads its weights": up("sgl-disagg", "1x9 0x10"),
    "the daemon restarts": up("sgl-disagg-bootstrap", "1x19 0"),
    "another job is down": up("node", "0x20"),
    "a prefill was stopped": partial_prefills("0x9 1x10"),
    "idle": failing("timeout", 0, succeeding=0),
    "rare failures": failing("peer_lost", 5),
    "clients hang up": failing("aborted", 500),
    "clients send bad requests": failing("rejected", 500),
    "a peer's clients hang up": with_peer("cancelled", 500),
    "a few long prompts": with_peer("slow", 5),
    "links differ a little": links(100, 90, 110, 50),
    "links that are nearly idle": links(100, 90, 110, 1, busy=0.01),
    "an old mismatch": rank("failures_total", ONCE_LONG_AGO, cause="mismatch"),
    "old damage": rank("retries_total", ONCE_LONG_AGO, cause="checksum"),
    "one failed write": rank("retries_total", ONCE_JUST_NOW, cause="write_failed"),
    "briefly unhealthy": rank("healthy", "1x19 0"),
    "briefly withheld": withheld("0x16 512x3", "0x16 2x3"),
    "bursts fill the slots": staging("63 0 " * 10 + "63"),
    "a half-full store": store(50, 100),
    "no store": store(0, 0),
    "retraction works": rank("retractions_total", "0+9x20", outcome="recomputed"),
}


@pytest.mark.parametrize(("alert", "series"), FAULTS, ids=[alert for alert, _ in FAULTS])
def test_a_fault_fires_its_alert(tmp_path, alert, series):
    assert_evaluates(tmp_path, series, FIRING, MINUTE, {f'{{alertname="SglDisagg{alert}"}}': 1})


@pytest.mark.parametrize("case", HARMLESS)
def test_nothing_fires(tmp_path, case):
    assert_evaluates(tmp_path, HARMLESS[case], FIRING, MINUTE, {})


def test_every_alert_has_a_fault():
    assert {f"SglDisagg{alert}" for alert, _ in FAULTS} == set(alerts())


def test_promtool_accepts_the_files():
    run("promtool", "check", "rules", "--lint-fatal", MONITORING / "alerts.yml")
    run("promtool", "check", "config", "--syntax-only", MONITORING / "prometheus.yml")


def test_both_scrape_configurations_name_the_jobs_that_the_alerts_watch():
    static = {job["job_name"] for job in load(MONITORING / "prometheus.yml")["scrape_configs"]}
    monitored = {
        monitor["spec"]["podMetricsEndpoints"][0]["relabelings"][0]["replacement"]
        for monitor in manifests()
        if monitor["kind"] == "PodMonitor"
    }

    assert static == monitored
    assert {f'up{{job="{job}"}} == 0' for job in static} == {
        query for query in alerts().values() if query.startswith("up")
    }
