import json
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.bootstrap.service import OWNED, Service, ranks


def test_the_document_describes_every_route_and_resolves_every_reference():
    service = Service(token="secret")
    document = service.http.get("/openapi.json", headers={"Authorization": "Bearer secret"}).json()
    served = {route.path for route in service.app.routes}
    assert document["paths"].keys() == served - {"/openapi.json", "/route"}
    referenced = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"Registration", "Topology"} < referenced <= document["components"]["schemas"].keys()
    for path, operations in document["paths"].items():
        for operation in operations.values():
            assert operation["description"]
            guarded = not path.startswith("/health")
            assert ("security" in operation) == ("401" in operation["responses"]) == guarded


@pytest.mark.slow
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_generated_requests_draw_no_server_error(mode):
    service = Service()
    service.register_all(ranks(tp=2))
    schema = schemathesis.openapi.from_asgi("/openapi.json", service.app)
    operations = [found.ok() for found in schema.get_all_operations()]
    statuses = set()

    def fuzz(operation):
        @settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=30,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            response = case.call_and_validate(
                checks=[not_a_server_error, response_schema_conformance]
            )
            statuses.add(response.status_code)

        call()

    for operation in operations:
        if operation.body or operation.path_parameters:
            fuzz(operation)
    assert (200 if mode.is_positive else 422) in statuses
    for path in ("/v1/instances", f"/v1/instances/{OWNED}a", "/metrics"):
        assert service.http.get(path).status_code == 200
