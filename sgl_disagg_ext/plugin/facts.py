"""The model's true totals, which SGLang's pools and `KVArgs` do not record."""

from dataclasses import dataclass, field
from typing import Any

from sglang.srt.configs.hybrid_arch import mamba2_config, mambaish_config
from sglang.srt.configs.inkling import InklingModelConfig
from sglang.srt.runtime_context import get_exec


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    kv_heads: int
    window_kv_heads: int = 0
    draft_kv_heads: int = 0
    # SGLang's shape of the recurrent state, and for Mamba2 the groups that it pads in there.
    state_shape: Any = None
    mamba2_groups: int | None = None
    # For a state of several short convolutions: the units into which ranks split each.
    convolution_units: tuple[int, ...] = ()
    shared: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, draft: Any = None) -> "ModelFacts":
        """`model` and `draft` are SGLang's `ModelConfig`."""
        recurrent, mamba2 = mambaish_config(model), mamba2_config(model)
        shared = {
            "architecture": model.hf_config.architectures[0],
            "layer count": model.num_hidden_layers,
            "hidden size": model.hidden_size,
            "vocabulary size": model.vocab_size,
            "sliding window": model.sliding_window_size,
        }
        return cls(
            kv_heads=model.get_total_num_kv_heads(),
            window_kv_heads=model.get_swa_num_kv_heads(1),
            draft_kv_heads=0 if draft is None else draft.get_total_num_kv_heads(),
            state_shape=recurrent and recurrent.mamba2_cache_params.shape,
            mamba2_groups=getattr(mamba2, "n_groups", None)
            or getattr(mamba2, "mamba_n_groups", None),
            convolution_units=_inkling_units(recurrent),
            shared={name: str(value) for name, value in shared.items() if value is not None},
        )


def _inkling_units(config: Any) -> tuple[int, ...]:
    """Its convolutions follow K and V of the full and the window layers, then two hidden states."""
    if type(config) is not InklingModelConfig:
        return ()
    hidden = config.hidden_size if get_exec().comm.enable_scattered_sconv else 1
    full, window = config.num_key_value_heads, config.swa_num_key_value_heads
    return full, full, window, window, hidden, hidden
