"""Plain servers on the CPU platform give Transformers' answers, so they can judge a transfer."""

import pytest

from tests.e2e.harness import assert_matches_transformers, assert_same, drafts
from tests.e2e.harness.oracle import greedy_answer

CHUNKED = ["--chunked-prefill-size", 64]
PAGED = ["--page-size", 8, "--chunked-prefill-size", 32]
LENGTHS = (3, 20, 70, 150)


def case(family, tp, *flags, matrix=True, **config):
    name = "-".join(map(str, (family, f"tp{tp}", *flags, *config))).replace("---", "-")
    marks = [pytest.mark.matrix] if matrix else []
    return pytest.param(family, config, tp, flags, id=name, marks=marks)


@pytest.mark.parametrize(
    ("family", "config", "tp", "flags"),
    [
        case("qwen3_5", 2, *CHUNKED, matrix=False),
        case("nemotron_h", 2, *CHUNKED),
        case("gemma3", 1, *PAGED),
        case("llama", 4),
        case("llama", 3, num_key_value_heads=6),
        case("llama", 1, "--pp-size", 2),
        case("llama", 1, "--dp-size", 2),
        case("qwen3_5", 1, "--disable-radix-cache", *PAGED),
        case("qwen3_5", 1, "--pp-size", 2),
        case("qwen3_5_moe", 2, "--attn-dp-size", 2),
        case("qwen3_next", 2),
        case("nemotron_h", 1),
        case("nemotron_h", 2, n_groups=1),
        case("falcon_h1", 2),
        case("granite_hybrid", 2),
        case("kimi_linear", 2),
        case("gemma3", 2, "--page-size", 16),
        case("gpt_oss", 2, *PAGED),
        case("deepseek_v3", 2, *PAGED),
    ],
)
def test_answers_equal_transformers(cluster, models, family, config, tp, flags):
    model = models(family, **config)
    server = cluster.plain(model, tp=tp, flags=flags)
    prompts = model.prompts(*LENGTHS)
    assert_matches_transformers(server, model, prompts, 12)

    (longer,) = assert_matches_transformers(server, model, [prompts[-1] + model.prompt(9)])
    if not {"--disable-radix-cache", "--dp-size", "--attn-dp-size"} & set(flags):
        assert longer.meta["cached_tokens"] > 0


@pytest.mark.matrix
def test_mtp_with_the_prefix_cache(cluster, models):
    model = models("qwen3_5", mtp=True)
    server = cluster.plain(model, flags=drafts.MTP_FLAGS)
    prompts = model.prompts(*LENGTHS)
    assert_matches_transformers(server, model, prompts, 12)
    (longer,) = assert_matches_transformers(server, model, [prompts[-1] + model.prompt(9)])
    assert longer.meta["cached_tokens"] > 0
    assert longer.meta["spec_verify_ct"] > 0


@pytest.mark.matrix
def test_eagle(cluster, models):
    model = models("llama")
    server = cluster.plain(model, flags=drafts.eagle_flags(model))
    answers = assert_matches_transformers(server, model, model.prompts(*LENGTHS))
    assert all(answer.meta["spec_verify_ct"] > 0 for answer in answers)


@pytest.mark.matrix
def test_a_draft_is_accepted_as_often_as_transformers_predicts(cluster, models):
    model = models("llama")
    server = cluster.plain(model, flags=drafts.standalone_flags(model))
    prompts = model.prompts(70, 150, 200)
    answers = assert_matches_transformers(server, model, prompts, 24)
    for prompt, answer in zip(prompts, answers, strict=True):
        rounds = drafts.self_draft_rounds(model, prompt, 24)
        assert answer.meta["spec_verify_ct"] == rounds < 23


@pytest.mark.matrix
def test_bfloat16_with_float32_state_stays_near_transformers(cluster, models):
    model = models("qwen3_5", dtype="bfloat16", initializer_range=0.05)
    server = cluster.plain(model, flags=["--mamba-ssm-dtype", "float32", *CHUNKED])
    for prompt in model.prompts(*LENGTHS):
        # Rounding may flip a near tie, so each token is scored given the server's earlier ones.
        answer = server.generate(prompt)
        scores = [
            greedy_answer(model.network, prompt + answer.tokens[:done], 1).logprobs[0]
            for done in range(8)
        ]
        assert answer.logprobs == pytest.approx(scores, abs=0.1)


@pytest.mark.matrix
def test_fp8_kv_equals_transformers_with_rounded_keys_and_values(cluster, models):
    import copy

    import torch
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend_in_fp8(module, query, key, value, *arguments, **options):
        key, value = (x.to(torch.float8_e4m3fn).float() for x in (key, value))
        return sdpa_attention_forward(module, query, key, value, *arguments, **options)

    AttentionInterface.register("rounded", attend_in_fp8)
    model = models("llama")
    rounding = copy.deepcopy(model.network)
    rounding.set_attn_implementation("rounded")
    server = cluster.plain(model, flags=["--kv-cache-dtype", "fp8_e4m3"])
    for prompt in model.prompts(3, 20):
        assert_same(server.generate(prompt), greedy_answer(rounding, prompt, 8), tolerance=0.05)
