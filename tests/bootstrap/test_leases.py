import random

import msgspec
import pytest
from msgspec.structs import replace

from sgl_disagg_ext.bootstrap import registry
from sgl_disagg_ext.bootstrap.registry import FORGET_SECONDS
from sgl_disagg_ext.bootstrap.schema import LEASE_SECONDS, RENEW_SECONDS, Renewal
from sgl_disagg_ext.protocol.topology import Topology
from tests.bootstrap.service import OWNED, Service, ranks


@pytest.fixture
def service():
    return Service()


def records(response):
    return list(msgspec.json.decode(response.content, type=Topology).ranks)


def test_the_topology_is_given_only_once_it_is_whole(service):
    server = ranks(pp=2, tp=4)
    *early, last = random.Random(0).sample(server, len(server))
    assert service.topology().status_code == 404
    for registration in [*early, early[0]]:
        assert service.register(registration).json() == {"seconds": LEASE_SECONDS}
        assert service.topology().status_code == 409
    assert f"{last.rank.position} is missing" in service.topology().json()["detail"]
    service.register(last)
    assert records(service.topology()) == [registration.rank for registration in server]
    stages = service.topology().json()["layouts"]
    assert [stage["streams"][0]["parts"][0]["layers"] for stage in stages] == [[0], [1]]


def test_a_rank_that_stops_renewing_goes_stale_and_can_come_back(service):
    steady, silent = ranks(tp=2)
    service.register_all([steady, silent])
    service.now = LEASE_SECONDS
    assert service.renew(steady).status_code == service.topology().status_code == 200
    service.now += 0.1
    assert "TP1 is stale" in service.topology().json()["detail"]
    service.renew(silent)
    assert service.topology().status_code == 200


def test_a_dp_rank_that_is_missing_or_stale_does_not_hide_its_siblings(service):
    server = ranks(dp=2, tp=2)
    for registration in server[1:]:
        service.register(registration)
    assert records(service.topology()) == [each.rank for each in server[2:]]

    service.now = LEASE_SECONDS + 1
    service.register(server[0])
    service.renew(server[1])

    assert records(service.topology()) == [each.rank for each in server[:2]]
    assert not service.http.get("/v1/instances").json()[0]["whole"]


def test_the_status_marks_live_stale_and_missing_ranks(service):
    first, second, _ = ranks(tp=3, host="fd00::1")
    service.register(first)
    service.now = 20
    service.register(second)
    (instance,) = service.http.get("/v1/instances").json()
    assert (instance["model"], instance["tp_size"], instance["whole"]) == ("tiny", 3, False)
    assert [(r["state"], r["address"], r["seconds_since_renewal"]) for r in instance["ranks"]] == [
        ("stale", "[fd00::1]:20000", 20),
        ("live", "[fd00::1]:20001", 0),
        ("missing", None, None),
    ]


def test_a_restarted_rank_replaces_its_record(service):
    (old,), (new,) = ranks(), ranks(epoch="second", host="10.0.0.2")
    service.register(old)
    assert records(service.topology()) == [old.rank]
    service.register(new)
    assert records(service.topology()) == [new.rank]
    assert (service.renew(old).status_code, service.renew(new).status_code) == (404, 200)


@pytest.mark.parametrize(
    ("intruder", "complaint"),
    [
        (ranks(tp=4)[1], "(1, 1, 4) here but (1, 1, 2)"),
        (ranks(tp=2, dtype="float16")[1], "layout of TP1 differs"),
        (replace(ranks(tp=2)[1], protocol=99), "version 99, and this service version"),
    ],
)
def test_a_rank_that_does_not_fit_is_refused_and_changes_nothing(service, intruder, complaint):
    service.register(ranks(tp=2)[0])
    response = service.register(intruder)
    assert response.status_code == 409 and complaint in response.json()["detail"]
    assert service.states() == {"a": ["live", "missing"]}


def test_the_ranks_of_a_fleet_are_bounded_and_dead_instances_make_room(service, monkeypatch):
    monkeypatch.setattr(registry, "MAX_TOTAL_RANKS", 8)
    first = ranks(tp=4)[0]
    assert [service.register(first, name).status_code for name in "abc"] == [200, 200, 429]
    service.now = FORGET_SECONDS - 1
    service.renew(first, "b")
    service.now += 2 * LEASE_SECONDS
    assert service.register(first, "c").status_code == 200
    assert list(service.states()) == ["b", "c"]


def test_it_holds_4096_ranks_that_renew_their_leases(service):
    server = ranks(dp=128, pp=4, tp=8)
    for registration in server[:-1]:
        service.registry.register(f"{OWNED}a", registration)
    assert len(records(service.topology())) == 127 * 32
    service.register(server[-1])
    while service.now < 2 * LEASE_SECONDS:
        service.now += RENEW_SECONDS
        for registration in server:
            service.registry.renew(f"{OWNED}a", Renewal(registration.rank.position, "first"))
    assert records(service.topology()) == [registration.rank for registration in server]
    assert service.states() == {"a": ["live"] * 4096}

    position = replace(server[0].rank.position, dp_size=129)
    one_too_many = replace(server[0], rank=replace(server[0].rank, position=position))
    response = service.register(one_too_many, "b")
    assert response.status_code == 422 and "4096 ranks, not 4128" in response.text
