import pytest

from tests.bootstrap.service import Service, ranks

OPEN = {"/health", "/health/ready"}


@pytest.mark.parametrize("given", [None, "Bearer wrong", "Bearer secre", "secret", "Bearer "])
def test_every_route_but_health_needs_the_token(given):
    service = Service(token="secret")
    routes = [(method, route.path) for route in service.app.routes for method in route.methods]
    assert {"/metrics", "/openapi.json", "/register_dp_rank", *OPEN} < {path for _, path in routes}
    headers = {} if given is None else {"Authorization": given}
    for method, path in routes:
        response = service.http.request(method, path.format(instance="a"), headers=headers)
        assert (response.status_code == 401) == (path not in OPEN), (method, path)


def test_a_route_cannot_be_overwritten_without_the_token():
    service, authorized = Service(token="secret"), {"Authorization": "Bearer secret"}
    service.http.headers.update(authorized)
    service.register_all(ranks())
    del service.http.headers["Authorization"]
    refused = service.register(ranks(host="10.9.9.9")[0])
    assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "SGL_DISAGG_TOKEN" in refused.text and "secret" not in refused.text
    topology = service.http.get("/v1/instances/a", headers=authorized).json()
    assert topology["ranks"][0]["host"] == "10.0.0.1"
