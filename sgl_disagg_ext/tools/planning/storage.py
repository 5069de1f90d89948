"""The dtypes and the page size in which SGLang will store a model's caches."""

from msgspec import Struct

from sgl_disagg_ext.tools.planning.config import Config, ModelError
from sgl_disagg_ext.tools.planning.model import Compressed, Heads, Latent, Model
from sgl_disagg_ext.tools.planning.quantization import Quantization, read_quantization
from sgl_disagg_ext.tools.planning.wishes import Tuning, Wishes

# An element of the last holds two values.
FP4 = "float4_e2m1fn_x2"
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DTYPE_BYTES |= {"float8_e4m3fn": 1, "float8_e5m2": 1, FP4: 1}
# By the value of --kv-cache-dtype: the dtype, and how many values share a scale of one byte.
_KV_DTYPES = {
    "bfloat16": ("bfloat16", 0),
    "fp8_e4m3": ("float8_e4m3fn", 0),
    "fp8_e5m2": ("float8_e5m2", 0),
    "mxfp8": ("float8_e4m3fn", 32),
    **dict.fromkeys(("nvfp4", "fp4_mx_block16", "fp4_e4m3_block16"), (FP4, 16)),
}
_DSA_PAGE_SIZE, _COMPRESSED_PAGE_SIZE, _MINIMAX_PAGE_SIZE = 64, 256, 128
# The page sizes that an attention backend takes. SGLang changes any other to 64.
_PAGE_SIZES = {
    "flashmla": (64,),
    "trtllm_mla": (32, 64),
    "cutedsl_mla": (32, 64),
    "trtllm_mha": (16, 32, 64, 128),
}
_DSA_BACKENDS_WITHOUT_SCALES = ("trtllm", "prims_ts")


class Storage(Struct, frozen=True, kw_only=True):
    """Dtypes have torch's names."""

    dtype: str
    kv_dtype: str
    # The value for --kv-cache-dtype, where SGLang's own choice could be another.
    kv_flag: str | None
    convolution_dtype: str | None
    state_dtype: str | None
    page_size: int
    # With FP4 and MXFP8, this many values share a scale.
    kv_scale_block: int = 0
    # Whether a DSA model's FP8 rows have scales, and keep their rotary part in bfloat16.
    dsa_scales: bool = True
    # Whether Inkling's convolutions of hidden states are split between the ranks.
    scattered_convolutions: bool = False


def checkpoint_dtype(config: Config) -> str:
    name = config.word("dtype", "torch_dtype") or "float32"
    if DTYPE_BYTES.get(name, 0) < 2:
        raise config.error(f"plan does not know the dtype {name!r:.60}")
    return name


def choose_storage(
    model: Model,
    config: Config,
    wishes: Wishes,
    quantization: Quantization | None = None,
    tuning: Tuning | None = None,
) -> Storage:
    quantization, tuning = quantization or read_quantization(config), tuning or Tuning()
    dtype = wishes.dtype or _automatic_dtype(model, config)
    kv_flag = wishes.kv_cache_dtype or _automatic_kv_flag(model, quantization)
    if kv_flag and kv_flag not in _KV_DTYPES:
        raise ModelError(
            f"plan does not know --kv-cache-dtype {kv_flag}. It knows {', '.join(_KV_DTYPES)}."
        )
    kv_dtype, scale_block = _KV_DTYPES[kv_flag] if kv_flag else (dtype, 0)
    page_size = _page_size(model, wishes.page_size, kv_flag, tuning.attention_backend)
    if scale_block:
        _check_scales(model, str(kv_flag), scale_block)
    if not model.has_state and (wishes.mamba_ssm_dtype or wishes.max_mamba_cache_size):
        raise ModelError(
            f"{model.architecture} has no Mamba state. "
            "Leave out --mamba-ssm-dtype and --max-mamba-cache-size."
        )
    state = model.recurrent
    convolution_dtype = "float32" if dtype == "float32" and state else "bfloat16"
    return Storage(
        dtype=dtype,
        kv_dtype=kv_dtype,
        kv_flag=kv_flag,
        convolution_dtype=convolution_dtype if model.has_state else None,
        state_dtype=(wishes.mamba_ssm_dtype or state.dtype) if state else None,
        page_size=page_size,
        kv_scale_block=scale_block,
        dsa_scales=tuning.dsa_backend not in _DSA_BACKENDS_WITHOUT_SCALES,
        scattered_convolutions=tuning.enable_scattered_sconv,
    )


def _automatic_dtype(model: Model, config: Config) -> str:
    if config.section("quantization_config").word("quant_method") == "mxfp4":
        return "bfloat16"
    if (saved := checkpoint_dtype(config)) != "float32":
        return saved
    return "bfloat16" if model.architecture.startswith("Gemma") else "float16"


def _automatic_kv_flag(model: Model, quantization: Quantization) -> str | None:
    if quantization.fp8_kv or isinstance(model.attention, Compressed):
        return "fp8_e4m3"
    # For DSA, SGLang chooses by the GPU's generation, and the two sides must agree.
    return "bfloat16" if model.index_layers else None


def _page_size(model: Model, asked: int | None, kv_flag: str | None, backend: str | None) -> int:
    is_compressed = isinstance(model.attention, Compressed)
    if is_compressed or model.index_layers:
        name = "DeepSeek-V4" if is_compressed else "DSA models"
        size = _COMPRESSED_PAGE_SIZE if is_compressed else _DSA_PAGE_SIZE
        if asked not in (None, size) or kv_flag not in ("bfloat16", "fp8_e4m3"):
            raise ModelError(
                f"SGLang stores {name} in pages of {size}, as bfloat16 or fp8_e4m3. "
                "Change --page-size or --kv-cache-dtype."
            )
        return size
    size = asked or (_MINIMAX_PAGE_SIZE if model.attention.index_layers else 1)
    return size if size in _PAGE_SIZES.get(backend or "", (size,)) else 64


def _check_scales(model: Model, kv_flag: str, block: int) -> None:
    attention, is_fp4 = model.attention, kv_flag != "mxfp8"
    if isinstance(attention, Latent):
        is_known = is_fp4 and not model.has_state
        widths = [attention.rank + attention.rope_dim]
    else:
        is_known = not attention.index_layers and not (is_fp4 and model.window_layers)
        both = [each for each in (attention, model.window_attention) if isinstance(each, Heads)]
        widths = [width for each in both for width in (each.head_dim, each.value_dim)]
    if not is_known or any(width % block for width in widths):
        raise ModelError(
            f"plan does not know how SGLang stores {model.architecture} "
            f"with --kv-cache-dtype {kv_flag}."
        )
