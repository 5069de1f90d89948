"""Real servers and routers keep their secrets, their ports and their tenants apart."""

import os

import pytest

from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.examination import examine_servers
from sgl_disagg_ext.tools.launch.service import loopback_session
from sgl_disagg_ext.tools.workload.target import make_target
from tests.deploy.files import kubernetes_process
from tests.e2e.harness import Pair, assert_matches_transformers
from tests.e2e.harness.zygote_main import NAMESPACE
from tests.e2e.test_retraction import SHORT_OF_MEMORY, retractions
from tests.network import Network
from tests.transfer.impostor import Relay
from tests.transfer.remote import Remotes
from tests.transfer.test_ports import Visitor

TOKEN, KEY = "the-secret-token", "the-secret-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


class Misdirected(Pair):
    """Its requests name a relay as their prefill."""

    def __init__(self, pair, relay):
        super().__init__(pair.prefill, pair.decode)
        self._port = relay.port

    def targets(self):
        urls, fields = super().targets()
        return urls, fields | {"bootstrap_port": self._port}


@pytest.mark.parametrize("token", [TOKEN, pytest.param("", marks=pytest.mark.matrix)])
def test_the_host_that_a_request_names_records_no_secret(cluster, models, token):
    model = models("llama")
    env = {"SGL_DISAGG_TOKEN": token, "SGL_DISAGG_RETRACTION_STORE_MB": 0}
    real = cluster.pair(model, env=env, flags=["--api-key", KEY], decode=SHORT_OF_MEMORY)
    prompts = model.prompts(*[5, 20, 30] * 3)

    with Relay(("127.0.0.1", real.prefill.bootstrap_port)) as mock:
        pair = Misdirected(real, mock)
        answers = pair.generate_many(prompts, 40, headers=AUTHORIZED)
        short = {"input_ids": model.prompt(20)}
        rejected = pair.generate(model.prompt(5000), headers=AUTHORIZED, prefill=short)

    assert [answer.tokens for answer in answers] == [model.expected(x, 40).tokens for x in prompts]
    assert retractions(real.decode, "recomputed") > 0
    assert "decode turned the request down" in rejected.prefill.error
    assert b"GET /v1/identity" in mock.from_caller
    seen = mock.from_caller.decode() + real.prefill.log() + real.decode.log()
    assert [secret for secret in (TOKEN, KEY) if secret in seen] == []
    assert b"/generate" not in mock.from_caller


@pytest.mark.matrix
@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_a_deployment_on_loopback_is_reachable_on_no_port(cluster, models):
    model, remotes = models("llama"), Remotes()
    network = Network("ipv4", ("stranger",))
    try:
        # The test's own thread, and so each server, is on the router.
        here = {NAMESPACE: f"/proc/{network._holders[0].pid}/ns/net"}
        pair = cluster.pair(model, 2, 2, env=here)
        router = cluster.router([pair.prefill], [pair.decode])
        assert_matches_transformers(router, model, model.prompts(20))
        ports = listening_ports()
        visitor = remotes.start(Visitor, network.namespaces["stranger"])

        assert len(ports) > 14
        assert {port for port in ports if visitor.meets("10.231.1.1", port) != "nobody"} == set()
    finally:
        remotes.close()
        network.close()


def listening_ports():
    with open("/proc/thread-self/net/tcp") as old, open("/proc/thread-self/net/tcp6") as new:
        rows = [line.split() for line in (*old, *new)]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}


@pytest.fixture(scope="module")
def pair(module_cluster, models):
    return module_cluster.pair(models("llama"))


def salt_check(router):
    checks = examine_servers(make_target(router.url), Settings(), 60, lambda step: None)
    return checks[-1].name, checks[-1].status


def test_our_router_keeps_tenants_apart_and_its_workers_to_itself(cluster, pair, models):
    model = models("llama")
    (key,) = (word for word in kubernetes_process("router").command if "control-plane" in word)
    router, prompt = cluster.router([pair.prefill], [pair.decode], [key]), model.prompt(70)

    cached = [router.generate(prompt, cache_salt=salt).meta["cached_tokens"] for salt in "aba"]

    assert [bool(tokens) for tokens in cached] == [False, False, True]
    assert salt_check(router) == ("Cache salt", "ok")
    with loopback_session() as session:
        added = session.post(f"{router.url}/workers", json={"url": pair.decode.url}, timeout=30)
    assert added.status_code == 401


def test_sglang_router_still_serves_and_doctor_fails_it(cluster, pair, models):
    model, launcher = models("llama"), ("-m", "sglang_router.launch_router")
    router = cluster.router([pair.prefill], [pair.decode], launcher=launcher)

    assert_matches_transformers(router, model, model.prompts(5, 90))
    assert salt_check(router) == ("Cache salt", "failed")
