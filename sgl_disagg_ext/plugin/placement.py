"""Where this rank stands in its server, and how long it waits, from SGLang's own settings."""

import os
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device, get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import get_local_ip_auto

from sgl_disagg_ext.addresses import bare_host, connectable, join_address, split_address
from sgl_disagg_ext.layout.geometry import Position
from sgl_disagg_ext.plugin import server_key
from sgl_disagg_ext.plugin.launch_rules import asked_transport, peer_timeout
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.topology import Serving
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.wire.mooncake.transport import TCP


def own_settings() -> Settings:
    """The budget and the allocation both take the staging's size from here."""
    settings = Settings.from_env()
    if settings.is_mapped or not str(get_device().device).startswith("cuda"):
        return settings
    if asked_transport(os.environ) == TCP:
        return settings
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Settings.from_env(gpu_bytes=gpu.total_memory)


def own_position() -> Position:
    parallel = get_parallel()
    dp_rank = parallel.attn_dp_rank if parallel.dp_size == 1 else parallel.dp_rank
    return Position(
        tp_rank=parallel.attn_tp_rank,
        pp_rank=parallel.pp_rank,
        pp_size=parallel.pp_size,
        dp_rank=dp_rank or 0,
        dp_size=release().dp_size(parallel),
    )


def own_bootstrap_address(port: int | None = None) -> str:
    """The bootstrap service runs on a server's first node, as its HTTP server does."""
    parallel, host = get_parallel(), connectable(get_serving().host)
    if parallel.node_rank > 0:
        host, _ = split_address(parallel.dist_init_addr)
    return join_address(host, port or get_disagg().disaggregation_bootstrap_port)


def own_http_address() -> str:
    """All the ranks of a server give the same one: that of its first node, as peers see it."""
    parallel, host = get_parallel(), bare_host(get_local_ip_auto())
    if parallel.nnodes > 1:
        host, _ = split_address(parallel.dist_init_addr)
    return join_address(host, get_serving().port)


def agreed_bootstrap_address() -> str:
    return own_bootstrap_address(_of_first_node(get_disagg().disaggregation_bootstrap_port))


def agreed_server_key() -> str:
    server_key.adopt(_of_first_node(server_key.read()))
    return server_key.read()


def _of_first_node(value: Any) -> Any:
    """Each node has a launcher, which may pick its own value. All ranks must call this."""
    parallel = get_parallel()
    return parallel.world_group.broadcast_object(value, src=0) if parallel.nnodes > 1 else value


def own_serving() -> Serving:
    serving = get_serving()
    by_room = get_parallel().load_balance_method == "follow_bootstrap_room"
    return Serving(
        model=str(serving.served_model_name)[-256:],
        follows_room=by_room and not envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get(),
        pulls=Settings.from_env().reuse,
    )


def own_limits() -> dict[str, Any]:
    interval = envs.SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL.get()
    failures = envs.SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE.get()
    return {
        "peer_timeout": peer_timeout(interval, failures),
        "bootstrap_timeout": envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(),
        "waiting_timeout": envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get(),
        "checksum": get_disagg().disaggregation_enable_kv_checksum,
    }
