"""Dynamo's own frontend and workers, started with the commands of deploy/dynamo/graph.yaml."""

import os
import sys
from contextlib import ExitStack

import pytest
from transformers import AutoTokenizer

from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port
from sgl_disagg_ext.tools.launch.service import Service, loopback_session
from tests.deploy.files import DEPLOY, load
from tests.e2e.harness.servers import START_TIMEOUT, base_environment
from tests.waiting import wait_for

pytestmark = pytest.mark.versions

DYNAMO, ITS_SGLANG = "1.6.1", "0.5.21"
PACKAGES = (f"ai-dynamo=={DYNAMO}", f"ai-dynamo-runtime=={DYNAMO}", "redis<9")
ON_LOOPBACK = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")


@pytest.fixture
def start(install, environment_of, tmp_path):
    dynamo = install(f"dynamo-{DYNAMO}", *PACKAGES)
    shared = base_environment() | {f"DYN_{name}_HOST": LOOPBACK for name in ON_LOOPBACK}
    shared |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(tmp_path / "discovery")}
    shared["PYTHONPATH"] = os.pathsep.join([dynamo, environment_of(ITS_SGLANG)["PYTHONPATH"]])

    def start(name, words, env=None):
        command, log = [sys.executable, *map(str, words)], tmp_path / f"{name}.log"
        service = Service(name, command, "", log, shared | (env or {}), tmp_path)
        service.start()
        running.callback(service.stop)
        return service

    with ExitStack() as running:
        yield start


def start_worker(start, role, model, tp_size):
    services = load(DEPLOY / "dynamo/graph.yaml")["spec"]["services"]
    container = services[role]["extraPodSpec"]["mainContainer"]
    env = {each["name"]: each.get("value", LOOPBACK) for each in container["env"]}
    env |= {"SGL_DISAGG_TOKEN": "a-secret-of-the-test", "SGL_DISAGG_PREFILL_HOSTS": LOOPBACK}
    here = ["--model-path", model.path, "--served-model-name", "model", "--tp-size", tp_size]
    here += ["--device", "cpu", "--host", LOOPBACK, "--port", free_port(), *model.flags]
    here += ["--disaggregation-bootstrap-port", free_port()]
    return start(role, [*container["command"][1:], *container["args"], *here], env)


def test_a_request_through_dynamo_gives_the_references_text(start, models):
    model, port = models("llama", tokenizer=True), free_port()
    workers = [start_worker(start, "prefill", model, 1), start_worker(start, "decode", model, 2)]
    frontend = start(
        "frontend", ["-m", "dynamo.frontend", "--http-host", LOOPBACK, "--http-port", port]
    )
    (prompt,) = model.prompts(40)
    body = {"model": "model", "prompt": prompt, "max_tokens": 8, "temperature": 0}
    texts = []

    def answered():
        for service in (*workers, frontend):
            service.check_running()
        if not all("Successfully registered" in worker.log() for worker in workers):
            return False
        with loopback_session() as session:
            reply = session.post(f"http://{LOOPBACK}:{port}/v1/completions", json=body, timeout=60)
        # The frontend hears of the workers a moment after they have registered.
        if reply.status_code not in (404, 503):
            assert reply.ok, reply.text
            texts.extend(choice["text"] for choice in reply.json()["choices"])
        return texts

    wait_for(answered, timeout=START_TIMEOUT)

    tokenizer = AutoTokenizer.from_pretrained(model.path)
    assert texts == [tokenizer.decode(model.expected(prompt).tokens)]
    assert all("in place of mooncake" in worker.log() for worker in workers)
