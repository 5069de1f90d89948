from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sgl_disagg_ext.bootstrap import app, registry
from sgl_disagg_ext.bootstrap.registry import DP_ROOM_SECONDS
from sgl_disagg_ext.bootstrap.schema import MAX_BODY_BYTES, MAX_ROOMS_PER_QUERY, RENEW_SECONDS
from sgl_disagg_ext.protocol.topology import Identity
from tests.bootstrap.service import OWNED, Service, ranks


@pytest.fixture
def service():
    return Service()


def claim(service, room, dp_rank):
    return service.http.post("/register_dp_rank", json={"bootstrap_room": room, "dp_rank": dp_rank})


def query(service, rooms):
    return service.http.post("/query_dp_ranks", json={"bootstrap_rooms": rooms})


def test_dp_ranks_are_kept_and_found_in_sglangs_own_form(service):
    largest = 2**63 - 1
    for room, dp_rank in ((5, 1), (largest, 0), (5, 3)):
        assert claim(service, room, dp_rank).status_code == 200
    assert query(service, [5, 6, largest]).json() == {"5": 3, str(largest): 0}


def test_a_rooms_dp_rank_expires_even_on_an_idle_server(service):
    claim(service, 5, 1)
    service.now = DP_ROOM_SECONDS + 1
    assert query(service, [5]).json() == {}


def test_the_oldest_room_makes_way(service, monkeypatch):
    monkeypatch.setattr(registry, "MAX_DP_ROOMS", 2)
    for room in (1, 2, 1, 3):
        claim(service, room, 0)
    assert list(query(service, [1, 2, 3]).json()) == ["1", "3"]


def test_sizes_and_counts_have_limits(service):
    assert query(service, [1] * MAX_ROOMS_PER_QUERY).status_code == 200
    assert query(service, [1] * (MAX_ROOMS_PER_QUERY + 1)).status_code == 422
    assert claim(service, 1, 4096).status_code == claim(service, 1, -1).status_code == 422
    assert claim(service, 10**4000, 0).status_code == 422
    padded = b'{"bootstrap_rooms": []}'.ljust(MAX_BODY_BYTES)
    assert service.http.post("/query_dp_ranks", content=padded).status_code == 200
    assert service.http.post("/query_dp_ranks", content=padded + b" ").status_code == 413


GOOD = msgspec.json.encode(ranks()[0])
BAD_BODIES = {
    "empty": b"",
    "not UTF-8": GOOD.replace(b"tiny", b"\xff\xfe"),
    "half a surrogate": GOOD.replace(b"tiny", rb"\ud800"),
    "deeply nested": b'{"x":' + b"[" * 100_000,
    "a rank past its size": GOOD.replace(b'"tp_rank":0', b'"tp_rank":1'),
    "a port out of range": GOOD.replace(b"20000", b"70000"),
    "a path for a host": GOOD.replace(b"10.0.0.1", b"10.0.0.1/x"),
    "a newline after the host": GOOD.replace(b"10.0.0.1", rb"10.0.0.1\n"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_registration_is_refused_with_a_reason(service, case):
    response = service.http.put(f"/v1/instances/{OWNED}a/ranks", content=BAD_BODIES[case])
    assert response.status_code == 422 and response.json()["detail"]
    assert service.states() == {}


@pytest.mark.parametrize("instance", ["a" * 65, "a%20b", "a%0A"])
def test_a_bad_instance_id_is_refused(service, instance):
    assert service.register(ranks()[0], instance).status_code == 422


def test_a_prefill_names_itself_and_is_ready_once_whole():
    service = Service(identity=Identity(1, f"{OWNED}a"))
    assert service.http.get("/v1/identity").json()["instance"] == f"{OWNED}a"
    for registration in ranks(tp=2):
        assert service.http.get("/health").status_code == 200
        assert service.http.get("/health/ready").status_code == 503
        service.register(registration)
    assert service.http.get("/health/ready").status_code == 200
    assert (
        Service(identity=Identity(1, f"{OWNED}a", True)).http.get("/health/ready").status_code
        == 200
    )


def test_a_daemon_is_ready_once_live_ranks_have_had_time_to_renew(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(app, "time", clock)
    http = Service().http
    assert http.get("/v1/identity").status_code == 404
    assert http.get("/health/ready").status_code == 503
    clock.monotonic = lambda: 100.1 + RENEW_SECONDS
    assert http.get("/health/ready").status_code == 200


def test_a_decode_on_a_built_in_backend_is_told_what_to_pass(service):
    response = service.http.get("/route?prefill_dp_rank=-1&target_tp_rank=-1")
    assert response.status_code == 409
    assert "--disaggregation-transfer-backend mooncake_ext" in response.text


def test_metrics_count_instances_ranks_and_requests(service):
    service.register(ranks(tp=4)[0], "partial")
    service.now = 20
    service.register_all(ranks(tp=2))
    service.topology()
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    found = {
        (sample.name.removeprefix("sgl_disagg_bootstrap_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert found == {
        ("instances", "whole"): 1,
        ("instances", "partial"): 1,
        ("ranks", "live"): 2,
        ("ranks", "stale"): 1,
        ("ranks", "missing"): 3,
        ("requests_total", "register"): 3,
        ("requests_total", "lookup"): 1,
    }
