"""The architectures that `plan` knows. Any other is refused: its fields may mean something else."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sgl_disagg_ext.tools.planning import families
from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.model import Model


class Family(NamedTuple):
    read: Callable[[str, Config], Model]
    # Transformers' defaults for the fields that published configs leave out.
    defaults: Mapping[str, Any] = {}


_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}

_FAMILIES = {
    ("LlamaForCausalLM", "Phi3ForCausalLM"): Family(
        families.plain_attention, {"num_key_value_heads": None}
    ),
    (
        "Glm4MoeForCausalLM",
        "GraniteForCausalLM",
        "GraniteMoeForCausalLM",
        "MiMoForCausalLM",
        "MistralForCausalLM",
        "Mistral3ForConditionalGeneration",
        "MixtralForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen2MoeForCausalLM",
        "Qwen2VLForConditionalGeneration",
        "Qwen2_5_VLForConditionalGeneration",
        "Qwen3MoeForCausalLM",
        "Qwen3VLMoeForConditionalGeneration",
    ): Family(families.plain_attention),
    (
        "Glm4ForCausalLM",
        "MiniMaxM2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3VLForConditionalGeneration",
    ): Family(families.plain_attention, {"head_dim": 128}),
    ("Gemma2ForCausalLM",): Family(families.sliding_window, _GEMMA | {"sliding_window_pattern": 2}),
    ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"): Family(
        families.sliding_window, _GEMMA3
    ),
    ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"): Family(
        families.gemma4, _GEMMA | {"global_head_dim": 512}
    ),
    ("Llama4ForConditionalGeneration",): Family(
        families.llama4, {"head_dim": 128, "attention_chunk_size": 8192}
    ),
    ("MiMoV2FlashForCausalLM", "MiMoV2ForCausalLM"): Family(families.mimo_v2),
    ("InklingForConditionalGeneration",): Family(
        families.inkling, {"sliding_window_size": 512, "sconv_kernel_size": 4}
    ),
    ("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"): Family(
        families.minimax_m3
    ),
    ("DeciLMForCausalLM",): Family(families.nemotron_nas),
    ("DeepseekV4ForCausalLM",): Family(families.deepseek_v4),
    ("GptOssForCausalLM",): Family(
        families.sliding_window, {"head_dim": 64, "sliding_window_pattern": 2}
    ),
    (
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "DeepseekV32ForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "GlmMoeDsaForCausalLM",
        "KimiK25ForConditionalGeneration",
    ): Family(families.latent_attention, {"num_key_value_heads": None}),
    (
        "Qwen3NextForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    ): Family(families.gated_delta_net, {"head_dim": 256}),
    ("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration", "KimiK3LinearForCausalLM"): Family(
        families.kimi_linear, {"num_key_value_heads": None}
    ),
    ("NemotronHForCausalLM",): Family(families.nemotron_h, {"head_dim": 128, "mamba_d_conv": 4}),
    ("FalconH1ForCausalLM",): Family(families.falcon_h1),
    ("GraniteMoeHybridForCausalLM",): Family(families.granite_hybrid),
}
ARCHITECTURES = {name: family for names, family in _FAMILIES.items() for name in names}

# Published configs have these names, for which SGLang has no model. It has the second of each.
_NOT_IN_SGLANG = {
    "MiniMaxM3ForCausalLM": "MiniMaxM3SparseForConditionalGeneration",
    "Step3p7FlashForCausalLM": "Step3p7ForConditionalGeneration",
}


def text_config(config: Config) -> Config:
    """The language model's fields, with its architecture's defaults."""
    defaults = ARCHITECTURES[_architecture(config)].defaults
    if not config.has("text_config"):
        return config.with_defaults(defaults)
    outer = ("dtype", "torch_dtype", "compression_config", "tie_word_embeddings")
    inherited = {name: config.values[name] for name in outer if config.has(name)}
    text = config.section("text_config").with_defaults({**defaults, **inherited})
    if not config.has(name := "quantization_config"):
        return text
    return replace(text, values={**text.values, name: config.values[name]})


def read_model(config: Config) -> Model:
    name = _architecture(config)
    model = ARCHITECTURES[name].read(name, text_config(config))
    if not model.full_layers:
        raise config.error("plan does not know how SGLang sizes a model with no full attention")
    return model


def _architecture(config: Config) -> str:
    names = config.items("architectures", str)
    if not names:
        raise config.error("architectures is missing; is this a model's config.json?")
    if names[0] in _NOT_IN_SGLANG:
        raise config.error(
            f"SGLang cannot serve this config, as it has no model named {names[0]}. "
            f"Its name for this family is {_NOT_IN_SGLANG[names[0]]}."
        )
    if names[0] not in ARCHITECTURES:
        raise config.error(
            f"plan does not know the architecture {names[0]!r:.80}, and does not guess its caches. "
            "The backend may still serve it, as it measures the real buffers: start a pair and run "
            f"sgl-disagg doctor. plan knows {', '.join(sorted(ARCHITECTURES))}."
        )
    return str(names[0])
