"""What the operator asks `plan` for."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from sgl_disagg_ext.settings import MAPPED, Settings

GIB = 1 << 30
MAX_TP = 512


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """SGLang's --speculative-* flags. An EAGLE draft without a path is the model's own MTP."""

    algorithm: str = "EAGLE"
    num_steps: int = 3
    eagle_topk: int = 1
    num_draft_tokens: int = 4
    draft_model_path: str | None = None
    draft_model_revision: str | None = None
    # The length of ReplaySSM's record, if it takes the place of a state for each draft token.
    replay_len: int = 0

    @property
    def has_draft(self) -> bool:
        return self.algorithm != "NGRAM"


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """One server's own flags, by SGLang's names. One that `Wishes` has too takes its place."""

    mem_fraction_static: float | None = None
    staging_mb: int | None = None
    is_mapped: bool | None = None
    reuse: bool | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    mamba_ssm_dtype: str | None = None
    page_size: int | None = None
    disable_hybrid_swa_memory: bool | None = None
    max_running_requests: int | None = None
    max_mamba_cache_size: int | None = None
    max_total_tokens: int | None = None

    quantization: str | None = None
    attention_backend: str | None = None
    # --dsa-prefill-backend on prefill, and --dsa-decode-backend on decode.
    dsa_backend: str | None = None
    # By default, prefill has one and decode has none.
    radix_cache: bool | None = None
    mamba_radix_cache_strategy: str | None = None
    mamba_full_memory_ratio: float | None = None
    swa_full_tokens_ratio: float | None = None
    chunked_prefill_size: int | None = None
    context_length: int | None = None
    disable_overlap_schedule: bool = False
    enable_scattered_sconv: bool = False
    disaggregation_decode_extra_slots: int | None = None
    num_reserved_decode_tokens: int | None = None


@dataclass(frozen=True)
class Server:
    role: Literal["prefill", "decode"]
    tp: int = 1
    attn_dp: int = 1
    gpu_memory_gib: float = 80
    host: str = "127.0.0.1"
    pp: int = 1
    # Whole copies of the server, which SGLang's --dp-size makes without attention DP.
    dp: int = 1
    ep: int = 1
    redundant_experts: int = 0
    moe_a2a_backend: str | None = None
    # --moe-dense-tp-size 1: every GPU holds all of each dense MLP.
    whole_dense_mlps: bool = False
    dp_lm_head: bool = False
    prefill_cp: bool = False
    cp_strategy: str | None = None
    attn_cp: int = 1
    kv_sharding: bool = False
    layer_split: bool = False
    dcp: int = 1
    speculation: Speculation | None = None
    tuning: Tuning = Tuning()

    @property
    def attention_tp(self) -> int:
        """The ranks that share one request's caches."""
        return self.tp // self.attn_dp

    @property
    def head_ranks(self) -> int:
        """The ranks among which attention's heads are split. CP ranks hold the same heads."""
        return self.attention_tp // self.attn_cp

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def has_radix_cache(self) -> bool:
        chosen = self.tuning.radix_cache
        return self.role == "prefill" if chosen is None else chosen


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """Fields that are also SGLang flags have their names. The three limits are decode's."""

    prefill: Server
    decode: Server
    input_len: int = 4096
    output_len: int = 512
    mem_fraction_static: float = 0.85
    staging_mb: int = 256
    is_mapped: bool = False
    reuse: bool = False
    on_nixl: bool = False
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
    # The text of SGLang's --json-model-override-args.
    config_overrides: str | None = None
    # Flags and variables that were given, which change memory in ways that plan does not count.
    uncounted: tuple[str, ...] = ()
    # Each GPU's link, and the tokens that prefill computes in a second. They time the transfer.
    link_gbps: float | None = None
    prefill_speed: float | None = None
    # Without it, the GPUs' memory decides.
    gpus_per_node: int | None = None
    # Whether the operator's own launch lines say where each server runs.
    is_placed: bool = False

    @property
    def staging_bytes(self) -> int:
        return Settings(
            transport=MAPPED if self.is_mapped else "auto",
            staging_mb=self.staging_mb,
            reuse=self.reuse,
        ).all_staging_bytes

    def of_server(self, server: Server) -> "Wishes":
        """The same wishes, with the server's own flags in place of the shared ones."""
        own = {
            field.name: value
            for field in fields(Tuning)
            if hasattr(self, field.name)
            and (value := getattr(server.tuning, field.name)) is not None
        }
        return replace(self, **own)
