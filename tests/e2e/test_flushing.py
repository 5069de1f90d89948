"""A flush never hangs, and no KV of old weights meets new ones."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import assert_matches_transformers, assert_same
from tests.e2e.harness.oracle import greedy_answer
from tests.e2e.test_recompute import ADMIN_FLAGS, control, requests_in
from tests.e2e.test_retraction import SHORT_OF_MEMORY, store_is_empty
from tests.waiting import wait_for

RADIX = ["--disaggregation-decode-enable-radix-cache"]


def pause(*servers):
    for server in servers:
        control(server, "/pause_generation", mode="retract")


def update_and_resume(pair, model):
    for server in (pair.prefill, pair.decode):
        control(server, "/update_weights_from_disk", model_path=str(model.path))
        control(server, "/slow_down", forward_sleep_time=None)
    for server in (pair.prefill, pair.decode):
        control(server, "/continue_generation")


@pytest.fixture(scope="module")
def pair(module_cluster, models):
    flags = ["--chunked-prefill-size", 32, *ADMIN_FLAGS]
    return module_cluster.pair(models("llama"), 1, 2, flags=flags, decode={"flags": RADIX})


@pytest.fixture
def weights(pair, models):
    """The weights that the pair has, and others."""
    old = models("llama")
    pause(pair.prefill, pair.decode)
    update_and_resume(pair, old)
    return old, models("llama", seed=1)


def test_prompts_in_flight_get_the_new_weights_or_an_error_to_retry(pair, weights):
    old, new = weights
    cached, chunked, waiting = old.prompts(60, 300, 20)
    assert_matches_transformers(pair, old, [cached])
    control(pair.prefill, "/slow_down", forward_sleep_time=0.3)
    prompts = [chunked, waiting, [*cached, 5]]

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(pair.generate, chunked)]
        time.sleep(0.7)
        futures += [pool.submit(pair.generate, prompt) for prompt in prompts[1:]]
        time.sleep(0.7)
        pause(pair.prefill, pair.decode)
        control(pair.prefill, "/flush_cache")
        control(pair.decode, "/flush_cache?timeout=5")
        update_and_resume(pair, new)
        half_computed, untouched, on_decodes_cache = (future.result() for future in futures)

    assert_same(untouched, new.expected(waiting))
    for answer in (half_computed, on_decodes_cache):
        assert answer.status == 500
        assert "the cache was flushed" in answer.error
    assert_matches_transformers(pair, new, [*prompts, cached])


def test_kv_that_arrived_during_the_pause_is_refused_after_the_update(pair, weights):
    old, new = weights
    control(pair.prefill, "/slow_down", forward_sleep_time=1.5)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(pair.generate, old.prompt(25))
        time.sleep(0.7)
        pause(pair.decode)
        wait_for(lambda: not requests_in(pair.prefill))
        pause(pair.prefill)
        update_and_resume(pair, new)

    assert future.result().status == 500
    assert "the KV arrived before a weight update" in future.result().error


@pytest.mark.matrix
def test_kv_in_the_retraction_store_is_computed_again(cluster, models):
    old, new = models("llama"), models("llama", seed=1)
    pair, prompts = (
        cluster.pair(old, flags=ADMIN_FLAGS, decode=SHORT_OF_MEMORY),
        old.prompts(50, 51, 52),
    )
    control(pair.decode, "/slow_down", forward_sleep_time=0.03)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(pair.generate_many, prompts, 120)
        wait_for(lambda: not store_is_empty(pair.decode))
        pause(pair.decode, pair.prefill)
        was_saved = not store_is_empty(pair.decode)
        update_and_resume(pair, new)

    assert was_saved
    for prompt, answer in zip(prompts, future.result(), strict=True):
        assert answer.error is None
        last = greedy_answer(new.network, [*prompt, *answer.tokens[:-4]], 4)
        assert answer.logprobs[-4:] == pytest.approx(last.logprobs, abs=2e-3)


@pytest.mark.matrix
def test_a_pipelined_pair_is_flushed_and_serves_on(cluster, models):
    old, new = models("llama"), models("llama", seed=1)
    pair, prompts = cluster.pair(old, flags=["--pp-size", 2, *ADMIN_FLAGS]), old.prompts(40)
    assert_matches_transformers(pair, old, prompts)

    for server in (pair.decode, pair.prefill):
        control(server, "/flush_cache?timeout=10")

    assert assert_matches_transformers(pair, old, prompts)[0].meta["cached_tokens"] == 0
    pause(pair.prefill, pair.decode)
    update_and_resume(pair, new)
    assert_matches_transformers(pair, new, prompts)
