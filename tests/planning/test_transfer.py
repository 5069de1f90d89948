from collections import Counter

import pytest

from tests.planning.configs import (
    DEEPSEEK,
    DEEPSEEK_DSA,
    DEEPSEEK_V4,
    GEMMA,
    GPT_OSS,
    LLAMA,
    NEMOTRON,
    QWEN,
    plan_for,
)


def heads_by_route(plan, part):
    return {
        (route.prefill_rank, route.decode_rank): share.heads
        for route in plan.transfer.routes
        for share in route.shares
        if share.part == part
    }


def test_heads_are_cut_where_the_two_sides_differ():
    config = LLAMA | {"num_attention_heads": 24, "num_key_value_heads": 6, "head_dim": 128}
    plan = plan_for(config | {"intermediate_size": 6144}, 3, 2, input_len=10)

    expected = {(0, 0): (0, 1), (1, 0): (2, 2), (1, 1): (3, 3), (2, 1): (4, 5)}
    assert heads_by_route(plan, "k") == heads_by_route(plan, "v") == expected
    head = 10 * 32 * 2 * 128 * 2
    assert [route.bytes for route in plan.transfer.routes] == [2 * head, head, head, 2 * head]


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "copies"), [(1, 1, 1), (16, 2, 1), (2, 16, 2), (16, 32, 4)]
)
def test_only_decodes_replicas_add_bytes(prefill_tp, decode_tp, copies):
    plan = plan_for(LLAMA, prefill_tp, decode_tp, input_len=1000)

    assert plan.transfer.bytes_per_request == 1000 * 128 * 1024 * copies


@pytest.mark.parametrize(("decode_dp", "copies"), [(1, 16), (16, 1)])
def test_an_mla_latent_goes_to_each_rank_of_one_dp_group(decode_dp, copies):
    plan = plan_for(DEEPSEEK, 16, 16, decode_dp=decode_dp, input_len=100)

    assert plan.transfer.bytes_per_request == 100 * 61 * 576 * 2 * copies
    to_first = [route.shares[0] for route in plan.transfer.routes if route.decode_rank == 0]
    assert sum(share.layers for share in to_first) == 61


@pytest.mark.parametrize(("kv_dtype", "row"), [(None, 1152), ("fp8_e4m3", 656)])
def test_a_dsa_index_moves_in_whole_pages(kv_dtype, row):
    plan = plan_for(DEEPSEEK_DSA, 16, 16, decode_dp=16, input_len=65, kv_cache_dtype=kv_dtype)

    assert plan.transfer.bytes_by_stream == {"kv": 65 * 61 * row, "dsa": 128 * 61 * 132}


@pytest.mark.parametrize(
    ("tokens", "page_size", "window_rows"), [(100, 1, 100), (5000, 1, 1023), (5000, 64, 1032)]
)
def test_window_layers_send_their_tail(tokens, page_size, window_rows):
    plan = plan_for(GEMMA, 1, 2, input_len=tokens, page_size=page_size)

    full, window = 5 * 2 * 2 * 512 * 2, 25 * 2 * 8 * 256 * 2
    assert plan.transfer.bytes_by_stream == {"kv": tokens * full, "swa": window_rows * window}


def test_window_layers_are_whole_without_the_window_pool():
    plan = plan_for(GPT_OSS, input_len=5000, disable_hybrid_swa_memory=True)

    assert plan.transfer.bytes_by_stream == {"kv": 5000 * 24 * 2 * 8 * 64 * 2}
    assert "--disable-hybrid-swa-memory" in plan.decode.launch.sizing_flags


@pytest.mark.parametrize(("state_dtype", "size"), [(None, 4), ("bfloat16", 2)])
def test_a_delta_net_state_is_sent_once_while_kv_heads_are_replicated(state_dtype, size):
    plan = plan_for(QWEN, 4, 8, input_len=10, mamba_ssm_dtype=state_dtype)

    state = 30 * (32 * 128 * 128 * size + (2048 + 2048 + 4096) * 3 * 2)
    assert plan.transfer.bytes_by_stream == {"kv": 10 * 10 * 2 * 256 * 2 * 8, "mamba": state}
    assert heads_by_route(plan, "temporal")[3, 7] == (28, 31)


@pytest.mark.parametrize(("groups", "groups_sent"), [(8, 8), (1, 4)])
def test_a_single_mamba2_group_goes_to_every_rank(groups, groups_sent):
    plan = plan_for(NEMOTRON | {"n_groups": groups}, 2, 4)

    convolution = (64 * 64 + 2 * groups_sent * 128) * 3 * 2
    assert plan.transfer.bytes_by_stream["mamba"] == 23 * (64 * 64 * 128 * 4 + convolution)


@pytest.mark.parametrize(("tokens", "size"), [(1024, 0), (1025, 20 * 128 * 2 * 512 * 4)])
def test_deepseek_v4_sends_a_state_only_for_tokens_that_are_not_yet_compressed(tokens, size):
    plan = plan_for(DEEPSEEK_V4, gib=200, input_len=tokens)

    assert plan.transfer.bytes_by_stream["c128_state"] == size


def sent_by_rank(plan, side):
    sizes = Counter()
    for route in plan.transfer.routes:
        sizes[getattr(route, f"{side}_rank")] += route.bytes
    return [sizes[rank] for rank in sorted(sizes)]


def test_dcp_ranks_take_turns_to_receive_a_token():
    plan = plan_for(DEEPSEEK, 1, 4, line="--dcp-size 4", input_len=10, weights_gib=1)

    assert sent_by_rank(plan, "decode") == [tokens * 61 * 1152 for tokens in (3, 3, 2, 2)]


def test_sharded_ranks_take_turns_to_send_a_page():
    line = "--enable-kv-cache-sharding --page-size 64"
    plan = plan_for(DEEPSEEK, 2, 1, line=line, input_len=150, weights_gib=1)

    assert sent_by_rank(plan, "prefill") == [tokens * 61 * 1152 for tokens in (86, 64)]


def test_a_pipelines_last_stages_have_its_spare_layers_and_its_draft():
    lines = "--disaggregation-mode prefill --pp-size 2 {0} -- --disaggregation-mode decode {0}"
    line = lines.format("--speculative-algorithm EAGLE")
    plan = plan_for(DEEPSEEK, line=line, input_len=1, weights_gib=1)

    assert sent_by_rank(plan, "prefill") == [30 * 1152, 32 * 1152]


def test_the_ranks_of_a_layer_split_each_send_their_layers():
    line = "--enable-prefill-cp --enable-dsa-cache-layer-split"
    plan = plan_for(DEEPSEEK_DSA, 2, 1, line=line, input_len=64, weights_gib=1)

    assert sent_by_rank(plan, "prefill") == [layers * 64 * (1152 + 132) for layers in (31, 30)]


def test_cp_ranks_hold_the_same_heads_and_share_out_the_sending():
    plan = plan_for(LLAMA, 4, 2, line="--enable-prefill-cp --attn-cp-size 2", input_len=1)

    assert heads_by_route(plan, "k") == {
        (0, 0): (0, 3),
        (1, 0): (0, 3),
        (2, 1): (4, 7),
        (3, 1): (4, 7),
    }
    assert sent_by_rank(plan, "prefill") == [16 * 2 * 4 * 128 * 2] * 4
