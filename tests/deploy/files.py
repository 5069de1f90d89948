"""The files in deploy/, and the processes that they start."""

import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
MONITORING = DEPLOY / "monitoring"
COMPOSE = DEPLOY / "docker/compose.yaml"
UNIT = DEPLOY / "systemd/sgl-disagg-bootstrap.service"
SERVER_UNIT = DEPLOY / "systemd/sgl-disagg-server@.service"

# What the downward API and the secret would supply.
_FIELDS = {"status.podIP": "127.0.0.1", "metadata.namespace": "sgl-disagg"}
_SECRET = "s3cret"


@dataclass
class Process:
    command: list[str]
    environment: dict[str, str]

    def flag(self, name):
        (value,) = (word.partition("=")[2] for word in self.command if word.startswith(f"{name}="))
        return value


def load(path):
    return yaml.safe_load(path.read_text())


def load_all(path):
    return list(yaml.safe_load_all(path.read_text()))


def dynamo_pod(role, file="graph.yaml"):
    components = load_all(DEPLOY / "dynamo" / file)[0]["spec"]["components"]
    (found,) = (each for each in components if each["type"] == role)
    return found["podTemplate"]["spec"]


def run(*command, **options):
    """Its output. A validator that is not installed is a failure."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


@cache
def manifests():
    paths = sorted(set(KUBERNETES.glob("*.yaml")) - {KUBERNETES / "kustomization.yaml"})
    return [manifest for path in paths for manifest in yaml.safe_load_all(path.read_text())]


def manifest(kind, name):
    (found,) = (m for m in manifests() if (m["kind"], m["metadata"]["name"]) == (kind, name))
    return found


def group(role):
    return manifest("LeaderWorkerSet", role)["spec"]["leaderWorkerTemplate"]


def pod(name):
    if name in ("prefill", "decode"):
        return group(name)["workerTemplate"]
    return manifest("Deployment", name)["spec"]["template"]


def container(name):
    (only,) = pod(name)["spec"]["containers"]
    return only


def kubernetes_process(name):
    spec, environment = container(name), {}
    if name in ("prefill", "decode"):
        environment = {
            "LWS_GROUP_SIZE": str(group(name)["size"]),
            "LWS_WORKER_INDEX": "0",
            "LWS_LEADER_ADDRESS": "localhost",
        }
    for source in spec.get("envFrom", ()):
        environment |= manifest("ConfigMap", source["configMapRef"]["name"])["data"]
    for variable in spec["env"]:
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            value = _FIELDS[source["fieldRef"]["fieldPath"]]
        else:
            value = _SECRET if "secretKeyRef" in source else variable["value"]
        environment[variable["name"]] = value
    command = [re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], w) for w in spec["command"]]
    return Process(command, environment)


def compose_process(name):
    def expand(text):
        return re.sub(r"\$\{\w+:([-?])(.*?)\}", lambda m: m[2] if m[1] == "-" else _SECRET, text)

    service = load(COMPOSE)["services"][name]
    return Process(
        [expand(word) for word in service.get("command", ())],
        {name: expand(value) for name, value in service["environment"].items() if value},
    )
