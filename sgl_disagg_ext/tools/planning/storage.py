"""The dtypes and the page size in which SGLang will store a model's caches."""

from msgspec import Struct

from sgl_disagg_ext.tools.planning.config import Config, ModelError
from sgl_disagg_ext.tools.planning.model import Model
from sgl_disagg_ext.tools.planning.wishes import Wishes

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
_KV_DTYPES = {"bfloat16": "bfloat16", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_DSA_PAGE_SIZE = 64


class Storage(Struct, frozen=True, kw_only=True):
    """Dtypes have torch's names."""

    dtype: str
    kv_dtype: str
    # The value for --kv-cache-dtype, where SGLang's own choice could be another.
    kv_flag: str | None
    convolution_dtype: str | None
    state_dtype: str | None
    page_size: int


def checkpoint_dtype(config: Config) -> str:
    name = config.word("dtype", "torch_dtype") or "float32"
    if DTYPE_BYTES.get(name, 0) < 2:
        raise config.error(f"plan does not know the dtype {name!r:.60}")
    return name


def choose_storage(model: Model, config: Config, wishes: Wishes) -> Storage:
    dtype = wishes.dtype or _automatic_dtype(model, config)
    kv_flag = wishes.kv_cache_dtype or _automatic_kv_flag(model, config)
    page_size = wishes.page_size or (_DSA_PAGE_SIZE if model.index_layers else 1)
    if model.index_layers and (page_size != _DSA_PAGE_SIZE or kv_flag == "fp8_e5m2"):
        raise ModelError(
            f"SGLang stores DSA models in pages of {_DSA_PAGE_SIZE}, as bfloat16 or fp8_e4m3. "
            "Change --page-size or --kv-cache-dtype."
        )
    state = model.recurrent
    if state is None and (wishes.mamba_ssm_dtype or wishes.max_mamba_cache_size):
        raise ModelError(
            f"{model.architecture} has no Mamba state. "
            "Leave out --mamba-ssm-dtype and --max-mamba-cache-size."
        )
    convolution_dtype = "float32" if dtype == "float32" else "bfloat16"
    return Storage(
        dtype=dtype,
        kv_dtype=_KV_DTYPES[kv_flag] if kv_flag else dtype,
        kv_flag=kv_flag,
        convolution_dtype=convolution_dtype if state else None,
        state_dtype=(wishes.mamba_ssm_dtype or state.dtype) if state else None,
        page_size=page_size,
    )


def _automatic_dtype(model: Model, config: Config) -> str:
    if config.section("quantization_config").word("quant_method") == "mxfp4":
        return "bfloat16"
    if (saved := checkpoint_dtype(config)) != "float32":
        return saved
    return "bfloat16" if model.architecture.startswith("Gemma") else "float16"


def _automatic_kv_flag(model: Model, config: Config) -> str | None:
    quantization = config.section("quantization_config")
    bits = quantization.values.get("kv_cache_scheme")
    declared = isinstance(bits, dict) and bits.get("num_bits") == 8
    if declared or quantization.word("kv_cache_quant_algo") == "FP8":
        return "fp8_e4m3"
    # For DSA, SGLang chooses by the GPU's generation, and the two sides must agree.
    return "bfloat16" if model.index_layers else None
