"""On real servers, a request whose other half cannot come ends promptly, with the reason."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import Pair, assert_matches_transformers, assert_same
from tests.e2e.harness.client import post_generate
from tests.waiting import wait_for

AT_ONCE = 5
PATIENT = {"SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": 100_000}


@pytest.fixture(scope="module")
def pair(module_cluster, models):
    return module_cluster.pair(models("llama"), env=PATIENT)


def gauge(server, name):
    return server.metrics().total(f"sgl_disagg_{name}")


def send_halves(pair, prompt, **own_fields):
    """One request, with fields of its own for each role. Returns each role's answer."""
    routing = pair.targets()[1]
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 4}, **routing}
    with ThreadPoolExecutor(2) as pool:
        sent = {
            side.role: pool.submit(
                post_generate, side.url, body | own_fields.get(side.role, {}), AT_ONCE
            )
            for side in (pair.prefill, pair.decode)
        }
    return {role: answer.result() for role, answer in sent.items()}


SIDES = pytest.mark.parametrize(("role", "other"), [("prefill", "decode"), ("decode", "prefill")])


@SIDES
def test_an_unknown_adapter_on_one_side(pair, models, role, other):
    answers = send_halves(pair, models("llama").prompt(9), **{role: {"lora_path": "absent"}})

    assert f"{role} turned the request down" in answers[other].error
    assert "LoRA" in answers[other].error


@SIDES
def test_an_abort_that_overtakes_its_request(pair, models, role, other):
    assert getattr(pair, role).post("/abort_request", {"rid": f"early-{role}"}).ok

    answers = send_halves(pair, models("llama").prompt(9), **{role: {"rid": f"early-{role}"}})

    assert "it was aborted before it was scheduled" in answers[other].error


@SIDES
def test_a_refusal_by_an_openai_route(pair, models, role, other):
    routing = pair.targets()[1]

    refused = getattr(pair, role).post("/v1/completions", {"model": "x", "prompt": "", **routing})

    body = {"input_ids": models("llama").prompt(9), **routing}
    assert refused.status_code == 400
    assert "Prompt cannot be empty" in post_generate(getattr(pair, other).url, body, AT_ONCE).error


def test_a_repeated_rid_fails_the_repeat_and_not_the_first(pair, models):
    prompt = models("llama").prompt(9)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(pair.generate, prompt, 3000, rid="job")
        wait_for(lambda: pair.decode.metrics().total("sglang:num_running_reqs"))

        repeat = pair.generate(prompt, rid="job", timeout=AT_ONCE)

        assert "Duplicate request ID" in repeat.prefill.error
        assert not first.done()
        pair.decode.post("/abort_request", {"rid": "job"})


def test_two_requests_in_one_room_all_end(pair, models):
    model, routing = models("llama"), pair.targets()[1]
    bodies = [{"input_ids": model.prompt(9, seed), **routing} for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        answers = [
            answer
            for side in (pair.prefill, pair.decode)
            for answer in pool.map(post_generate, [side.url] * 2, bodies, [AT_ONCE] * 2)
        ]

    assert all("mooncake_ext duplicate_room" in answer.error for answer in answers)
    assert_matches_transformers(pair, model, model.prompts(9))
    wait_for(lambda: gauge(pair.prefill, "rooms") + gauge(pair.decode, "rooms") == 0)


@pytest.mark.matrix
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("orderly", [False, True], ids=["killed", "terminated"])
def test_a_restart_under_traffic_leaves_no_request_hanging(cluster, models, role, orderly):
    model = models("llama")
    pair, prompt, sent = cluster.pair(model, env=PATIENT), model.prompt(40), []
    victim = getattr(pair, role)
    assert_matches_transformers(pair, model, [prompt])

    def restart():
        time.sleep(1)
        if orderly:
            os.kill(victim.process.pid, signal.SIGTERM)
            wait_for(lambda: victim.process.poll() is not None, timeout=60)
        victim.restart()
        time.sleep(1)

    with ThreadPoolExecutor(128) as pool:
        restarting = pool.submit(restart)
        # SGLang stops only once it has no request, so an orderly stop needs pauses between them.
        while not restarting.done():
            sent.append(pool.submit(pair.generate, prompt, 4, timeout=25))
            time.sleep(0.5 if orderly else 0.1)
        restarting.result()

    answers = [request.result() for request in sent]
    halves = [half for answer in answers for half in (answer, answer.prefill)]
    assert [half.error for half in halves if "Timeout" in (half.error or "")] == []
    assert any(answer.error for answer in answers)
    for answer in (answer for answer in answers if not answer.error):
        assert_same(answer, model.expected(prompt, 4))
    assert_matches_transformers(pair, model, [prompt])
    wait_for(
        lambda: gauge(pair.decode, "slots_in_use") + gauge(pair.decode, "tokens_withheld") == 0
    )


def freeze_with_grants_out(prefill, decode, prompts, pool):
    """Decode grants early, so it is enough that prefill freezes before it has the requests."""
    assert Pair(prefill, decode).generate(prompts[0]).error is None
    prefill.freeze()
    bodies = [{"input_ids": prompt, **Pair(prefill, decode).targets()[1]} for prompt in prompts]
    for answer in pool.map(lambda body: post_generate(decode.url, body, 30), bodies):
        assert "peer_lost" in answer.error


@pytest.mark.matrix
def test_a_frozen_tp4_prefill_does_not_take_decode_from_the_router(cluster, models):
    model, env = models("llama", num_key_value_heads=4), {"SGL_DISAGG_PATH": "packed"}
    frozen, pair = cluster.start(model, "prefill", tp=4, env=env), cluster.pair(model, env=env)
    router = cluster.router([pair.prefill], [pair.decode])

    with ThreadPoolExecutor(8) as pool:
        freeze_with_grants_out(frozen.wait(), pair.decode, model.prompts(*[30] * 8), pool)

    assert 0 < gauge(pair.decode, "slots_withheld") <= gauge(pair.decode, "slots") / 2
    assert pair.decode.get("/health").ok
    assert_matches_transformers(router, model, model.prompts(5, 40))


@pytest.mark.matrix
def test_withheld_mamba_slots_starve_no_request_without_a_cause(cluster, models):
    model, env = models("qwen3_5"), {"SGL_DISAGG_PATH": "direct"}
    frozen = cluster.start(model, "prefill", env=env)
    pair = cluster.pair(model, env=env, decode={"flags": ["--max-mamba-cache-size", 2]})
    with ThreadPoolExecutor(2) as pool:
        freeze_with_grants_out(frozen.wait(), pair.decode, model.prompts(30, 31), pool)

    starved = pair.generate(model.prompt(20), timeout=20)

    assert "mooncake_ext no_slots" in starved.error
    assert "Mamba slots of 2 requests" in pair.decode.get("/health").text
    frozen.kill()
    wait_for(lambda: pair.decode.get("/health").ok)
    assert_matches_transformers(pair, model, model.prompts(20))
