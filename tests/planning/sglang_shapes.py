"""Saves Transformers' default configs, and reports what SGLang and Transformers make of them.

A program, because importing SGLang's CPU platform changes torch for the whole process.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

from sgl_disagg_ext.tools.planning.architectures import ARCHITECTURES
from tests.e2e.harness import architectures as small

TP_SIZES = (1, 2)
# `test_against_pools.py` has the families of these, most of which Transformers lacks.
_ELSEWHERE = (
    "DeciLM",
    "DeepseekV32",
    "DeepseekV4",
    "Gemma4",
    "Inkling",
    "KimiK",
    "Llama4",
    "MiMo",
    "MiniMaxM3",
)
NAMES = [name for name in ARCHITECTURES if not name.startswith(_ELSEWHERE)]
# Where Transformers' defaults are not a working model, or would leave a rule untried.
CHANGES = {
    "Glm4MoeForCausalLM": {"head_dim": 128},
    "GlmMoeDsaForCausalLM": {"index_topk_freq": 4},
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 6},
    "Qwen3NextForCausalLM": {"full_attention_interval": 4},
    "NemotronHForCausalLM": {
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "n_groups": 1,
    },
    "GraniteMoeHybridForCausalLM": {"layer_types": ["mamba", "attention"] * 16},
    "KimiLinearForCausalLM": small.ARCHITECTURES["kimi_linear"].config,
}


def save(name, folder):
    """Returns the parameters of its language model, if Transformers can build one."""
    import torch
    import transformers

    folder.mkdir()
    model_class = getattr(transformers, name)
    config = model_class.config_class(architectures=[name], **CHANGES.get(name, {}))
    if name.startswith(("Qwen3_5", "Qwen3Next")):
        config.get_text_config().full_attention_interval = 4
    config.save_pretrained(folder)
    if not name.endswith("ForCausalLM"):
        return None
    with torch.device("meta"):
        return model_class(config).num_parameters()


def shapes(folder):
    from sglang.srt.configs import hybrid_arch, model_config
    from sglang.srt.runtime_context import get_parallel

    model = model_config.ModelConfig(str(folder))
    recurrent = hybrid_arch.mambaish_config(model)
    layers = list(range(model.num_hidden_layers))
    full = recurrent.full_attention_layer_ids if recurrent else model.full_attention_layer_ids
    found = {"dtype": str(model.dtype).removeprefix("torch."), "layers": {}, "row_bytes": {}}
    found["layers"]["kv"] = list(full or layers)
    if model.swa_attention_layer_ids:
        found["layers"]["swa"] = model.swa_attention_layer_ids
    if model_config.is_deepseek_dsa(model.hf_config):
        skips = model_config.dsa_layer_skips_topk
        found["layers"]["dsa"] = [layer for layer in layers if not skips(model.hf_config, layer)]
    for tp in TP_SIZES:
        if model.attention_arch == model_config.AttentionArch.MLA:
            values = model.kv_lora_rank + model.qk_rope_head_dim
        else:
            values = model.get_num_kv_heads(tp) * (model.head_dim + model.v_head_dim)
        row = {"kv": values * model.dtype.itemsize * len(found["layers"]["kv"])}
        if recurrent:
            with get_parallel().override(attn_tp_size=tp, enable_cp_tp_group_sharing=False):
                state = recurrent.mamba2_cache_params
            found["layers"]["mamba"], row["mamba"] = list(state.layers), state.mamba_cache_per_req
        found["row_bytes"][tp] = row
    return found


def main(directory):
    # SGLang replaces some of Transformers' config classes as it loads.
    report = {name: {"parameters": save(name, directory / name)} for name in NAMES}
    import_module("sglang.launch_server")
    for name in NAMES:
        report[name] |= shapes(directory / name)
    (directory / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
