"""The commands that start a planned pair. Their flags pin every pool to the planned size."""

import shlex
import sys
from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import bare_host, is_ipv6, is_loopback, join_address
from sgl_disagg_ext.settings import MAPPED, NIXL_EXT, default_staging_mb
from sgl_disagg_ext.tools.launch.commands import CHAT_ROUTER_FLAGS, router_flags
from sgl_disagg_ext.tools.planning.costs import DEFAULT_CHUNK_TOKENS
from sgl_disagg_ext.tools.planning.pools import Pools
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.storage import Storage
from sgl_disagg_ext.tools.planning.wishes import GIB, Server, Wishes

# GPUs with this many GiB may be GB200 or GB300.
_BLACKWELL_GIB = 170
_PORTS = {"prefill": 30000, "decode": 30001}
_BOOTSTRAP_PORT = 8998
_ROUTER_PORT = 8000
_DIST_PORT = 20000

Flags = dict[str, object]


class _Unquoted(str):
    """A word in which the shell fills in a variable, and stops if that is not set."""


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
    gpu_bytes = 0 if wishes.is_mapped else int(server.gpu_memory_gib * GIB)
    defaults = {default_staging_mb(0), default_staging_mb(gpu_bytes)}
    if wishes.is_mapped:
        environment["SGL_DISAGG_TRANSPORT"] = MAPPED
    if wishes.staging_bytes and defaults != {wishes.staging_mb}:
        environment["SGL_DISAGG_STAGING_MB"] = str(wishes.staging_mb)
    if wishes.reuse:
        environment["SGL_DISAGG_REUSE"] = "1"
    if storage.convolution_dtype == "float32":
        environment["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    is_decode = server.role == "decode"
    pinning = _pinning_flags(server, wishes, storage, pools)
    sizing = _parallelism_flags(server) | _speculation_flags(server) | _tuning_flags(server, wishes)
    sizing |= pinning
    place: Flags = {
        "--model-path": wishes.model_path or source.model_path,
        "--revision": source.revision,
        **_node_flags(server, wishes),
        "--port": _PORTS[server.role],
        "--base-gpu-id": is_decode and share_a_node(wishes) and wishes.prefill.gpus,
        "--disaggregation-mode": server.role,
        "--disaggregation-transfer-backend": NIXL_EXT if wishes.on_nixl else BACKEND_NAME,
    }
    assignments = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    command = as_typed(["sglang", "serve", *_words(place | sizing)])
    return Launch(environment, _words(sizing), " ".join([*assignments, command]), _words(pinning))


def _node_flags(server: Server, wishes: Wishes) -> Flags:
    if (nodes := nodes_of(server, wishes)) == 1:
        return {"--host": _address(server, wishes)}
    return {
        # The same command runs on each node, and only the first has the server's address.
        "--host": "::" if is_ipv6(server.host) else "0.0.0.0",
        "--nnodes": nodes,
        "--node-rank": _Unquoted('"${NODE_RANK:?}"'),
        "--dist-init-addr": _address(server, wishes, _DIST_PORT),
    }


def _address(server: Server, wishes: Wishes, port: int | None = None, scheme: str = "") -> str:
    if variable := host_variable(server, wishes):
        return _Unquoted(f'"{scheme}${{{variable}:?}}{f":{port}" if port else ""}"')
    return scheme + (join_address(server.host, port) if port else bare_host(server.host))


def host_variable(server: Server, wishes: Wishes) -> str | None:
    """It stands for the server's host, if the one that was given cannot be right."""
    is_own = wishes.prefill.host != wishes.decode.host and not is_loopback(server.host)
    return None if is_own or share_a_node(wishes) else f"{server.role.upper()}_HOST"


def gpus_per_node(server: Server, wishes: Wishes) -> int:
    """Where a node may have 4 or 8, commands for 4 run on both."""
    return wishes.gpus_per_node or (4 if server.gpu_memory_gib >= _BLACKWELL_GIB else 8)


def nodes_of(server: Server, wishes: Wishes) -> int:
    """SGLang gives each node the same number of ranks."""
    most = gpus_per_node(server, wishes)
    return server.gpus // max(size for size in range(1, most + 1) if server.gpus % size == 0)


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
        _address(server, wishes, _PORTS[server.role], "http://")
        for server in (wishes.prefill, wishes.decode)
    )
    router = ["smg", "launch", "--pd-disaggregation", *router_flags()]
    router += CHAT_ROUTER_FLAGS if wishes.of_server(wishes.decode).reuse else ()
    workers = ["--prefill", prefill, str(_BOOTSTRAP_PORT), "--decode", decode]
    return as_typed([*router, *workers, "--host", "127.0.0.1", "--port", str(_ROUTER_PORT)])


def share_a_node(wishes: Wishes) -> bool:
    hosts = {
        "" if is_loopback(each.host) else each.host for each in (wishes.prefill, wishes.decode)
    }
    gpus = wishes.prefill.gpus + wishes.decode.gpus
    return len(hosts) == 1 and gpus <= gpus_per_node(wishes.decode, wishes)


def as_typed(words: Iterable[str]) -> str:
    """A command for any POSIX shell, which a terminal can show and copy unchanged."""
    return " ".join(word if isinstance(word, _Unquoted) else _quoted(word) for word in words)


def _quoted(word: str) -> str:
    pieces = []
    for is_shown, characters in groupby(word, _can_be_shown):
        text = "".join(characters)
        if is_shown:
            pieces.append(shlex.quote(text))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape"))
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces) or "''"


def _can_be_shown(character: str) -> bool:
    is_encodable = character.isascii() or sys.getfilesystemencoding() == "utf-8"
    return character == "\n" or (character.isprintable() and is_encodable)


def _words(flags: Flags) -> list[str]:
    """A flag whose value is None, False or 0 is left out."""
    chosen = (
        [name] if value is True else [name, value if isinstance(value, str) else str(value)]
        for name, value in flags.items()
        if value
    )
    return [word for words in chosen for word in words]
