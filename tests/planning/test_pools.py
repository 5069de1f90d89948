import pytest

from sgl_disagg_ext.tools.planning.config import ModelError
from tests.planning.configs import (
    DEEPSEEK,
    DEEPSEEK_DSA,
    GEMMA,
    LLAMA,
    NEMOTRON,
    QWEN_NEXT,
    plan_for,
)

GIB = 1 << 30
# Leaves 24 GiB of each GPU at TP 1.
ROUND = {"mem_fraction_static": 0.5, "weights_gib": 16}


def flag(server, name):
    flags = server.launch.sizing_flags
    return int(flags[flags.index(name) + 1])


@pytest.mark.parametrize(("staging_mb", "tokens"), [(256, 194560), (1024, 188416)])
def test_kv_gets_what_weights_and_staging_leave(staging_mb, tokens):
    plan = plan_for(LLAMA, staging_mb=staging_mb, input_len=1000, output_len=2000, **ROUND)

    assert plan.prefill.pools.kv_tokens == plan.decode.pools.kv_tokens == tokens
    assert (plan.prefill.concurrency, plan.decode.concurrency) == (tokens // 1000, tokens // 3000)
    assert plan.decode.pools.limited_by == "KV cache"
    assert ("SGL_DISAGG_STAGING_MB=1024 " in plan.decode.launch.command) == (staging_mb == 1024)


@pytest.mark.parametrize(
    ("config", "tp"), [(LLAMA, 1), (GEMMA, 2), (NEMOTRON, 2), (QWEN_NEXT, 4), (DEEPSEEK_DSA, 16)]
)
def test_the_pools_fill_the_memory_and_never_exceed_it(config, tp):
    plan = plan_for(config, tp, tp)

    for server in (plan.prefill, plan.decode):
        pools = server.pools
        used = pools.kv_bytes + pools.window_bytes + pools.mamba_bytes
        spare = server.static_bytes - server.weight_bytes - server.staging_bytes - used
        assert 0 <= spare < 8 << 20


@pytest.mark.parametrize(
    ("config", "wishes", "limit", "requests"),
    [
        # 23.75 GiB less a padding slot, at 73.7 MiB of state and 868 tokens of 24 KiB.
        (QWEN_NEXT, {"input_len": 100}, "Mamba state", 257),
        (QWEN_NEXT, {"input_len": 100_000}, "KV cache", 9),
        (QWEN_NEXT, {"max_running_requests": 20}, "--max-running-requests", 20),
        (QWEN_NEXT, {"max_mamba_cache_size": 5}, "--max-mamba-cache-size", 5),
        (LLAMA, {"max_running_requests": 10**30}, "KV cache", 40),
        (LLAMA, {"max_total_tokens": 10_000}, "--max-total-tokens", 2),
        # 23.75 GiB, at 1,153 window tokens of 116 KiB and 868 tokens of 20 KiB.
        (GEMMA, {"input_len": 100}, "window cache", 164),
        (LLAMA | {"num_hidden_layers": 1}, {"input_len": 10}, "SGLang's request limit", 4096),
    ],
)
def test_the_limit_is_named(config, wishes, limit, requests):
    decode = plan_for(config, **wishes, **ROUND).decode

    assert (decode.pools.limited_by, decode.concurrency) == (limit, requests)


@pytest.mark.parametrize(("running", "cap", "slots"), [(4, None, 12), (4, 5, 5), (40, 64, 40)])
def test_decode_has_slots_for_requests_in_transfer_up_to_the_cap(running, cap, slots):
    plan = plan_for(QWEN_NEXT, max_running_requests=running, max_mamba_cache_size=cap, **ROUND)

    assert plan.decode.pools.mamba_slots == flag(plan.decode, "--max-mamba-cache-size") == slots


def test_flags_count_requests_and_slots_over_all_dp_groups():
    decode = plan_for(QWEN_NEXT, 4, 8, decode_dp=4, max_running_requests=400).decode

    assert (decode.pools.requests, decode.pools.mamba_slots, decode.concurrency) == (100, 100, 400)
    assert flag(decode, "--max-running-requests") == flag(decode, "--max-mamba-cache-size") == 400
    assert flag(decode, "--max-total-tokens") == decode.pools.kv_tokens


def test_attention_dp_copies_all_but_the_experts():
    together, apart = (plan_for(DEEPSEEK, 16, 16, decode_dp=dp).decode for dp in (1, 16))

    # Attention's 11.4 billion weights are FP8; the embeddings' 1.85 billion are bfloat16.
    assert 10 * GIB < apart.weight_bytes - together.weight_bytes < 14 * GIB


@pytest.mark.parametrize(
    ("config", "wishes", "message"),
    [
        (DEEPSEEK, {}, "weights take about .* Raise --prefill-tp"),
        (LLAMA, {"input_len": 1 << 20}, "Not one request fits on prefill"),
        (LLAMA, {"output_len": 1 << 20}, "Not one request fits on decode"),
        (LLAMA, {"gib": 18, "staging_mb": 1024}, "weights and staging leave 0.00 GiB"),
        (LLAMA, {"max_total_tokens": 100}, "--max-total-tokens leaves decode no room"),
        (LLAMA, {"max_mamba_cache_size": 8}, "has no Mamba state"),
    ],
)
def test_what_cannot_fit_is_refused(config, wishes, message):
    with pytest.raises(ModelError, match=message):
        plan_for(config, **wishes)
