"""The manifests fit Kubernetes' schemas and each other."""

from urllib.parse import urlsplit

import kubernetes_validate
import pytest

from sgl_disagg_ext.settings import Settings
from tests.deploy.files import (
    KUBERNETES,
    container,
    group,
    kubernetes_process,
    load,
    manifest,
    manifests,
    pod,
)

OLDEST_KUBERNETES = "1.25"
PODS = ("prefill", "decode", "router", "bootstrap")
# Pods outside the namespace, by their namespace's labels.
OUTSIDERS = {
    "prometheus": {"sgl-disagg/monitoring": "true"},
    "client": {"sgl-disagg/client": "true"},
    "stranger": {},
}
EVERY_PORT = range(1, 65536)


def built_in_objects():
    """The schemas know no custom resource, so a LeaderWorkerSet is checked by its pod template."""
    for each in manifests():
        if each["kind"] == "LeaderWorkerSet":
            yield {
                "apiVersion": "v1",
                "kind": "PodTemplate",
                "metadata": each["metadata"],
                "template": pod(each["metadata"]["name"]),
            }
        elif each["kind"] != "PodMonitor":
            yield each


@pytest.mark.parametrize(
    "resource", list(built_in_objects()), ids=lambda r: f"{r['kind']}-{r['metadata']['name']}"
)
def test_schema(resource):
    kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


def test_the_kustomization_has_every_file_and_image():
    kustomization = load(KUBERNETES / "kustomization.yaml")
    left_out = {"kustomization.yaml", "pod-monitors.yaml"}

    assert set(kustomization["resources"]) == {p.name for p in KUBERNETES.iterdir()} - left_out
    assert {i["name"] for i in kustomization["images"]} == {container(p)["image"] for p in PODS}


def http_port(name):
    return int(kubernetes_process(name).flag("--port"))


@pytest.mark.parametrize("name", PODS)
def test_probes_go_to_the_port_that_the_process_opens(name):
    spec = container(name)
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}

    for probe in ("readinessProbe", "livenessProbe"):
        assert ports[spec[probe]["httpGet"]["port"]] == http_port(name)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_router_finds_only_the_first_node_of_each_server(role):
    from smg.launch_router import parse_router_args

    router = parse_router_args(kubernetes_process("router").command[2:])
    labels = pod(role)["metadata"]["labels"]

    assert getattr(router, f"{role}_selector") == labels | {
        "leaderworkerset.sigs.k8s.io/worker-index": "0"
    }
    assert router.service_discovery_port == http_port(role)
    if role == "prefill":
        announced = pod(role)["metadata"]["annotations"][router.bootstrap_port_annotation]
        assert announced == kubernetes_process(role).flag("--disaggregation-bootstrap-port")


def test_the_servers_name_the_daemons_service():
    url = urlsplit(Settings.from_env(kubernetes_process("decode").environment).bootstrap_url)
    service = manifest("Service", url.hostname)["spec"]

    assert service["selector"] == pod("bootstrap")["metadata"]["labels"]
    assert [port["port"] for port in service["ports"]] == [url.port]


def is_peer(source, peer):
    if source in OUTSIDERS:
        selector, labels = peer.get("namespaceSelector"), OUTSIDERS[source]
    else:
        selector, labels = peer.get("podSelector"), pod(source)["metadata"]["labels"]
    return selector is not None and selector.get("matchLabels", {}).items() <= labels.items()


def open_ports(source, target):
    policies = [
        each["spec"]
        for each in manifests()
        if each["kind"] == "NetworkPolicy" and is_peer(target, each["spec"])
    ]
    ports = set() if policies else set(EVERY_PORT)
    for rule in (rule for policy in policies for rule in policy["ingress"]):
        if "from" not in rule or any(is_peer(source, peer) for peer in rule["from"]):
            spans = [
                range(p["port"], p.get("endPort", p["port"]) + 1) for p in rule.get("ports", ())
            ]
            ports.update(*spans or [EVERY_PORT])
    return ports


def mooncake_ports(role):
    environment = kubernetes_process(role).environment
    return range(int(environment["MC_MIN_RPC_PORT"]), int(environment["MC_MAX_RPC_PORT"]) + 1)


@pytest.mark.parametrize("target", PODS)
def test_the_policies_open_what_the_settings_need_and_no_more(target):
    prefill, http = kubernetes_process("prefill"), [http_port(target)]
    for_decode = [
        int(prefill.flag("--disaggregation-bootstrap-port")),
        *Settings.from_env(prefill.environment).control_port_range(),
        *mooncake_ports("prefill"),
    ]
    pulls = Settings.from_env(kubernetes_process("decode").environment).control_port_range()
    served = {"router": http, "prometheus": http, target: EVERY_PORT}
    needed = {
        "prefill": served | {"decode": for_decode},
        "decode": served | {"prefill": [*mooncake_ports("decode"), *pulls]},
        "bootstrap": {"prefill": http, "decode": http, "prometheus": http},
        "router": {"client": http},
    }[target]

    for source in (*PODS, *OUTSIDERS):
        wrong = open_ports(source, target) ^ set(needed.get(source, ()))
        assert sorted(wrong)[:5] == [], f"from {source}"


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_server_has_a_gpu_for_each_rank(role):
    process = kubernetes_process(role)
    ranks = 1
    for word in process.command:
        if word.startswith(("--tp-size=", "--pp-size=")):
            ranks *= int(word.partition("=")[2])

    assert ranks == group(role)["size"] * container(role)["resources"]["limits"]["nvidia.com/gpu"]
