"""Real servers fail no request that is only slow, and end one that reached a single server."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import Pair, assert_matches_transformers, assert_same
from tests.e2e.harness.plugins import slowed
from tests.e2e.test_faults import halves
from tests.waiting import wait_for

# Longer than SGL_DISAGG_ONE_SIDED_TIMEOUT, and than a question's delay.
SLOW_SECONDS = 14
ADMIN = ["--admin-api-key", "admin"]


def command(server, verb, **body):
    headers = {"Authorization": "Bearer admin"}
    assert server.post(f"/{verb}_generation", body, headers=headers).ok


@pytest.fixture
def background():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def test_a_pause_of_either_side_fails_only_what_never_reached_it(cluster, models, background):
    model = models("llama")
    decodes = [cluster.start(model, "decode", flags=ADMIN) for _ in range(2)]
    prefills = [cluster.start(model, "prefill", flags=ADMIN) for _ in range(2)]
    cluster.wait(*decodes, *prefills)
    paused_prefill, paused_decode = Pair(prefills[0], decodes[0]), Pair(prefills[1], decodes[1])
    running, prompt = Pair(prefills[1], decodes[0]), model.prompt(9)
    assert_matches_transformers(running, model, [prompt])

    for server in (prefills[0], decodes[1]):
        command(server, "pause", mode="in_place")
    slow = [
        background.submit(pair.generate, prompt) for pair in [paused_prefill, paused_decode] * 2
    ]
    batch = {"input_ids": [prompt] * 3, "sampling_params": {"max_new_tokens": 2}}
    _, routing = paused_prefill.targets()
    batches = [
        background.submit(server.post, "/generate", batch | routing)
        for server in (prefills[0], decodes[0])
    ]
    on_decode, on_prefill = (background.submit(halves(running, prompt)[side]) for side in (0, 1))
    time.sleep(SLOW_SECONDS)
    for server in (prefills[0], decodes[1]):
        command(server, "continue")

    for request in slow:
        assert_same(request.result(), model.expected(prompt))
    assert [len(each.result().json()) for each in batches] == [3, 3]
    assert all(each.result().ok for each in batches)
    assert "did not reach prefill within 10 s" in on_decode.result().error
    assert "did not reach decode within 10 s" in on_prefill.result().error


@pytest.mark.matrix
def test_a_pause_after_another_decode_was_stopped_fails_nothing(cluster, models, background):
    model, prompt = models("llama"), models("llama").prompt(9)
    other = cluster.start(model, "decode")
    pair = cluster.pair(model, flags=ADMIN)
    assert_matches_transformers(Pair(pair.prefill, other.wait()), model, [prompt])
    os.kill(other.process.pid, signal.SIGTERM)
    wait_for(lambda: "Lost decode" in pair.prefill.log(), timeout=60)

    command(pair.decode, "pause", mode="in_place")
    request = background.submit(pair.generate, prompt)
    time.sleep(SLOW_SECONDS)
    command(pair.decode, "continue")

    assert_same(request.result(), model.expected(prompt))


@pytest.mark.matrix
@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("place", ["tokenizer", "forward pass"])
def test_a_request_behind_a_slow_one_is_answered(
    cluster, models, background, tmp_path, side, place
):
    model = models("llama")
    pair = cluster.pair(model, **{side: slowed(tmp_path, place, SLOW_SECONDS)})
    slow, short = model.prompt(77), model.prompt(8)
    assert_matches_transformers(pair, model, [short])

    first = background.submit(pair.generate, slow)
    time.sleep(1)
    began = time.monotonic()

    assert_same(pair.generate(short), model.expected(short))
    assert time.monotonic() - began > 11
    assert_same(first.result(), model.expected(slow))


@pytest.mark.matrix
def test_a_frozen_dp_rank_of_prefill_fails_only_its_own_requests(cluster, models):
    model, prompt = models("llama"), models("llama").prompt(9)
    pair = cluster.pair(model, prefill={"flags": ["--dp-size", 2]})
    newcomer = Pair(pair.prefill, cluster.start(model, "decode").wait())

    def ask(pair, rank):
        routing = {"disagg_prefill_dp_rank": rank, "prefill": {"routed_dp_rank": rank}}
        return pair.generate(prompt, timeout=30, **routing)

    for rank in (0, 1):
        assert_same(ask(pair, rank), model.expected(prompt))
    (frozen,) = [each for each in pair.prefill.schedulers() if "DP1" in each.cmdline()[0]]
    frozen.suspend()
    try:
        # By the end, its link is lost and its lease has run out.
        for _ in range(9):
            time.sleep(2)
            assert_same(ask(pair, 0), model.expected(prompt))
        assert_same(ask(newcomer, 0), model.expected(prompt))
    finally:
        frozen.resume()
    wait_for(lambda: not ask(pair, 1).error)
