"""The harness does to servers what the tests that use it believe it does."""

import sys
import time

import pytest

from sgl_disagg_ext.tools.launch.service import LaunchError
from tests.e2e.harness import assert_matches_transformers, assert_same


@pytest.mark.matrix
def test_a_pair_can_be_routed_frozen_and_restarted(cluster, models):
    model = models("llama")
    pair = cluster.pair(model, 1, 2, backend="mooncake_tcp")
    prompts = model.prompts(5, 40)
    answers = assert_matches_transformers(pair, model, prompts)
    with pytest.raises(AssertionError, match="tokens"):
        assert_same(answers[0], model.expected(prompts[1]))
    assert pair.prefill.metrics().total("sglang:prompt_tokens_total") >= 45

    ranks = pair.prefill.schedulers() + pair.decode.schedulers()
    assert len(ranks) == 3
    before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
    time.sleep(1)
    assert sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before < 0.3, "idle ranks spin"

    pair.decode.restart()
    assert_matches_transformers(cluster.router([pair.prefill], [pair.decode]), model, prompts)

    pair.prefill.freeze()
    assert "Timeout" in pair.generate(prompts[0], timeout=1).error
    pair.prefill.resume()
    assert_matches_transformers(pair, model, prompts)


def test_a_server_that_fails_shows_its_log(cluster, models):
    with pytest.raises(LaunchError, match=r"(?s)status 2.*unrecognized arguments: --no-such"):
        cluster.plain(models("llama"), flags=["--no-such"])


@pytest.mark.matrix
def test_a_variable_read_at_import_applies_to_its_server_alone(cluster, models):
    model = models("llama")
    retracting = cluster.plain(model, env={"SGLANG_TEST_RETRACT": 1})
    ordinary = cluster.plain(model)
    assert retracting.get("/server_info").json()["disable_overlap_schedule"] is False
    for server, retracts in ((retracting, True), (ordinary, False)):
        answers = assert_matches_transformers(server, model, model.prompts(5, 9, 20, 30), 24)
        assert any(answer.meta["num_retractions"] for answer in answers) == retracts


@pytest.mark.matrix
def test_a_server_starts_as_a_user_starts_it(cluster, models):
    model = models("qwen3_5")
    server = cluster.plain(model, command=[sys.executable, "-m", "sglang.launch_server"])
    assert_matches_transformers(server, model, model.prompts(5, 40))


@pytest.mark.matrix
def test_a_hybrid_serves_a_load_test_worth_of_text_prompts(cluster, models):
    server = cluster.plain(models("qwen3_5", tokenizer=True))
    prompts = [f"{n}: " + f"Ann has {n} pens and buys 3 more. " * 6 for n in range(1319)]
    started = time.monotonic()
    answers = server.generate_many(prompts, 16, concurrency=64)
    seconds = time.monotonic() - started
    print(f"{len(prompts)} prompts in {seconds:.0f} s")
    assert [answer.error for answer in answers if len(answer.tokens) != 16] == []
    assert seconds < 600
