"""Real servers on each supported release of SGLang, against Transformers."""

import pytest

from tests.e2e.harness import Pair, assert_matches_transformers, assert_same
from tests.e2e.harness.chats import (
    AT_EVERY_END,
    assert_shared_beginnings_are_right,
    chat,
    reusing_pair,
)
from tests.e2e.test_recompute import ADMIN_FLAGS, control, paused_in_mid_answer
from tests.e2e.test_restarts import drain
from tests.e2e.test_retraction import SHORT_OF_MEMORY, retractions, store_is_empty
from tests.e2e.test_whole_reply import FLAGS as REPLY_FLAGS
from tests.e2e.test_whole_reply import differences, reply_to, request_of

pytestmark = pytest.mark.versions

RELEASES = ("0.5.21", "0.5.22", "0.5.23", "1.0.1")
CHUNKED = ["--chunked-prefill-size", 64, "--disaggregation-enable-kv-checksum"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def env(release, environment_of):
    return environment_of(release)


def test_a_built_in_command_serves_a_dense_model_at_p3_d2(cluster, models, release, env):
    model = models("llama", num_key_value_heads=6)
    env = env | {"SGL_DISAGG_REPLACE_MOONCAKE": 1}
    flags = [*CHUNKED, "--disaggregation-transfer-backend", "mooncake"]
    pair = cluster.pair(model, 3, 2, env=env, flags=flags)

    assert_matches_transformers(pair, model, model.prompts(1, 17, 150))

    assert pair.decode.get("/server_info").json()["version"] == release
    assert "in place of mooncake" in pair.decode.log()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_hybrid_at_unequal_tp_with_retraction(cluster, models, env, family):
    model = models(family)
    pair = cluster.pair(model, 2, 1, env=env, flags=CHUNKED, decode=SHORT_OF_MEMORY)

    assert_matches_transformers(pair, model, model.prompts(*[5, 20, 30] * 3, 150), 40)

    assert retractions(pair.decode, "offloaded") > 0
    assert store_is_empty(pair.decode)


@pytest.mark.parametrize(
    ("family", "flags", "slack"),
    [("gemma3", [], 1), ("gemma3", ["--page-size", 4], 4), ("qwen3_5", AT_EVERY_END, 1)],
    ids=["window", "paged window", "hybrid"],
)
def test_later_turns_are_pulled(cluster, models, env, family, flags, slack):
    model = models(family)

    pair = reusing_pair(cluster, model, 2, 1, env=env, flags=flags)

    chat(pair, model, slack)
    assert_shared_beginnings_are_right(pair, model)


def test_a_full_store_recomputes(cluster, models, env):
    model = models("qwen3_5")
    decode = SHORT_OF_MEMORY | {"env": {"SGL_DISAGG_RETRACTION_STORE_MB": 0}}
    pair = cluster.pair(model, 1, 2, env=env, decode=decode)

    assert_matches_transformers(pair, model, model.prompts(*[5, 20, 30] * 3), 40)

    assert retractions(pair.decode, "recomputed") > 0


def test_the_whole_reply_a_flush_in_a_pause_and_a_drain(cluster, models, env):
    model, flags = models("qwen3_moe", tokenizer=True), [*REPLY_FLAGS, *ADMIN_FLAGS]
    plain, pair = (
        cluster.start(model, env=env, flags=flags),
        cluster.pair(model, env=env, flags=flags),
    )
    for path, body in map(request_of, range(30)):
        expected = reply_to(plain.wait(), path, body)
        assert list(differences(reply_to(pair, path, body), expected)) == [], (path, body)

    with paused_in_mid_answer(pair, model.prompt(9), 30) as future:
        control(pair.decode, "/flush_cache")

    assert_same(future.result(), model.expected(model.prompt(9), 30))
    assert pair.decode.post("/sgl_disagg/drain", {}).status_code == 401
    assert drain(pair.decode.url, "--notice", 0).returncode == 0
    assert pair.send("/generate", {"text": "Hello", "stream": True})[0].status_code == 503


def test_it_pairs_with_the_installed_release_both_ways_round(cluster, models, env):
    model = models("qwen3_5")
    theirs, installed = cluster.pair(model, 1, 2, env=env), cluster.pair(model, 1, 2)

    for pair in (Pair(theirs.prefill, installed.decode), Pair(installed.prefill, theirs.decode)):
        assert_matches_transformers(pair, model, model.prompts(5, 150))
