"""What the operator asks `plan` for."""

from dataclasses import dataclass
from typing import Literal

GIB = 1 << 30
MAX_TP = 512


@dataclass(frozen=True)
class Server:
    role: Literal["prefill", "decode"]
    tp: int = 1
    attn_dp: int = 1
    gpu_memory_gib: float = 80
    host: str = "127.0.0.1"

    @property
    def attention_tp(self) -> int:
        """The ranks that share one request's caches."""
        return self.tp // self.attn_dp


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """Fields that are also SGLang flags have their names. The three limits are decode's."""

    prefill: Server
    decode: Server
    input_len: int = 4096
    output_len: int = 512
    mem_fraction_static: float = 0.85
    staging_mb: int = 256
    weights_gib: float | None = None
    model_path: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    mamba_ssm_dtype: str | None = None
    page_size: int | None = None
    disable_hybrid_swa_memory: bool = False
    max_running_requests: int | None = None
    max_mamba_cache_size: int | None = None
    max_total_tokens: int | None = None
