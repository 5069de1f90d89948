"""Dynamo's own frontend and workers, started with the commands of deploy/dynamo/graph.yaml."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoTokenizer

from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from sgl_disagg_ext.tools.launch.commands import loopback_url
from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port
from sgl_disagg_ext.tools.launch.service import Service, loopback_session
from tests.deploy.files import dynamo_pod
from tests.e2e.harness import Models
from tests.e2e.harness.chats import MESSAGE, sources
from tests.e2e.harness.servers import START_TIMEOUT, base_environment
from tests.waiting import wait_for

pytestmark = pytest.mark.versions

DYNAMO, ITS_SGLANG, ITS_NIXL = "1.6.1", "0.5.21", "1.5.0"
PACKAGES = (f"ai-dynamo=={DYNAMO}", f"ai-dynamo-runtime=={DYNAMO}", "redis<9")
ON_LOOPBACK = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
TOKEN = {"SGL_DISAGG_TOKEN": "a-secret-of-the-test"}
SHORT_OF_MEMORY = ["--max-total-tokens", 256, "--num-reserved-decode-tokens", 2]


@dataclass
class Graph:
    model: object
    environment: dict
    folder: Path
    running: ExitStack
    services: dict = field(default_factory=dict)

    def start(self, name, words, url, env=()):
        command, log = [sys.executable, *map(str, words)], self.folder / f"{name}.log"
        service = Service(name, command, url, log, self.environment | dict(env), self.folder)
        service.start()
        self.running.callback(service.stop)
        self.services[name] = service

    def start_worker(self, role, tp_size, flags=(), env=(), name=None):
        container, port = dynamo_pod(role)["containers"][0], free_port()
        given = {each["name"]: each.get("value", LOOPBACK) for each in container["env"]} | TOKEN
        given |= {"SGL_DISAGG_PREFILL_HOSTS": LOOPBACK, "DYN_SYSTEM_PORT": str(port), **dict(env)}
        here = ["--model-path", self.model.path, "--served-model-name", "model"]
        here += ["--tp-size", tp_size, "--device", "cpu", "--host", LOOPBACK, "--port", free_port()]
        words = [*container["command"][1:], *container["args"], *here, *self.model.flags, *flags]
        self.start(name or role, words, loopback_url(port), given)

    def start_frontend(self, *flags):
        port = free_port()
        words = ["-m", "dynamo.frontend", "--http-host", LOOPBACK, "--http-port", port, *flags]
        self.start("frontend", words, loopback_url(port))
        wait_for(self.answers, timeout=START_TIMEOUT)

    def answers(self):
        for service in self.services.values():
            service.check_running()
        workers = (each for name, each in self.services.items() if name != "frontend")
        # The frontend hears of the workers a moment after they have registered.
        is_registered = all("Successfully registered" in worker.log() for worker in workers)
        return is_registered and self.complete([5, 6, 7], 2).status_code not in (404, 503)

    def complete(self, prompt, tokens, headers=None):
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        with loopback_session() as session:
            url = f"{self.url('frontend')}/v1/completions"
            return session.post(url, json=body, headers=headers, timeout=120)

    def assert_matches_transformers(self, prompts, tokens):
        tokenizer = AutoTokenizer.from_pretrained(self.model.path)
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: self.complete(prompt, tokens), prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply.ok, reply.text
            expected = self.model.expected(prompt, tokens).tokens
            text = tokenizer.decode(expected, skip_special_tokens=True)
            assert reply.json()["choices"][0]["text"] == text

    def url(self, name):
        return self.services[name].url

    def status_of(self, name, path):
        with loopback_session() as session:
            return session.get(self.url(name) + path, timeout=10).status_code

    def tool(self, *arguments):
        command = [sys.executable, "-m", "sgl_disagg_ext.cli", *map(str, arguments)]
        options = {"env": base_environment() | TOKEN, "cwd": self.folder, "timeout": 300}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def new_graph(install, environment_of, tmp_path_factory):
    model = Models(tmp_path_factory.mktemp("models"))("llama", tokenizer=True)
    folders = [install(f"dynamo-{DYNAMO}", *PACKAGES), environment_of(ITS_SGLANG)["PYTHONPATH"]]

    def new_graph(running):
        folder = tmp_path_factory.mktemp("graph")
        shared = base_environment() | {f"DYN_{name}_HOST": LOOPBACK for name in ON_LOOPBACK}
        shared |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(folder / "discovery")}
        # The operator sets the first of these too.
        shared |= {"DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]'}
        shared |= {"DYN_CANARY_WAIT_TIME": "2", "PYTHONPATH": os.pathsep.join(folders)}
        return Graph(model, shared, folder, running)

    return new_graph


@pytest.fixture(scope="module")
def graph(new_graph):
    with ExitStack() as running:
        graph = new_graph(running)
        graph.start_worker("prefill", 1)
        # Any memory that decode withholds then makes it unhealthy.
        env = {"SGL_DISAGG_PATH": "direct", "SGL_DISAGG_WITHHOLD_LIMIT": "0.01"}
        env["SGL_DISAGG_RETRACTION_STORE_MB"] = "0.01"
        graph.start_worker("decode", 2, SHORT_OF_MEMORY, env)
        graph.start_frontend()
        yield graph


def test_a_request_gives_the_references_text(graph):
    graph.assert_matches_transformers(graph.model.prompts(40), 8)

    assert all("in place of mooncake" in graph.services[x].log() for x in ("prefill", "decode"))


def test_a_recipes_unchanged_nixl_flag_loads_this_backend(new_graph, install):
    with ExitStack() as running:
        graph = new_graph(running)
        pinned = install(f"nixl-{ITS_NIXL}", f"nixl=={ITS_NIXL}", f"nixl-cu13=={ITS_NIXL}")
        paths = os.pathsep.join([pinned, graph.environment["PYTHONPATH"]])
        env = {"SGL_DISAGG_REPLACE_NIXL": "1", "SGL_DISAGG_TRANSPORT": "", "PYTHONPATH": paths}
        for role, tp_size in (("prefill", 1), ("decode", 2)):
            graph.start_worker(role, tp_size, ["--disaggregation-transfer-backend", "nixl"], env)
        graph.start_frontend()

        graph.assert_matches_transformers(graph.model.prompts(40), 8)

        for worker in (graph.services[role] for role in ("prefill", "decode")):
            assert "transport nixl" in worker.log() and "in place of nixl" in worker.log()
        family = psutil.Process().children(recursive=True)
        loaded = {x.path for each in family for x in each.memory_maps() if "libnixl.so" in x.path}
        assert loaded and all(path.startswith(pinned) for path in loaded)


def test_a_chat_stays_on_its_decode_and_is_pulled_from_there(new_graph):
    with ExitStack() as running:
        graph, env = new_graph(running), {"SGL_DISAGG_REUSE": "1", "SGL_DISAGG_PULL_SECONDS": "30"}
        graph.start_worker("prefill", 1, ["--disable-radix-cache"], env)
        for name in ("decode", "other"):
            graph.start_worker("decode", 1, [DECODE_CACHE_FLAG], env, name)
        graph.start_frontend("--router-session-affinity-ttl-secs", 600)
        graph.assert_matches_transformers(graph.model.prompts(*[5] * 6), 2)
        tokenizer = AutoTokenizer.from_pretrained(graph.model.path)
        prefill = SimpleNamespace(metrics=lambda: Metrics.scrape(graph.url("prefill")))
        prompt, before = graph.model.prompt(60), sources(prefill)

        for turn in range(4):
            reply = graph.complete(prompt, 20, {"X-Dynamo-Session-ID": "one chat"})
            tokens = graph.model.expected(prompt, 20).tokens
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            assert reply.json()["choices"][0]["text"] == text
            prompt = [*prompt, *tokens, *graph.model.prompt(MESSAGE, turn)]

        assert (sources(prefill) - before)["computed"] <= 60 + 3 * (MESSAGE + 1)


def test_a_retracted_request_that_the_store_cannot_hold_is_recomputed(graph):
    graph.assert_matches_transformers(graph.model.prompts(*[20, 30] * 4), 40)

    scrape = Metrics.scrape(graph.url("decode"))
    assert scrape.total("sgl_disagg_retractions_total", outcome="recomputed") > 0


def test_the_tools_work_on_its_workers(graph):
    target = [graph.url("frontend")]
    target += [word for role in ("prefill", "decode") for word in (f"--{role}", graph.url(role))]

    doctor = json.loads(graph.tool("doctor", *target, "--skip-machine", "--links", "--json"))
    status = json.loads(graph.tool("status", graph.url("prefill"), "--json"))
    load = ["--requests", 4, "--input-len", 20, "--output-len", 4, "--json"]
    result = json.loads(graph.tool("loadtest", *target, *load))

    passed = {check["name"].split()[0] for check in doctor["checks"] if check["status"] == "ok"}
    assert passed >= {"Prefill", "Decode", "Topology", "Compatibility", "Request", "Links"}
    assert [instance["whole"] for instance in status["instances"]] == [True]
    assert result["counts"]["done"] == 4
    assert result["steps"][0]["transfer"]["bytes"] > 0


def test_drain_takes_a_worker_out_of_the_frontend_and_back(graph):
    assert "Drained" in graph.tool("drain", graph.url("decode"), "--notice", 1)
    wait_for(lambda: not graph.answers())

    graph.tool("drain", graph.url("decode"), "--undo")

    wait_for(graph.answers)


def test_a_rank_that_withholds_memory_fails_dynamos_check(graph):
    wait_for(lambda: graph.status_of("decode", "/health") == 200)
    children = psutil.Process(graph.services["prefill"].process.pid).children(recursive=True)
    (rank,) = (each for each in children if "sglang::scheduler" in "".join(each.cmdline()))

    rank.suspend()
    failed = graph.complete(graph.model.prompt(100), 2)

    assert not failed.ok
    wait_for(lambda: graph.status_of("decode", "/health") == 503, timeout=90)
    assert "may still write to them" in graph.services["decode"].log()
    rank.resume()
    wait_for(lambda: graph.status_of("decode", "/health") == 200, timeout=60)
