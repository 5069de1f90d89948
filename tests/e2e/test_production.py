"""The set-ups of large deployments, through real servers."""

import pytest

from tests.e2e.harness import assert_matches_transformers, assert_same, drafts
from tests.waiting import wait_for

CHECKSUM = ["--disaggregation-enable-kv-checksum"]
DECODE_CACHE = ["--disaggregation-decode-enable-radix-cache"]
LENGTHS = (1, 3, 16, 17, 40, 150)


def in_matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


def bytes_moved(server):
    return server.metrics().total("sgl_disagg_bytes_total")


def bytes_of_each(pair, model, prompts, new_tokens=8):
    """Sends the prompts one after another, and checks the answers."""
    sizes = []
    for prompt in prompts:
        before = bytes_moved(pair.decode)
        assert_matches_transformers(pair, model, [prompt], new_tokens)
        sizes.append(bytes_moved(pair.decode) - before)
    return sizes


def two_turns(model, length):
    """A window or a recurrent state is cached only where a request ended."""
    prompt = model.prompt(length)
    return [prompt, prompt + model.expected(prompt, 12).tokens + model.prompt(9)]


def test_load_balanced_dp_prefill_with_token_daemon_and_alias(cluster, models):
    model = models("llama")
    daemon = cluster.daemon(token="s3cret")
    env = {"SGL_DISAGG_TOKEN": "s3cret", "SGL_DISAGG_BOOTSTRAP_URL": daemon.url}
    balanced = ["--dp-size", 2, "--load-balance-method", "round_robin"]
    pair = cluster.pair(model, 1, 2, env=env, prefill={"flags": balanced})
    prompts = model.prompts(*LENGTHS)

    # Every room is even, so a decode that derived the rank from it would wait for half of them.
    for number, prompt in enumerate(prompts):
        answer = pair.generate(prompt, bootstrap_host="localhost", bootstrap_room=2 * number + 2)
        assert_same(answer, model.expected(prompt))
    named = pair.generate(prompts[0], disagg_prefill_dp_rank=1, prefill={"routed_dp_rank": 1})

    assert_same(named, model.expected(prompts[0]))
    scrape = pair.prefill.metrics()
    assert all(scrape.total("sgl_disagg_bytes_total", rank=f"DP{dp} TP0") for dp in (0, 1))
    assert [instance["whole"] for instance in daemon.instances()] == [True]


@pytest.mark.matrix
def test_dp_attention_on_both_sides_of_a_moe(cluster, models):
    model = models("qwen3_5_moe")
    pair = cluster.pair(model, 2, 4, flags=["--attn-dp-size", 2, *CHECKSUM])

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))


@pytest.mark.matrix
def test_two_prefills_feed_two_decodes_behind_the_router(cluster, models):
    model = models("llama")
    prefills = [cluster.start(model, "prefill", tp=tp) for tp in (1, 2)]
    decodes = [cluster.start(model, "decode", tp=tp) for tp in (2, 1)]
    cluster.wait(*prefills, *decodes)
    router = cluster.router(prefills, decodes, ["--policy", "random"])

    assert_matches_transformers(router, model, model.prompts(*LENGTHS) * 8)

    # Each of decode TP 1's peers is a rank of one of the two prefills.
    assert all(bytes_moved(server) for server in prefills + decodes)
    wait_for(lambda: decodes[1].metrics().total("sgl_disagg_peers") == 3)


@pytest.mark.parametrize(
    ("family", "decode_tp", "decode_pp"),
    [in_matrix("llama", 2, 1), ("qwen3_5", 2, 1), in_matrix("llama", 2, 2)],
)
def test_pipeline_prefill(cluster, models, family, decode_tp, decode_pp):
    model = models(family)
    pair = cluster.pair(
        model,
        1,
        decode_tp,
        flags=[*CHECKSUM, "--chunked-prefill-size", 64],
        prefill={"flags": ["--pp-size", 2]},
        decode={"flags": ["--pp-size", decode_pp]},
    )

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))


@pytest.mark.parametrize("family", [in_matrix("llama"), "gemma3"])
@pytest.mark.parametrize(("prefill_page", "decode_page"), [(1, 16), in_matrix(16, 1)])
def test_unequal_page_sizes_with_decodes_prefix_cache(
    cluster, models, family, prefill_page, decode_page
):
    model = models(family)
    pair = cluster.pair(
        model,
        1,
        2,
        flags=[*CHECKSUM, "--chunked-prefill-size", 64],
        prefill={"flags": ["--page-size", prefill_page]},
        decode={"flags": ["--page-size", decode_page, *DECODE_CACHE]},
    )
    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))

    # The first turn ends in the middle of a page of 16.
    first, second = bytes_of_each(pair, model, two_turns(model, 107))

    assert second < first / 2


@pytest.mark.parametrize(("prefill_page", "decode_page"), [in_matrix(4, 16), in_matrix(16, 1)])
def test_unequal_page_sizes_with_a_window(cluster, models, prefill_page, decode_page):
    model = models("gemma3")
    pair = cluster.pair(
        model,
        prefill={"flags": ["--page-size", prefill_page]},
        decode={"flags": ["--page-size", decode_page]},
    )

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS), 24)


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [in_matrix(1, 2), (2, 1)])
def test_mla_crosses_the_wire_once_for_each_decode_rank(cluster, models, prefill_tp, decode_tp):
    model = models("deepseek_v3")
    pair = cluster.pair(model, prefill_tp, decode_tp, flags=CHECKSUM)

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))

    config, scrape = model.config, pair.prefill.metrics()
    latent = (config.kv_lora_rank + config.qk_rope_head_dim) * 4 * config.num_hidden_layers
    for rank in range(prefill_tp):
        sent = scrape.total("sgl_disagg_bytes_total", rank=f"TP{rank}")
        assert sent == sum(LENGTHS) * latent * decode_tp / prefill_tp


def test_hybrid_with_prefix_caching_and_mtp(cluster, models):
    model = models("qwen3_5", mtp=True)
    pair = cluster.pair(model, 1, 2, flags=[*drafts.MTP_FLAGS, *CHECKSUM])
    shared = model.prompt(200)
    prompts = [shared + model.prompt(20, seed) for seed in (1, 2, 3)]

    answers = [assert_matches_transformers(pair, model, [prompt], 12)[0] for prompt in prompts]

    assert answers[-1].meta["cached_tokens"] > 0
    assert answers[-1].meta["spec_verify_ct"] > 0
    assert any(part.draft for part in pair.topology().layouts[0].streams[0].parts)


@pytest.mark.matrix
def test_hybrid_with_decodes_prefix_cache(cluster, models):
    model = models("qwen3_5")
    pair = cluster.pair(model, 2, 1, flags=CHECKSUM, decode={"flags": DECODE_CACHE})

    first, second = bytes_of_each(pair, model, two_turns(model, 250), 12)

    assert second < first / 2


@pytest.mark.matrix
def test_a_draft_with_its_own_head_count_arrives_intact(cluster, models):
    model, draft = models("llama"), models("llama", num_key_value_heads=6)
    pair = cluster.pair(model, 1, 2, flags=[*drafts.eagle_flags(draft), *CHECKSUM])

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))

    parts = pair.topology().layouts[0].streams[0].parts
    assert {part.name: part.sections[0].units for part in parts} == {
        "k": 2,
        "v": 2,
        "draft_k": 6,
        "draft_v": 6,
    }


@pytest.mark.parametrize(
    "on_prefill", [in_matrix(True), in_matrix(False)], ids=["both", "decode_only"]
)
def test_eagle(cluster, models, on_prefill):
    model = models("llama")
    eagle = {"flags": drafts.eagle_flags(model)}
    pair = cluster.pair(model, 2, 1, prefill=eagle if on_prefill else {}, decode=eagle)

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))
    assert ("runs no draft model" in pair.decode.log()) != on_prefill


@pytest.mark.matrix
def test_fp8_kv_equals_a_plain_server(cluster, models):
    model, flags = models("llama"), ["--kv-cache-dtype", "fp8_e4m3", "--disable-radix-cache"]
    plain = cluster.start(model, flags=flags)
    pair = cluster.pair(model, 1, 2, flags=[*flags, *CHECKSUM])
    plain.wait()

    for prompt in model.prompts(5, 40, 150):
        assert_same(pair.generate(prompt), plain.generate(prompt), tolerance=0.05)
