"""The commands that start a planned pair. Their flags pin every pool to the planned size."""

import shlex

from msgspec import Struct

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import bare_host, join_address
from sgl_disagg_ext.settings import MAPPED, default_staging_mb
from sgl_disagg_ext.tools.planning.costs import DEFAULT_CHUNK_TOKENS
from sgl_disagg_ext.tools.planning.pools import Pools
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.storage import Storage
from sgl_disagg_ext.tools.planning.wishes import GIB, Server, Wishes

GPUS_PER_NODE = 8
_PORTS = {"prefill": 30000, "decode": 30001}
_BOOTSTRAP_PORT = 8998
_ROUTER_PORT = 8000

Flags = dict[str, object]


class Launch(Struct, frozen=True):
    environment: dict[str, str]
    # Those that decide the plan's figures, without the model, the role and the addresses.
    sizing_flags: list[str]
    command: str
    # Those of the sizing flags that pin the pools, to add to a launch line of one's own.
    pool_flags: list[str] = []


def server_launch(
    server: Server, wishes: Wishes, source: Source, storage: Storage, pools: Pools
) -> Launch:
    environment = {}
    # The default depends on the GPU and on the transport, which the plan does not know.
    defaults = {default_staging_mb(0), default_staging_mb(int(server.gpu_memory_gib * GIB))}
    if not wishes.staging_mb:
        environment["SGL_DISAGG_TRANSPORT"] = MAPPED
    elif defaults != {wishes.staging_mb}:
        environment["SGL_DISAGG_STAGING_MB"] = str(wishes.staging_mb)
    if storage.convolution_dtype == "float32":
        environment["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    is_decode = server.role == "decode"
    pinning = _pinning_flags(server, wishes, storage, pools)
    sizing = _parallelism_flags(server) | _speculation_flags(server) | _tuning_flags(server, wishes)
    sizing |= pinning
    beside_prefill = is_decode and wishes.prefill.host == server.host
    place: Flags = {
        "--model-path": wishes.model_path or source.model_path,
        "--revision": source.revision,
        "--host": bare_host(server.host),
        "--port": _PORTS[server.role],
        "--base-gpu-id": beside_prefill and fits_one_node(wishes) and wishes.prefill.gpus,
        "--disaggregation-mode": server.role,
        "--disaggregation-transfer-backend": BACKEND_NAME,
    }
    assignments = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    command = shlex.join(["sglang", "serve", *_words(place | sizing)])
    return Launch(environment, _words(sizing), " ".join([*assignments, command]), _words(pinning))


def _parallelism_flags(server: Server) -> Flags:
    sizes = {
        "--attn-dp-size": server.attn_dp,
        "--pp-size": server.pp,
        "--dp-size": server.dp,
        "--ep-size": server.ep,
        "--attn-cp-size": server.attn_cp,
        "--dcp-size": server.dcp,
    }
    return {
        "--tp-size": server.tp,
        **{flag: size for flag, size in sizes.items() if size > 1},
        "--ep-num-redundant-experts": server.redundant_experts,
        "--moe-a2a-backend": server.moe_a2a_backend,
        "--moe-dense-tp-size": int(server.whole_dense_mlps),
        "--enable-dp-lm-head": server.dp_lm_head,
        "--enable-prefill-cp": server.prefill_cp,
        "--cp-strategy": server.cp_strategy,
        "--enable-kv-cache-sharding": server.kv_sharding,
        "--enable-dsa-cache-layer-split": server.layer_split,
    }


def _speculation_flags(server: Server) -> Flags:
    if (wanted := server.speculation) is None:
        return {}
    return {
        "--speculative-algorithm": wanted.algorithm,
        "--speculative-num-steps": wanted.has_draft and wanted.num_steps,
        "--speculative-eagle-topk": wanted.has_draft and wanted.eagle_topk,
        "--speculative-num-draft-tokens": wanted.num_draft_tokens,
        "--speculative-draft-model-path": wanted.draft_model_path,
        "--speculative-draft-model-revision": wanted.draft_model_revision,
        "--enable-linear-replayssm-spec": wanted.replay_len > 0,
        "--linear-replayssm-cache-len": wanted.replay_len,
    }


def _tuning_flags(server: Server, wishes: Wishes) -> Flags:
    own, is_decode = server.tuning, server.role == "decode"
    # Zero is a value of these two.
    counts = {
        "--disaggregation-decode-extra-slots": own.disaggregation_decode_extra_slots,
        "--num-reserved-decode-tokens": own.num_reserved_decode_tokens,
    }
    return {
        "--json-model-override-args": wishes.config_overrides,
        "--quantization": own.quantization,
        "--dtype": wishes.dtype,
        "--mamba-ssm-dtype": wishes.mamba_ssm_dtype,
        "--attention-backend": own.attention_backend,
        "--context-length": own.context_length,
        "--disable-hybrid-swa-memory": wishes.disable_hybrid_swa_memory,
        "--disable-radix-cache": not is_decode and not server.has_radix_cache,
        "--disaggregation-decode-enable-radix-cache": is_decode and server.has_radix_cache,
        "--mamba-radix-cache-strategy": own.mamba_radix_cache_strategy,
        "--disable-overlap-schedule": own.disable_overlap_schedule,
        "--enable-scattered-sconv": own.enable_scattered_sconv,
        "--chunked-prefill-size": own.chunked_prefill_size,
        **{flag: str(count) for flag, count in counts.items() if is_decode and count is not None},
    }


def _pinning_flags(server: Server, wishes: Wishes, storage: Storage, pools: Pools) -> Flags:
    own, is_decode = server.tuning, server.role == "decode"
    running = pools.requests * server.attn_dp if is_decode else own.max_running_requests
    flags: Flags = {
        "--kv-cache-dtype": storage.kv_flag,
        f"--dsa-{server.role}-backend": own.dsa_backend,
        "--page-size": storage.page_size if storage.page_size > 1 else wishes.page_size,
        "--mem-fraction-static": wishes.mem_fraction_static,
        "--swa-full-tokens-ratio": pools.window_ratio,
        "--max-total-tokens": pools.kv_tokens,
        # SGLang divides these two, unlike the one above, among the DP groups.
        "--max-mamba-cache-size": pools.mamba_slots * server.attn_dp,
        "--max-running-requests": running,
    }
    if not is_decode and pools.window_tokens and not pools.window_ratio:
        # This window pool has room for two chunks, whose default size depends on the GPU.
        flags["--chunked-prefill-size"] = own.chunked_prefill_size or DEFAULT_CHUNK_TOKENS
    return flags


def router_command(wishes: Wishes) -> str:
    prefill, decode = (
        f"http://{join_address(server.host, _PORTS[server.role])}"
        for server in (wishes.prefill, wishes.decode)
    )
    router = ["smg", "launch", "--pd-disaggregation"]
    workers = ["--prefill", prefill, str(_BOOTSTRAP_PORT), "--decode", decode]
    return shlex.join([*router, *workers, "--host", "127.0.0.1", "--port", str(_ROUTER_PORT)])


def fits_one_node(wishes: Wishes) -> bool:
    return wishes.prefill.gpus + wishes.decode.gpus <= GPUS_PER_NODE


def _words(flags: Flags) -> list[str]:
    """A flag whose value is None, False or 0 is left out."""
    chosen = (
        [name] if value is True else [name, str(value)] for name, value in flags.items() if value
    )
    return [word for words in chosen for word in words]
