"""Retracted requests go on with the same tokens, and the Mamba pool keeps to its cap."""

import re
import threading

import pytest

from tests.e2e.deferring_plugin import DEFERRED
from tests.e2e.harness import assert_matches_transformers, assert_same, drafts
from tests.e2e.harness.plugins import deferring_publish
from tests.waiting import wait_for

FORCED = {"SGLANG_TEST_RETRACT": 1}
# Decode admits requests by an estimate of their length that is far too low.
SHORT_OF_MEMORY = {
    "flags": ["--max-total-tokens", 256, "--num-reserved-decode-tokens", 2],
}


def retractions(server, outcome):
    return server.metrics().total("sgl_disagg_retractions_total", outcome=outcome)


def store_is_empty(server):
    return server.metrics().total("sgl_disagg_retraction_store_bytes") == 0


@pytest.mark.parametrize(
    ("family", "decode"),
    [
        pytest.param("qwen3_5", {"env": FORCED}, id="forced-qwen3_5"),
        pytest.param("gemma3", {"env": FORCED}, id="forced-gemma3", marks=pytest.mark.matrix),
        pytest.param("qwen3_5", SHORT_OF_MEMORY, id="pressure-qwen3_5", marks=pytest.mark.matrix),
        pytest.param("gemma3", SHORT_OF_MEMORY, id="pressure-gemma3"),
    ],
)
def test_offload_is_lossless_under_the_overlap_scheduler(cluster, models, tmp_path, family, decode):
    model = models(family)
    pair = cluster.pair(model, decode=decode, **deferring_publish(tmp_path))

    answers = assert_matches_transformers(pair, model, model.prompts(*[5, 20, 30] * 3), 40)

    assert pair.decode.get("/server_info").json()["disable_overlap_schedule"] is False
    assert sum(answer.meta["num_retractions"] for answer in answers) > 0
    assert retractions(pair.decode, "offloaded") > 0
    assert retractions(pair.decode, "recomputed") == 0
    assert store_is_empty(pair.decode)
    assert DEFERRED in pair.decode.log()


@pytest.mark.parametrize(
    ("family", "store_mb"),
    [("qwen3_5", 0.05), pytest.param("gemma3", 0.035, marks=pytest.mark.matrix)],
)
def test_a_full_store_falls_back_to_recompute(cluster, models, tmp_path, family, store_mb):
    model = models(family)
    decode = {"env": FORCED | {"SGL_DISAGG_RETRACTION_STORE_MB": store_mb}}
    options = {"flags": ["--api-key", "secret"], **deferring_publish(tmp_path)}
    pair = cluster.pair(model, 1, 2, decode=decode, **options)
    # A request fits the store at first, and outgrows it after a few tokens.
    prompts = model.prompts(*[52] * 6)

    answers = pair.generate_many(prompts, 48, headers={"Authorization": "Bearer secret"})

    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, model.expected(prompt, 48))
    scrape = pair.decode.metrics()
    for outcome in ("offloaded", "recomputed"):
        by_rank = {
            scrape.total("sgl_disagg_retractions_total", outcome=outcome, rank=rank)
            for rank in ("TP0", "TP1")
        }
        assert len(by_rank) == 1
        assert by_rank.pop() > 0


def test_draft_kv_survives_retraction(cluster, models):
    model = models("llama", num_hidden_layers=1)
    eagle = drafts.imitating_eagle_flags(model)
    pair = cluster.pair(model, 1, 2, flags=eagle, decode={"env": FORCED})
    prompts = model.prompts(120, 130, 140, 150)

    answers = assert_matches_transformers(pair, model, prompts, 48)

    # Wrong draft KV would leave the tokens right, but take a round for each.
    assert any(answer.meta["num_retractions"] for answer in answers)
    for prompt, answer in zip(prompts, answers, strict=True):
        # SGLang starts a resumed request from a stale proposal, which may waste a round.
        allowed = drafts.self_draft_rounds(model, prompt, 48) + answer.meta["num_retractions"]
        assert answer.meta["spec_verify_ct"] <= allowed < 40


@pytest.mark.matrix
def test_an_abort_frees_the_backup(cluster, models, tmp_path):
    model = models("qwen3_5")
    flags = ["--max-total-tokens", 2048, "--num-reserved-decode-tokens", 2]
    pair = cluster.pair(model, decode={"flags": flags}, **deferring_publish(tmp_path))
    load = threading.Thread(target=pair.generate_many, args=(model.prompts(*[400] * 4), 1500))
    load.start()
    wait_for(lambda: not store_is_empty(pair.decode), timeout=120)

    pair.decode.post("/abort_request", {"abort_all": True})
    load.join()

    wait_for(lambda: store_is_empty(pair.decode))
    assert_matches_transformers(pair, model, model.prompts(20))


@pytest.mark.matrix
def test_an_explicit_backup_is_respected(cluster, models):
    model = models("qwen3_5")
    flags = ["--disaggregation-decode-retraction-backup", "none"]
    pair = cluster.pair(model, decode={"env": FORCED, "flags": flags})

    answers = pair.generate_many(model.prompts(5, 20, 30, 40), 40)

    assert 503 in {answer.status for answer in answers}
    assert retractions(pair.decode, "offloaded") == 0


@pytest.mark.matrix
def test_512_requests_share_8_mamba_slots(cluster, models):
    model = models("qwen3_5")
    pair = cluster.pair(model, decode={"flags": ["--max-mamba-cache-size", 8]})
    prompts = model.prompts(*range(4, 36)) * 16

    answers = pair.generate_many(prompts, 4, timeout=600)

    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, model.expected(prompt, 4))
    assert re.search(
        "Mamba pool: 8 slots at 1 a request, 8 running, 0 in transfer; "
        "limited by --max-mamba-cache-size",
        pair.decode.log(),
    )
