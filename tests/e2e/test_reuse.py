"""Prefill takes a chat's earlier turns from decode, for each kind of model and on each wire."""

import pytest

from tests.e2e.harness import Pair, assert_matches_transformers, assert_same, drafts
from tests.e2e.harness.chats import (
    AT_EVERY_END,
    MESSAGE,
    TOKEN,
    ask,
    assert_nothing_is_held,
    assert_shared_beginnings_are_right,
    chat,
    flush,
    outcomes,
    reusing_pair,
    sources,
)
from tests.e2e.harness.layerwise import CHUNKS, DEEP, LAYERWISE
from tests.e2e.harness.plugins import deferring_publish
from tests.e2e.test_production import CHECKSUM
from tests.e2e.test_recompute import NO_STORE
from tests.e2e.test_retraction import FORCED, retractions

pytestmark = pytest.mark.matrix

CHECKPOINTS = ["--mamba-track-interval", 64]
NO_CACHE = {"flags": ["--disable-radix-cache"]}


def pages(prefill, decode=None):
    return {
        "prefill": {"flags": ["--page-size", prefill]},
        "decode": {"flags": ["--page-size", decode or prefill]},
    }


def wire(name, **env):
    return {"env": {"SGL_DISAGG_TRANSPORT": name, **env}}


# A model, the two TP sizes, the servers' options, and what prefill may compute beyond the message.
PAIRS = {
    "llama-P1D2": ("llama", 1, 2, {}, 1),
    "llama-P3D2-unequal-pages": ("llama", 3, 2, pages(16, 4), 16),
    "mla-P2D1": ("deepseek_v3", 2, 1, pages(4) | {"flags": CHECKSUM}, 4),
    "mla-P1D2": ("deepseek_v3", 1, 2, {}, 1),
    "gemma3-P1D2": ("gemma3", 1, 2, {}, 1),
    "gemma3-P2D1-paged": ("gemma3", 2, 1, pages(4), 4),
    "gemma3-larger-pages-on-prefill": ("gemma3", 1, 1, pages(8, 2), 8),
    "gemma3-larger-pages-on-decode": ("gemma3", 1, 1, pages(1, 8), 8),
    "qwen3_5-P2D1": ("qwen3_5", 2, 1, {"flags": CHECKPOINTS}, 64),
    "qwen3_5-P1D2-no-buffer": ("qwen3_5", 1, 2, {"flags": AT_EVERY_END}, 1),
    "nemotron_h-P1D2": ("nemotron_h", 1, 2, {"flags": AT_EVERY_END}, 1),
    "gemma3-mapped": ("gemma3", 2, 1, wire("mapped"), 1),
    "qwen3_5-nixl": ("qwen3_5", 1, 2, wire("nixl", UCX_TLS="tcp") | {"flags": AT_EVERY_END}, 1),
}


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp", "options", "slack"), PAIRS.values(), ids=PAIRS
)
def test_later_turns_compute_only_their_message(
    cluster, models, family, prefill_tp, decode_tp, options, slack
):
    model = models(family, **({"num_key_value_heads": 6} if prefill_tp == 3 else {}))
    pair = reusing_pair(cluster, model, prefill_tp, decode_tp, **options)

    chat(pair, model, slack)
    assert_shared_beginnings_are_right(pair, model)


def test_a_hybrid_is_pulled_up_to_its_last_checkpoint(cluster, models):
    model = models("qwen3_5")
    pair = reusing_pair(cluster, model, 1, 2)
    history, _ = ask(pair, model, model.prompt(230), 40)

    flush(pair.prefill)
    _, whole = ask(pair, model, history + model.prompt(MESSAGE))
    flush(pair.prefill)
    _, edited = ask(pair, model, [*history[:250], 7, *history[251:], 8])

    assert whole == {"pulled": 256, "computed": 270 + MESSAGE - 256}
    assert edited == {"computed": 271}


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_with_prefills_cache_off_requests_share_nothing(cluster, models, family):
    model, flags = models(family), AT_EVERY_END if family == "qwen3_5" else []
    pair = reusing_pair(cluster, model, 2, 1, flags=flags, prefill=NO_CACHE)
    history, _ = ask(pair, model, first := model.prompt(60), 30)

    for turn in range(2):
        prompt = history + model.prompt(MESSAGE, turn)
        history, counts = ask(pair, model, prompt, 30)
        assert counts["computed"] <= MESSAGE + 1 and not counts["cached"]
    flush(pair.decode)

    assert ask(pair, model, first)[1] == {"computed": len(first)}
    assert_nothing_is_held(pair.prefill, pair.decode)


def test_a_drafts_kv_comes_too(cluster, models):
    """Another decode has no cache, so its draft has only the KV that prefill has pulled."""
    model = models("llama", num_hidden_layers=1, seed=5)
    flags = drafts.imitating_eagle_flags(model)
    pair = reusing_pair(cluster, model, 2, 1, flags=flags)
    other = cluster.start(model, "decode", flags=flags, env={"SGL_DISAGG_TOKEN": TOKEN}).wait()
    history, _ = ask(pair, model, model.prompt(40), 30)
    flush(pair.prefill)
    prompt = history + model.prompt(MESSAGE)

    _, counts = ask(pair, model, prompt, 1)
    before = sources(pair.prefill)
    (answer,) = assert_matches_transformers(Pair(pair.prefill, other), model, [prompt], 24)

    assert counts["computed"] <= MESSAGE + 2
    assert (sources(pair.prefill) - before)["cached"] >= counts["pulled"]
    assert answer.meta["spec_verify_ct"] == drafts.self_draft_rounds(model, prompt, 24)


def test_a_hybrid_with_its_own_draft_head(cluster, models):
    model = models("qwen3_5", mtp=True)
    pair = reusing_pair(cluster, model, 1, 2, flags=[*drafts.MTP_FLAGS, *CHECKPOINTS])

    chat(pair, model, 66)
    assert_shared_beginnings_are_right(pair, model)


def test_fp8_kv_equals_a_plain_server_that_keeps_its_cache(cluster, models):
    model, flags = models("llama"), ["--kv-cache-dtype", "fp8_e4m3"]
    plain, pair = cluster.start(model, flags=flags), reusing_pair(cluster, model, 1, 2, flags=flags)
    history, before = model.prompt(60), sources(pair.prefill)

    for turn in range(3):
        expected = plain.wait().generate(history, 20)
        assert_same(pair.generate(history, 20), expected, tolerance=0.05)
        history += expected.tokens + model.prompt(MESSAGE, turn)
        flush(pair.prefill)

    assert (sources(pair.prefill) - before)["computed"] == 60 + 2 * MESSAGE


def test_under_dp_attention_each_rank_lends_its_own_cache(cluster, models):
    model = models("qwen3_moe")
    pair = reusing_pair(cluster, model, 2, 4, flags=["--attn-dp-size", 2], linked=False)

    for rank in (0, 1):
        # The first of each may come before its links.
        for seed in range(2):
            prompt = model.prompt(40, (rank, seed))
            fields = {"routed_dp_rank": rank, "disagg_prefill_dp_rank": 1 - rank}
            fields["prefill"] = {"routed_dp_rank": 1 - rank}
            prompt += pair.generate(prompt, 20, **fields).tokens + model.prompt(MESSAGE)
            before = sources(pair.prefill)
            assert_same(pair.generate(prompt, **fields), model.expected(prompt))
        assert (sources(pair.prefill) - before)["computed"] == MESSAGE


@pytest.mark.parametrize("env", [FORCED, NO_STORE], ids=["offloaded", "recomputed"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_answer_that_was_retracted_is_lent_whole(cluster, models, family, env):
    model, flags = models(family), CHECKPOINTS if family == "qwen3_5" else []
    pair = reusing_pair(cluster, model, 1, 1, flags=flags, decode={"env": env})
    prompts = model.prompts(20, 30, 40, 50)

    for turn in range(3):
        answers = assert_matches_transformers(pair, model, prompts, 50)
        flush(pair.prefill)
        message = model.prompt(MESSAGE, turn)
        prompts = [[*x, *y.tokens, *message] for x, y in zip(prompts, answers, strict=True)]

    assert retractions(pair.decode, "offloaded" if env is FORCED else "recomputed") > 0
    assert outcomes(pair.prefill)["pulled"] >= 1 + 4
    assert_nothing_is_held(pair.prefill, pair.decode)


def test_beside_layerwise_sending_and_a_decode_that_names_its_pages_late(cluster, models, tmp_path):
    model = models("llama", **DEEP["llama"])
    options = {"prefill": {"env": LAYERWISE}, "decode": deferring_publish(tmp_path)}

    chat(reusing_pair(cluster, model, 1, 2, flags=CHUNKS, **options), model, 16)


def test_beside_hicache_on_both_sides(cluster, models):
    model, flags = models("llama"), ["--enable-hierarchical-cache", "--hicache-ratio", 4]
    flags += ["--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"]
    pair = reusing_pair(cluster, model, 1, 2, flags=[*flags, "--max-total-tokens", 1024])
    prompts = model.prompts(*range(200, 206))

    for turn in range(3):
        prompts = [ask(pair, model, x, 20)[0] + model.prompt(MESSAGE, turn) for x in prompts]
        prompts.reverse()

    assert outcomes(pair.prefill)["pulled"] > 2
    assert_nothing_is_held(pair.prefill, pair.decode)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_small_pools_serve_many_chats_at_once(cluster, models, family):
    """Both caches evict all the time, and pulls compete with admission."""
    flags = ["--max-total-tokens", 1024, "--chunked-prefill-size", 64, "--page-size", 4]
    flags += [*CHECKPOINTS, "--max-mamba-cache-size", 40] if family == "qwen3_5" else []
    model = models(family)
    pair = reusing_pair(cluster, model, 2, 1, flags=flags)
    prompts = model.prompts(*range(40, 120, 10))

    for turn in range(4):
        answers = assert_matches_transformers(pair, model, prompts, 30)
        message = model.prompt(MESSAGE, turn)
        prompts = [[*x, *y.tokens, *message] for x, y in zip(prompts, answers, strict=True)]
        if turn % 2:
            flush(pair.prefill)

    assert outcomes(pair.prefill)["pulled"] > 3
    assert not outcomes(pair.prefill)["failed"]
    assert_nothing_is_held(pair.prefill, pair.decode)
