"""Dynamo's graphs fit their schemas, and are safe as they stand."""

import jsonschema
import kubernetes_validate
import pytest
import yaml

from sgl_disagg_ext.settings import Settings
from tests.deploy.files import DEPLOY, dynamo_pod, load_all
from tests.workload.commands import public_data

GRAPHS = ("graph.yaml", "graph-gb200.yaml")
ROLES = ("prefill", "decode")


@pytest.fixture(scope="module")
def schemas():
    """By API version and kind. Like `kubectl`, they refuse a field that they do not know."""

    def closed(node):
        if isinstance(node, dict):
            fields = node.get("properties")
            strict = {"additionalProperties": False} if fields and "type" in node else {}
            return strict | {name: closed(value) for name, value in node.items()}
        return node

    files = public_data("kubernetes-crds").glob("*.yaml")
    specs = [yaml.load(file.read_bytes(), yaml.CSafeLoader)["spec"] for file in files]
    return {
        (f"{spec['group']}/{version['name']}", spec["names"]["kind"]): closed(
            version["schema"]["openAPIV3Schema"]
        )
        for spec in specs
        for version in spec["versions"]
    }


@pytest.mark.parametrize("name", GRAPHS)
def test_schema(schemas, name):
    for document in load_all(DEPLOY / "dynamo" / name):
        validator = jsonschema.Draft4Validator(schemas[document["apiVersion"], document["kind"]])

        validator.validate(document)

        assert document["apiVersion"].endswith("/v1beta1")
        assert not validator.is_valid(document | {"spec": document["spec"] | {"services": {}}})


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", GRAPHS)
def test_its_workers_have_a_token_and_allowed_hosts(name, role):
    variables = dynamo_pod(role, name)["containers"][0]["env"]
    settings = Settings.from_env({each["name"]: each.get("value", "given") for each in variables})

    assert settings.token is not None
    assert not settings.allows_prefill("203.0.113.7")


@pytest.mark.parametrize("role", ROLES)
def test_on_gb200_each_side_claims_the_domains_channel(role):
    _, domain = load_all(DEPLOY / "dynamo/graph-gb200.yaml")
    pod = dynamo_pod(role, "graph-gb200.yaml")
    (claim,) = pod["resourceClaims"]

    assert (
        claim["resourceClaimTemplateName"]
        == (domain["spec"]["channel"]["resourceClaimTemplate"]["name"])
    )
    assert pod["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]


@pytest.mark.parametrize("name", GRAPHS)
def test_its_policies_select_its_pods_and_open_no_port_to_all(name):
    graph = load_all(DEPLOY / "dynamo" / name)[0]
    policies = load_all(DEPLOY / "dynamo/network-policy.yaml")

    for policy in policies:
        kubernetes_validate.validate(policy, "1.25", strict=True)
        labels = policy["spec"]["podSelector"]["matchLabels"]
        assert labels["nvidia.com/dynamo-graph-deployment-name"] == graph["metadata"]["name"]
        assert all(rule["from"] for rule in policy["spec"]["ingress"])
    assert len(policies[0]["spec"]["podSelector"]["matchLabels"]) == 1
