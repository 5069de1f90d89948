"""The draft of speculative decoding: the model's own MTP layer, or an EAGLE checkpoint."""

from dataclasses import replace

from sgl_disagg_ext.tools.planning import families
from sgl_disagg_ext.tools.planning.config import Config, ModelError
from sgl_disagg_ext.tools.planning.model import Compressed, Draft, Latent, Model
from sgl_disagg_ext.tools.planning.quantization import Quantization, read_quantization
from sgl_disagg_ext.tools.planning.source import Source, find_model
from sgl_disagg_ext.tools.planning.tensors import Tensor, layer_tensors, mtp_tensors
from sgl_disagg_ext.tools.planning.weights import count_bytes
from sgl_disagg_ext.tools.planning.wishes import Speculation

# The beginnings of the architectures whose MTP is one attention layer like their own.
_WITH_MTP = (
    "DeepseekV3",
    "DeepseekV4",
    "Glm4Moe",
    "GlmMoeDsa",
    "MiMoForCausalLM",
    "NemotronH",
    "Qwen3Next",
    "Qwen3_5",
)


def mtp_of(model: Model, config: Config) -> list[Tensor]:
    """The MTP layer's matrices, if the checkpoint has one that plan knows."""
    layers = config.number("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)
    # Qwen3-Next has one, and its config does not say so.
    has_one = layers or model.architecture.startswith("Qwen3Next")
    is_known = model.architecture.startswith(_WITH_MTP)
    return list(mtp_tensors(model, config)) if has_one and is_known else []


def find_draft(
    speculation: Speculation,
    model: Model,
    config: Config,
    source: Source,
    quantization: Quantization,
    dtype: str,
) -> tuple[Draft, dict[str, int]]:
    """The draft, and the bytes of each kind of its matrices."""
    path = speculation.draft_model_path
    if path is None and speculation.algorithm == "EAGLE3":
        raise ModelError("EAGLE3 needs --speculative-draft-model-path.")
    if path is not None and path != source.model_path:
        draft = find_model(path, speculation.draft_model_revision)
        if not _is_mtp(draft.config, model):
            return _eagle(draft, model, dtype)
    if not (tensors := mtp_of(model, config)):
        raise config.error(
            f"plan knows no MTP layer in this {model.architecture}. "
            "Give an EAGLE draft with --speculative-draft-model-path"
        )
    attention = model.attention
    if isinstance(attention, Latent) and attention.index_layers:
        attention = replace(attention, index_layers=(0,))
    parts, _ = count_bytes(tensors, quantization, dtype, must_know=False)
    return Draft(attention=attention, layers=(0,)), parts


def _is_mtp(config: Config, model: Model) -> bool:
    """A checkpoint of the model's own kind, or its MTP layer saved apart."""
    name = "".join(config.items("architectures", str)[:1])
    is_same = name == model.architecture and name.startswith(_WITH_MTP)
    return is_same or name.endswith(("NextN", "MTP"))


def _eagle(source: Source, target: Model, dtype: str) -> tuple[Draft, dict[str, int]]:
    config = source.config.with_defaults({"num_key_value_heads": None})
    read = families.latent_attention if config.has("kv_lora_rank") else families.plain_attention
    draft = read("this draft", config)
    if isinstance(target.attention, Compressed) or target.index_layers or draft.index_layers:
        raise config.error(f"plan does not know this draft beside {target.architecture}")
    # A draft borrows the model's embeddings. EAGLE3 has a head of its own, and three inputs.
    hidden, words = draft.hidden_size, config.number("draft_vocab_size", default=0)
    tensors = [
        *layer_tensors(draft, config),
        Tensor(("fc",), (3 if words else 2) * hidden * hidden, "whole", False),
        Tensor(("lm_head",), words * hidden, "lm_head", False),
    ]
    parts, _ = count_bytes(tensors, read_quantization(config, source.quant_file), dtype)
    return Draft(attention=draft.attention, layers=draft.full_layers), parts
