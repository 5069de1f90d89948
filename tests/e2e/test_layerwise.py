"""A prefill that sends each layer while the next ones run gives the reference's tokens."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e.harness import Pair, assert_matches_transformers, drafts
from tests.e2e.harness.collector import Collector
from tests.e2e.harness.layerwise import CHUNKS, DEEP, LAYERWISE
from tests.e2e.harness.plugins import install_plugin
from tests.waiting import wait_for

matrix = pytest.mark.matrix


def early_bytes(server, **labels):
    return server.metrics().total("sgl_disagg_early_bytes_total", **labels)


def withdrawals(server):
    return server.metrics().total("sgl_disagg_early_withdrawals_total")


def assert_early_and_right(pair, model, prompts):
    """Whether a write beats the end of a tiny model's pass is a race, so it gets a few tries."""
    before = early_bytes(pair.prefill)
    answers = assert_matches_transformers(pair, model, prompts, 4)
    for seed in range(100, 110):
        if early_bytes(pair.prefill) > before:
            return answers
        assert_matches_transformers(pair, model, [model.prompt(500, seed)], 2)
    pytest.fail("no byte went early")


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tps", "flags"),
    [
        ("qwen3_5", 1, (2,), []),
        pytest.param("llama", 2, (1, 2), ["--page-size", 16], marks=matrix),
        pytest.param("qwen3_5", 2, (1, 2), ["--disaggregation-enable-kv-checksum"], marks=matrix),
        pytest.param("nemotron_h", 1, (1, 2), [], marks=matrix),
        pytest.param("gemma3", 1, (1, 2), ["--page-size", 4], marks=matrix),
        pytest.param("deepseek_v3", 1, (1, 2), [], marks=matrix),
    ],
)
def test_chunks_batches_and_cache_hits(cluster, models, family, prefill_tp, decode_tps, flags):
    model = models(family, **DEEP.get(family, {}))
    env = LAYERWISE | {"SGL_DISAGG_PATH": "direct"}
    prefill = cluster.start(model, "prefill", tp=prefill_tp, flags=flags + CHUNKS, env=env)
    # One decode packs everything. The other, at equal TP, takes the direct path.
    paths = {tp: "direct" if tp == prefill_tp else "packed" for tp in decode_tps}
    decodes = [
        cluster.start(model, "decode", tp=tp, flags=flags, env={"SGL_DISAGG_PATH": path})
        for tp, path in paths.items()
    ]
    cluster.wait(prefill, *decodes)

    for seed, decode in enumerate(decodes):
        pair, long = Pair(prefill, decode), model.prompt(300, seed + 50)
        before = withdrawals(prefill)
        assert_early_and_right(pair, model, [long])
        assert withdrawals(prefill) == before
        assert_early_and_right(pair, model, [model.prompt(n, seed) for n in (3, 30, 41, 50, 200)])
        (hit,) = assert_early_and_right(pair, model, [long + model.prompt(90, seed)])
        assert hit.prefill.meta["cached_tokens"] > 0

    assert "sent after the forward pass" not in prefill.log()


@matrix
@pytest.mark.parametrize(("family", "path"), [("llama", "direct"), ("gemma3", "packed")])
def test_pages_that_the_cache_swaps_are_sent_again(cluster, models, family, path):
    """Equal prompts in one batch each get pages, and the cache then keeps only the first's."""
    model = models(family, **DEEP.get(family, {}))
    pair = cluster.pair(model, env={"SGL_DISAGG_PATH": path}, prefill={"env": LAYERWISE})
    assert_early_and_right(pair, model, model.prompts(300))
    assert withdrawals(pair.prefill) == 0

    for seed in range(10):
        busy, twins = model.prompt(900, seed), [model.prompt(100, seed)] * 4
        assert_matches_transformers(pair, model, [busy, *twins], 2)
        if withdrawals(pair.prefill):
            return
    pytest.fail("the cache swapped no pages")


@matrix
def test_a_drafts_kv_waits_for_the_draft(cluster, models):
    model = models("qwen3_5", mtp=True)
    flags = [*drafts.MTP_FLAGS, "--disaggregation-enable-kv-checksum"]
    pair = cluster.pair(model, 1, 2, flags=flags, prefill={"env": LAYERWISE, "flags": CHUNKS})
    usual = Pair(cluster.start(model, "prefill", flags=flags + CHUNKS).wait(), pair.decode)
    prompt = model.prompt(300)

    (early,) = assert_early_and_right(pair, model, [prompt])

    # A wrong draft KV would leave the tokens right, and change only how many are accepted.
    rounds = [x.generate(model.prompt(200), 48).meta["spec_verify_ct"] for x in (pair, usual)]
    assert early.meta["spec_verify_ct"] > 0
    assert rounds[0] == rounds[1]


@matrix
def test_every_stage_of_a_pipeline_sends_early(cluster, models):
    model = models("llama", **DEEP["llama"])
    pair = cluster.pair(model, 1, 2, prefill={"env": LAYERWISE, "flags": ["--pp-size", 2, *CHUNKS]})

    assert_early_and_right(pair, model, model.prompts(5, 60, 300, 700))

    assert all(early_bytes(pair.prefill, rank=f"PP{stage} TP0") for stage in (0, 1))


@matrix
def test_the_spans_show_the_overlap_and_an_abort_in_mid_pass_frees_all(cluster, models):
    model, collector = models("llama", **DEEP["llama"]), Collector()
    try:
        pair = cluster.pair(model, prefill={"env": LAYERWISE, "flags": collector.flags})
        assert_early_and_right(pair, model, model.prompts(2000))
        (whole,) = wait_for(lambda: collector.named("kv_transfer", bytes=2000 * 8 * 256))
        wait_for(lambda: "kv_confirm" in {step.name for step in collector.inside(whole)})
        (compute,) = (step for step in collector.inside(whole) if step.name == "kv_compute")
        assert min(s.end for s in collector.inside(whole) if s.name == "kv_wire") < compute.end

        with ThreadPoolExecutor(1) as pool:
            before = early_bytes(pair.prefill)
            pending = pool.submit(pair.generate, model.prompt(4000), rid="doomed")
            wait_for(lambda: early_bytes(pair.prefill) > before)
            pair.decode.post("/abort_request", {"rid": "doomed"})
        assert pending.result().error and pending.result().prefill.error
        assert_early_and_right(pair, model, model.prompts(40, 300))
        for server in (pair.prefill, pair.decode):
            wait_for(lambda server=server: server.post("/flush_cache").ok)
    finally:
        collector.close()


@matrix
def test_a_layer_that_is_sent_one_step_too_soon_is_caught(cluster, models, tmp_path):
    install_plugin(Path(__file__).with_name("hasty_plugin.py"), tmp_path)
    model = models("llama", **DEEP["llama"])
    pair = cluster.pair(model, prefill={"env": LAYERWISE}, cwd=tmp_path)

    with pytest.raises(AssertionError, match=r"tokens \[|log-probabilities \["):
        assert_matches_transformers(pair, model, model.prompts(64))
