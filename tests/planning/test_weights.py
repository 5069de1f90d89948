import pytest

from sgl_disagg_ext.tools.planning.config import ModelError
from tests.planning.configs import DEEPSEEK, LLAMA, QWEN_MOE, Checkpoint, plan_for

GB, GIB = 10**9, 1 << 30
MTP = "--speculative-algorithm EAGLE"
# One layer's attention and MLP in Llama 3.1 8B, and each of its two tables.
ATTENTION, MLP, TABLE = 2 * 4096 * (4096 + 1024), 3 * 4096 * 14336, 128256 * 4096
FP8_KV = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def weights_of(checkpoint, **wishes):
    return plan_for(checkpoint, gib=4000, **wishes).weights


# From the model pages of github.com/vllm-project/recipes at 8959cf6, but for the last, which is
# from OpenAI's model card as fitmygpu.com/models/gpt-oss-120b quotes it.
@pytest.mark.parametrize(
    ("name", "line", "published"),
    [
        ("deepseek-ai--DeepSeek-V4-Pro", MTP, 865 * GB),
        ("moonshotai--Kimi-K2.5", "", 595 * GB),
        ("nvidia--GLM-5.2-NVFP4", MTP, 465 * GB),
        ("MiniMaxAI--MiniMax-M2.5", "", 220 * GB),
        ("deepseek-ai--DeepSeek-V4-Flash", MTP, 160 * GB),
        ("openai--gpt-oss-120b", "", 60.8 * GIB),
    ],
)
def test_a_count_from_the_config_is_near_the_published_size(name, line, published):
    weights = weights_of(Checkpoint(name), line=line)

    assert weights.source == "config.json"
    counted = weights.total_bytes + sum(weights.draft_parts.values())
    assert counted == pytest.approx(published, rel=0.05)


def packed(bits, **more):
    weights = {"num_bits": bits, "type": "int", "group_size": 128}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("stated", "attention", "mlp"),
    [
        ({"quant_method": "fp8"}, 1, 1),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "gate"]}, 2, 1),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 33 / 64, 33 / 64),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 1, 1),
        (packed(4, ignore=[r"re:model\.layers\.\d+\.mlp\."]), 33 / 64, 2),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]}, 2, 9 / 16),
        ({"quant_algo": "NVFP4", "ignore": ["vision_tower.layers.0*", "mtp*"]}, 9 / 16, 9 / 16),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {f"layers.{n}.ffn": {"quant_algo": "FP8"} for n in range(32)},
            },
            2,
            1,
        ),
    ],
)
@pytest.mark.parametrize("field", ["quantization_config", "compression_config"])
def test_only_the_modules_that_a_checkpoint_packs_are_smaller(field, stated, attention, mlp):
    total = weights_of(LLAMA | {field: stated}).total_bytes

    assert total == 2 * 2 * TABLE + 32 * (attention * ATTENTION + mlp * MLP)


def test_sparing_one_layer_does_not_spare_those_that_begin_alike():
    stated = {"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}

    total = weights_of(LLAMA | {"quantization_config": stated}).total_bytes

    assert total == 2 * 2 * TABLE + 33 * (ATTENTION + MLP)


@pytest.mark.parametrize(
    ("stated", "kv_dtype"),
    [
        (packed(8, kv_cache_scheme=FP8_KV), "float8_e4m3fn"),
        (packed(8, kv_cache_scheme=FP8_KV | {"dynamic": True}), "bfloat16"),
        (packed(8, kv_cache_scheme=FP8_KV | {"type": "int"}), "bfloat16"),
        ({"quant_algo": "NVFP4", "kv_cache_scheme": "FP8"}, "float8_e4m3fn"),
        ({"quant_method": "fp8", "kv_cache_quant_algo": "FP8"}, "float8_e4m3fn"),
    ],
)
def test_the_cache_is_fp8_where_sglang_reads_that(stated, kv_dtype):
    assert plan_for(LLAMA | {"quantization_config": stated}).storage.kv_dtype == kv_dtype


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (packed(4, ignore=["re:("]), "regular expression is not valid"),
        (packed(4, ignore="lm_head"), "ignore must be a list of strings"),
        (packed(4, ignore=["lm_head"] * 400_001), "limit of 400,000 entries"),
        (packed("four"), "num_bits must be a whole number"),
        ({"quant_algo": "MIXED_PRECISION"}, "give it with --weights"),
        ({"quant_algo": "FP8", "quantized_layers": {"a": 1}}, "a must be an object"),
    ],
)
def test_a_quantization_that_cannot_be_read_names_the_cause(stated, message):
    with pytest.raises(ModelError, match=f"in quantization_config.*{message}"):
        plan_for(LLAMA | {"quantization_config": stated})


@pytest.mark.parametrize(
    "pattern",
    [r"re:(.*.*.*.*)*!", r"re:(?:(?:(?:){9999}){9999}){9999}!"],
    ids=["time", "memory"],
)
def test_a_pattern_that_would_never_end_is_refused(pattern):
    with pytest.raises(ModelError, match=r"in quantization_config.*patterns take over 2 s"):
        plan_for(LLAMA | {"quantization_config": packed(4, ignore=["lm_head", pattern])})


def test_a_pattern_may_look_ahead():
    stated = packed(8, ignore=[r"re:(?!.*\.mlp\.).*_proj$"])

    total = weights_of(LLAMA | {"quantization_config": stated}).total_bytes

    assert total == 2 * 2 * TABLE + 32 * (2 * ATTENTION + 65 / 64 * MLP)


def test_more_groups_than_the_limit_are_refused():
    groups = {f"group_{n}": {"targets": [f"layers.{n}"]} for n in range(257)}
    with pytest.raises(ModelError, match="limit of 256 groups"):
        plan_for(LLAMA | {"quantization_config": packed(4) | {"config_groups": groups}})


def test_an_unknown_format_is_planned_from_its_files_and_its_draft_is_called_unknown():
    novel = DEEPSEEK | {"quantization_config": {"quant_method": "novel"}}

    plan = plan_for(novel, 8, 8, size=300 * GB, line=MTP)

    assert (plan.weights.total_bytes, plan.weights.formats[0]) == (300 * GB, "novel")
    assert "its MTP layer counts a byte a weight" in plan.unknowns[0]


def test_the_flag_packs_plain_weights_as_they_load():
    on_disk = 2 * (2 * TABLE + 32 * (ATTENTION + MLP))

    weights = weights_of(LLAMA, line="--quantization fp8", size=on_disk)

    assert weights.source == "checkpoint files"
    assert weights.total_bytes == 2 * 2 * TABLE + 32 * (ATTENTION + MLP)


def test_the_files_of_an_mtp_layer_count_only_when_it_runs():
    counted = weights_of(DEEPSEEK, line=MTP)
    target, draft = counted.total_bytes, sum(counted.draft_parts.values())

    assert draft == pytest.approx(256 * 3 * 7168 * 2048, rel=0.05)
    for size in (target + draft, target):
        assert weights_of(DEEPSEEK, size=size).total_bytes == target


@pytest.mark.parametrize(
    ("line", "more"),
    [
        # Attention's FP8 matrices that are split by head, and the table of embeddings.
        ("--attn-dp-size 16", 61 * 128 * (1536 * 192 + 512 * 256 + 128 * 7168) + 2 * 129280 * 7168),
        ("--moe-dense-tp-size 1", 3 * 3 * 7168 * 18432),
        ("--moe-a2a-backend deepep", 58 * 3 * 7168 * 2048),
        ("--ep-size 16", 0),
    ],
)
def test_a_flag_that_copies_matrices_puts_them_whole_on_each_gpu(line, more):
    plain, copied = (plan_for(DEEPSEEK, 16, 16, line=flags).decode for flags in ("", line))

    assert copied.weight_bytes - plain.weight_bytes == pytest.approx(more * 15 / 16, abs=1)


def test_redundant_experts_take_memory_and_let_more_ranks_divide_them():
    line = "--tp 48 --attn-dp-size 48 --ep 48 --moe-dense-tp-size 1 --ep-num-redundant-experts {}"

    fewer, more = (plan_for(DEEPSEEK, line=line.format(count)).decode for count in (32, 80))

    assert more.weight_bytes - fewer.weight_bytes == pytest.approx(58 * 3 * 7168 * 2048, abs=1)


def test_a_pipelines_fullest_stage_has_its_layers_and_one_table():
    prefill = plan_for(LLAMA, line="--pp-size 3").prefill

    assert prefill.weight_bytes == 2 * (TABLE + 11 * (ATTENTION + MLP))


def test_expert_parallelism_keeps_fp8_blocks_whole():
    fp8 = Checkpoint(f"{QWEN_MOE.name}-FP8")

    cut, whole = ("\n".join(plan_for(fp8, 8, 8, line=f"--ep {n}").warnings) for n in (1, 2))

    assert "splits its FP8 blocks" in cut and "splits its FP8 blocks" not in whole
