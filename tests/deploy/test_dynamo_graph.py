"""Dynamo's graph is safe as it stands."""

import kubernetes_validate
import yaml

from sgl_disagg_ext.settings import Settings
from tests.deploy.files import DEPLOY, load

GRAPH = load(DEPLOY / "dynamo/graph.yaml")


def test_its_workers_have_a_token_and_allowed_hosts():
    for role in ("prefill", "decode"):
        variables = GRAPH["spec"]["services"][role]["extraPodSpec"]["mainContainer"]["env"]
        settings = Settings.from_env(
            {each["name"]: each.get("value", "given") for each in variables}
        )

        assert settings.token is not None
        assert not settings.allows_prefill("203.0.113.7")


def test_its_policies_select_its_pods_and_open_no_port_to_all():
    policies = list(yaml.safe_load_all((DEPLOY / "dynamo/network-policy.yaml").read_text()))

    for policy in policies:
        kubernetes_validate.validate(policy, "1.25", strict=True)
        labels = policy["spec"]["podSelector"]["matchLabels"]
        assert labels["nvidia.com/dynamo-graph-deployment-name"] == GRAPH["metadata"]["name"]
        assert all(rule["from"] for rule in policy["spec"]["ingress"])
    assert len(policies[0]["spec"]["podSelector"]["matchLabels"]) == 1
