from types import SimpleNamespace

import pytest

from sgl_disagg_ext.bootstrap import guard
from sgl_disagg_ext.bootstrap.schema import CHALLENGE_HEADER, KEY_HEADER, PROOF_HEADER, answer_to
from sgl_disagg_ext.protocol.topology import Identity
from tests.bootstrap.service import KEY, OWNED, Service, ranks

OPEN = {"/health", "/health/ready"}


@pytest.mark.parametrize("given", [None, "Bearer wrong", "Bearer secre", "secret", "Bearer "])
def test_every_route_but_health_needs_the_token(given):
    service = Service(token="secret")
    routes = [(method, route.path) for route in service.app.routes for method in route.methods]
    assert {"/metrics", "/openapi.json", "/register_dp_rank", *OPEN} < {path for _, path in routes}
    headers = {} if given is None else {"Authorization": given}
    for method, path in routes:
        response = service.http.request(
            method, path.format(instance="a", name="a"), headers=headers
        )
        assert (response.status_code == 401) == (path not in OPEN), (method, path)


def test_a_route_cannot_be_overwritten_without_the_token():
    service, authorized = Service(token="secret"), {"Authorization": "Bearer secret"}
    service.http.headers.update(authorized)
    service.register_all(ranks())
    del service.http.headers["Authorization"]
    refused = service.register(ranks(host="10.9.9.9")[0])
    assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "SGL_DISAGG_TOKEN" in refused.text and "secret" not in refused.text
    topology = service.http.get(f"/v1/instances/{OWNED}a", headers=authorized).json()
    assert topology["ranks"][0]["host"] == "10.0.0.1"


def test_a_proof_is_good_for_a_while_and_only_at_the_address_that_gave_the_challenge(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(guard, "time", clock)
    http = Service(token="secret").http
    challenge = http.get("/v1/instances").headers[CHALLENGE_HEADER]

    def status(token, url="/v1/instances"):
        return http.get(url, headers={PROOF_HEADER: answer_to(challenge, token)}).status_code

    assert (status("secret"), status("guess")) == (200, 401)
    assert status("secret", "http://elsewhere/v1/instances") == 401
    clock.monotonic = lambda: 2.0 * guard.CHALLENGE_SECONDS
    assert status("secret") == 401


@pytest.mark.parametrize("token", [None, "secret"])
@pytest.mark.parametrize("identity", [None, Identity(2, f"{OWNED}a")], ids=["daemon", "prefill"])
@pytest.mark.parametrize("key", ["", "another server's key"])
def test_only_a_servers_own_ranks_change_its_routes(token, identity, key):
    service, (own,) = Service(token, identity), ranks()
    service.http.headers["Authorization"] = f"Bearer {token}"
    service.http.headers[KEY_HEADER] = key
    assert service.register(own).status_code == 403
    service.http.headers[KEY_HEADER] = KEY
    service.register_all([own])

    service.http.headers[KEY_HEADER] = key
    answers = [service.register(ranks(host="10.9.9.9")[0]), service.renew(own)]
    if identity:
        claim = {"bootstrap_room": 1, "dp_rank": 0}
        answers.append(service.http.post("/register_dp_rank", json=claim))

    assert {answer.status_code for answer in answers} == {403}
    assert service.topology().json()["ranks"][0]["host"] == "10.0.0.1"


def test_a_prefills_own_service_takes_no_other_instance():
    service = Service(identity=Identity(2, f"{OWNED}a"))

    assert service.register(ranks()[0], "b").status_code == 403
