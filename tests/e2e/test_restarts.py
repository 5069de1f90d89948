"""Failures that a router can retry, `sgl-disagg drain`, and SIGTERM."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sgl_disagg_ext.tools.launch.ports import free_port
from sgl_disagg_ext.tools.launch.service import loopback_session
from tests.e2e.harness import Pair, assert_matches_transformers, assert_same
from tests.e2e.test_recompute import ADMIN_FLAGS, control, loads, requests_in
from tests.waiting import wait_for

CHAT = {"model": "model", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
ROUTES = {
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 3}},
    "/v1/completions": {"model": "model", "prompt": "Hello", "max_tokens": 3},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"model": "model", "input": "Hello", "max_output_tokens": 3, "store": False},
    "/v1/messages": CHAT,
}
FLAGS = ["--served-model-name", "model", *ADMIN_FLAGS]


@pytest.fixture(scope="module")
def model(models):
    return models("llama", tokenizer=True)


@pytest.fixture(scope="module")
def pair(module_cluster, model):
    return module_cluster.pair(model, flags=FLAGS)


def drain(*arguments, keys=ADMIN_FLAGS):
    command = [sys.executable, "-m", "sgl_disagg_ext.cli", "drain", *map(str, arguments), *keys]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def listed(router):
    with loopback_session() as session:
        workers = session.get(f"{router.url}/workers", timeout=10).json()["workers"]
    return {worker["url"] for worker in workers if worker["is_healthy"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_failure_before_the_first_token_is_a_5xx(pair, path, stream):
    body = ROUTES[path] | {"stream": stream}
    nowhere = {"bootstrap_host": "127.0.0.1", "bootstrap_port": free_port(), "bootstrap_room": 7}

    failed, (served, _) = pair.decode.post(path, body | nowhere), pair.send(path, body)

    assert failed.status_code == 500
    assert served.status_code == 200
    assert ("event-stream" in served.headers["content-type"]) == stream
    if path != "/v1/messages":  # SGLang hides the cause there.
        assert "mooncake_ext unreachable" in failed.text


def test_a_half_whose_router_hangs_up_ends_at_once(pair):
    body = ROUTES["/generate"] | pair.targets()[1]

    with pytest.raises(OSError, match="timed out"):
        pair.prefill.post("/generate", body, timeout=0.5)

    wait_for(lambda: not requests_in(pair.prefill), timeout=3)


def test_drain_unlists_a_server_waits_for_its_requests_and_can_be_undone(cluster, pair, model):
    router, prompt = cluster.router([pair.prefill], [pair.decode]), model.prompt(9)
    control(pair.decode, "/slow_down", forward_sleep_time=0.25)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(router.generate, prompt, 40)
        wait_for(lambda: loads(pair.decode)["num_running_reqs"])

        impatient = drain(pair.decode.url, "--router", router.url, "--timeout", 1)
        drained = drain(pair.decode.url.replace("127.0.0.1", "localhost"), "--notice", 0)

        assert_same(answer.result(timeout=1), model.expected(prompt, 40))
    assert impatient.returncode == 1
    assert "Requests left: 1 (running 1)" in impatient.stdout
    assert (drained.returncode, "Drained" in drained.stdout) == (0, True)
    assert listed(router) == {pair.prefill.url}
    assert pair.decode.get("/health").status_code == 503
    control(pair.decode, "/slow_down", forward_sleep_time=None)
    assert drain(pair.decode.url, "--router", router.url, "--undo").returncode == 0
    assert_matches_transformers(router, model, [prompt])


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_after_sigterm_a_new_request_fails_on_both_sides_and_an_old_one_ends(
    cluster, pair, model, role
):
    leaving = cluster.start(model, role, flags=FLAGS).wait()
    pair = Pair(leaving, pair.decode) if role == "prefill" else Pair(pair.prefill, leaving)
    control(leaving, "/slow_down", forward_sleep_time=2 if role == "prefill" else 0.3)
    with ThreadPoolExecutor(1) as pool:
        old = pool.submit(pair.generate, model.prompt(9))
        time.sleep(1)

        os.kill(leaving.process.pid, signal.SIGTERM)
        wait_for(lambda: leaving.get("/health/routing").status_code == 503)
        new = pair.send("/generate", ROUTES["/generate"] | {"stream": True}, timeout=8)

    assert all(x.status_code >= 500 and "this server is draining" in x.text for x in new)
    assert_same(old.result(), model.expected(model.prompt(9)))
    wait_for(lambda: leaving.process.poll() is not None, timeout=60)


@pytest.mark.matrix
@pytest.mark.parametrize("has_another", [False, True])
def test_the_router_gets_past_a_frozen_prefill(cluster, pair, model, has_another):
    frozen = cluster.start(model, "prefill", flags=FLAGS).wait()
    router = cluster.router([frozen, pair.prefill][: 1 + has_another], [pair.decode])
    wait_for(lambda: len(listed(router)) == 2 + has_another)
    assert Pair(frozen, pair.decode).generate(model.prompt(9)).error is None
    bodies = [ROUTES["/generate"] | {"stream": True, "text": f"{n} " * 9} for n in range(6)]

    frozen.freeze()
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda body: router.send("/generate", body, 30)[0], bodies))

    assert {reply.status_code for reply in replies} == {200 if has_another else 503}
    assert all(b'"output_ids"' in reply.content for reply in replies) == has_another


@pytest.mark.matrix
def test_drain_needs_the_admin_key(cluster, model):
    keys = ["--api-key", "client", "--admin-api-key", "admin"]
    server = cluster.start(model, "decode", flags=keys).wait()

    refused = drain(server.url, keys=keys[:2])

    assert (refused.returncode, "--admin-api-key" in refused.stderr) == (1, True)
    assert server.get("/health/routing").ok
    assert drain(server.url, "--notice", 0, keys=keys).returncode == 0
