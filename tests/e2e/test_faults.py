"""Real servers that restart, freeze, disagree or turn a request down."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.deferring_plugin import DEFERRED
from tests.e2e.harness import Pair, assert_matches_transformers, assert_same
from tests.e2e.harness.client import post_generate
from tests.e2e.harness.plugins import deferring_publish, impatient_release
from tests.waiting import wait_for

# A request that is not failed promptly runs into this, far below SGLang's 300 s.
PROMPTLY = 15
QUICK_HEARTBEAT = {
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": 2,
    "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": 2,
}


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def gauge(server, name):
    return server.metrics().total(f"sgl_disagg_{name}")


def halves(pair, prompt):
    """Two functions, which send one request to decode and to prefill."""
    urls, routing = pair.targets()
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 4}, **routing}
    return [lambda url=url, wait=PROMPTLY: post_generate(url, body, wait) for url in urls]


def test_each_server_and_the_daemon_can_restart(cluster, models):
    model, daemon = models("llama"), cluster.daemon(token="s3cret")
    env = {"SGL_DISAGG_TOKEN": "s3cret", "SGL_DISAGG_BOOTSTRAP_URL": daemon.url}
    pair = cluster.pair(model, 1, 2, env=env)
    prompts = model.prompts(5, 40)
    assert_matches_transformers(pair, model, prompts)

    daemon.stop()
    assert_matches_transformers(pair, model, prompts)
    daemon.restart()
    wait_for(lambda: [instance["whole"] for instance in daemon.instances()] == [True])

    for server in (pair.decode, pair.prefill):
        server.restart()
        assert_matches_transformers(pair, model, prompts)

    links_lost = pair.decode.log().count("Lost prefill")
    pair.prefill.kill()
    wait_for(lambda: pair.decode.log().count("Lost prefill") == links_lost + 2)
    orphan = pair.generate(prompts[0], timeout=PROMPTLY)
    assert "mooncake_ext unreachable (stage handshake, peer prefill at 127.0.0.1" in orphan.error


def test_a_frozen_prefill_fails_its_own_requests_and_no_others(cluster, models, background):
    model = models("llama")
    other = cluster.start(model, "prefill")
    frozen = cluster.pair(model, 1, 2)
    healthy, prompt = Pair(other.wait(), frozen.decode), model.prompt(40)
    for pair in (frozen, healthy):
        assert_matches_transformers(pair, model, [prompt])

    frozen.prefill.freeze()
    stuck = [background.submit(halves(frozen, prompt)[0]) for _ in range(4)]
    served = 0
    while not any(request.done() for request in stuck):
        assert_same(healthy.generate(prompt, timeout=5), model.expected(prompt))
        served += 1

    assert served > 10
    for request in stuck:
        assert "mooncake_ext peer_lost (stage transfer, peer prefill TP0" in request.result().error
    frozen.prefill.resume()
    assert_matches_transformers(frozen, model, [prompt])


def withhold_pages(cluster, model, decode):
    """Decode grants 300 tokens to a prefill that has frozen, and then idles."""
    env = {"SGL_DISAGG_PATH": "direct", "SGL_DISAGG_WITHHOLD_LIMIT": "0.01", **QUICK_HEARTBEAT}
    pair = cluster.pair(model, env=env, decode=decode)
    assert_matches_transformers(pair, model, model.prompts(5, 40))
    pair.prefill.freeze()
    assert "peer_lost" in halves(pair, model.prompt(300))[0]().error
    time.sleep(3)
    return pair, env


@pytest.mark.matrix
def test_sglangs_own_timeout_would_free_withheld_pages(cluster, models, tmp_path):
    pair, _ = withhold_pages(cluster, models("qwen3_5"), impatient_release(tmp_path, always=True))

    assert gauge(pair.decode, "tokens_withheld") == 300
    assert pair.decode.post("/flush_cache").ok


def test_withheld_pages_survive_idling_and_a_cache_flush(cluster, models, tmp_path):
    model = models("qwen3_5")
    pair, env = withhold_pages(cluster, model, impatient_release(tmp_path))
    prefill, decode, prompts = pair.prefill, pair.decode, model.prompts(5, 40)
    other = cluster.start(model, "prefill", env=env)

    assert not decode.post("/flush_cache").ok
    assert gauge(decode, "tokens_withheld") == 300
    assert "may still write to them" in decode.get("/health").text
    assert_matches_transformers(Pair(other.wait(), decode), model, prompts)
    # Past the limit, nothing more is exposed to direct writes.
    assert decode.metrics().total("sgl_disagg_bytes_total", path="packed") > 0

    prefill.resume()
    wait_for(lambda: gauge(decode, "tokens_withheld") == 0 and decode.get("/health").ok)
    wait_for(lambda: decode.post("/flush_cache").ok)
    assert_matches_transformers(pair, model, prompts)


def test_a_request_that_one_side_turns_down_ends_on_both(cluster, models, background, tmp_path):
    model, short_context = models("llama"), {"flags": ["--context-length", 64]}
    pair = cluster.pair(model, 2, 1, prefill=short_context, decode=deferring_publish(tmp_path))

    too_long = pair.generate(model.prompt(100), timeout=PROMPTLY)
    assert "prefill turned the request down" in too_long.error
    assert "context length" in too_long.error

    short = {"sampling_params": {"max_new_tokens": 1}}
    too_many = pair.generate(model.prompt(9), 100_000, timeout=PROMPTLY, prefill=short)
    assert too_many.status == 400
    assert "decode turned the request down" in too_many.prefill.error

    no_room = pair.generate(model.prompt(9), timeout=PROMPTLY, bootstrap_room=0)
    assert "bootstrap_room must be from 1" in no_room.error

    to_decode, to_prefill = halves(pair, model.prompt(9))
    aborted = background.submit(to_decode)
    wait_for(lambda: gauge(pair.decode, "rooms"))
    pair.decode.post("/abort_request", {"abort_all": True})
    assert aborted.result().error
    assert "mooncake_ext aborted" in to_prefill().error

    assert_matches_transformers(pair, model, model.prompts(5, 40))
    wait_for(lambda: gauge(pair.prefill, "rooms") + gauge(pair.decode, "rooms") == 0)
    assert DEFERRED in pair.decode.log()


def test_a_mismatched_pair_shows_both_values_and_lives_on(cluster, models):
    model = models("llama")
    strangers = {
        "prefill has float32, decode has float8_e4m3fn": cluster.start(
            model, "decode", flags=["--kv-cache-dtype", "fp8_e4m3"]
        ),
        "prefill has LlamaForCausalLM, decode has Gemma3ForCausalLM": cluster.start(
            models("gemma3"), "decode"
        ),
    }
    pair = cluster.pair(model)

    for message, decode in strangers.items():
        answer = Pair(pair.prefill, decode.wait()).generate(model.prompt(9), timeout=PROMPTLY)
        assert message in answer.error
        assert message in answer.prefill.error
        assert decode.get("/health").ok

    assert_matches_transformers(pair, model, model.prompts(9))


@pytest.mark.matrix
def test_the_built_in_backend_still_works_but_does_not_pair_with_ours(cluster, models):
    model = models("llama")
    ours, built_in = cluster.pair(model), cluster.pair(model, backend="mooncake_tcp")
    assert_matches_transformers(built_in, model, model.prompts(9))
    assert "mooncake_ext" not in built_in.decode.log()

    answer = halves(Pair(built_in.prefill, ours.decode), model.prompt(9))[0]()
    assert "the transfer backend differs: decode has mooncake_ext" in answer.error

    answer = halves(Pair(ours.prefill, built_in.decode), model.prompt(9))[0](wait=60)
    assert answer.status is not None
    assert answer.error
    assert "prefill has mooncake_ext, decode has a built-in one" in built_in.decode.log()

    assert_matches_transformers(ours, model, model.prompts(9))
