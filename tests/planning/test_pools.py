import pytest

from sgl_disagg_ext.tools.planning.config import ModelError
from tests.planning.configs import (
    DEEPSEEK,
    DEEPSEEK_DSA,
    DEEPSEEK_V4,
    GEMMA,
    LLAMA,
    NEMOTRON,
    QWEN,
    plan_for,
)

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
    ("config", "tp", "line"),
    [
        (LLAMA, 1, ""),
        (GEMMA, 2, ""),
        (GEMMA, 2, "--disable-radix-cache --max-running-requests 16"),
        (GEMMA, 2, "--disaggregation-decode-enable-radix-cache"),
        (NEMOTRON, 2, ""),
        (QWEN, 4, "--speculative-algorithm NEXTN"),
        (QWEN, 4, "--disaggregation-decode-enable-radix-cache"),
        (DEEPSEEK_DSA, 16, ""),
        (DEEPSEEK, 16, "--dcp-size 4"),
        (DEEPSEEK, 16, "--enable-kv-cache-sharding"),
        (DEEPSEEK_V4, 4, "--speculative-algorithm EAGLE"),
    ],
)
def test_the_pools_fill_the_memory_and_never_exceed_it(config, tp, line):
    plan = plan_for(config, tp, tp, line=line)

    for server in (plan.prefill, plan.decode):
        pools = server.pools
        used = pools.kv_bytes + pools.window_bytes + pools.mamba_bytes + pools.other_bytes
        spare = server.static_bytes - server.weight_bytes - server.staging_bytes - used
        assert 0 <= spare < 16 << 20


@pytest.mark.parametrize(
    ("config", "wishes", "limit", "requests"),
    [
        # 23.75 GiB less a padding slot, at 61.4 MiB of state and 868 tokens of 20 KiB.
        (QWEN, {"input_len": 100}, "Mamba state", 309),
        (QWEN, {"input_len": 100_000}, "KV cache", 11),
        (QWEN, {"max_running_requests": 20}, "--max-running-requests", 20),
        (QWEN, {"max_mamba_cache_size": 5}, "--max-mamba-cache-size", 5),
        (LLAMA, {"max_running_requests": 10**30}, "KV cache", 40),
        (LLAMA, {"max_total_tokens": 10_000}, "--max-total-tokens", 2),
        # 23.75 GiB, at 1,153 window tokens of 200 KiB and 868 tokens of 20 KiB.
        (GEMMA, {"input_len": 100}, "window cache", 100),
        # At 10 MiB of state, 1,024 tokens of 3.8 KiB, and 768 window tokens of 31 KiB.
        (DEEPSEEK_V4, {"input_len": 100}, "KV cache", 654),
        (LLAMA | {"num_hidden_layers": 1}, {"input_len": 10}, "SGLang's request limit", 4096),
    ],
)
def test_the_limit_is_named(config, wishes, limit, requests):
    decode = plan_for(config, **wishes, **ROUND).decode

    assert (decode.pools.limited_by, decode.concurrency) == (limit, requests)


@pytest.mark.parametrize(("running", "cap", "slots"), [(4, None, 12), (4, 5, 5), (40, 64, 40)])
def test_decode_has_slots_for_requests_in_transfer_up_to_the_cap(running, cap, slots):
    plan = plan_for(QWEN, max_running_requests=running, max_mamba_cache_size=cap, **ROUND)

    assert plan.decode.pools.mamba_slots == flag(plan.decode, "--max-mamba-cache-size") == slots


def test_flags_count_requests_and_slots_over_all_dp_groups():
    decode = plan_for(QWEN, 4, 8, decode_dp=4, max_running_requests=400).decode

    assert (decode.pools.requests, decode.pools.mamba_slots, decode.concurrency) == (100, 100, 400)
    assert flag(decode, "--max-running-requests") == flag(decode, "--max-mamba-cache-size") == 400
    assert flag(decode, "--max-total-tokens") == decode.pools.kv_tokens


def test_decodes_radix_cache_gives_each_request_five_slots():
    line = "--disaggregation-decode-enable-radix-cache --max-mamba-cache-size 52"
    decode = plan_for(QWEN, line=line, **ROUND).decode

    assert (decode.concurrency, decode.pools.limited_by) == (10, "--max-mamba-cache-size")


def test_dcp_holds_as_many_more_requests_as_it_has_ranks():
    lengths = {"input_len": 7 * 512, "output_len": 1024}
    plain, spread = (plan_for(DEEPSEEK, 16, 16, line=f"--dcp-size {n}", **lengths) for n in (1, 4))

    assert spread.decode.pools.kv_tokens == plain.decode.pools.kv_tokens
    assert spread.decode.concurrency == 4 * plain.decode.pools.kv_tokens // 4608


def test_a_pipelines_pools_are_those_of_its_longest_stage():
    prefill = plan_for(LLAMA, line="--pp-size 3").prefill

    assert prefill.costs.token == 11 * 2 * 8 * 128 * 2


def test_copies_of_a_server_add_their_requests():
    one, three = (plan_for(LLAMA, line=f"--dp-size {n}").decode for n in (1, 3))

    assert (three.pools, three.concurrency) == (one.pools, 3 * one.concurrency)


@pytest.mark.parametrize(
    ("config", "wishes", "message"),
    [
        (DEEPSEEK, {}, "weights take about .* Raise --prefill-tp to at least 16,"),
        (DEEPSEEK_V4, {"gib": 180, "line": "--max-running-requests 4096"}, "Prefill sets aside"),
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
