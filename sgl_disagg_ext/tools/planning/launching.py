"""The commands that start a planned pair. Their flags pin every pool to the planned size."""

import shlex

from msgspec import Struct

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import bare_host, join_address
from sgl_disagg_ext.settings import default_staging_mb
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


def server_launch(
    server: Server, wishes: Wishes, source: Source, storage: Storage, pools: Pools
) -> Launch:
    environment = {}
    # The default depends on the GPU and on the transport, which the plan does not know.
    defaults = {default_staging_mb(0), default_staging_mb(int(server.gpu_memory_gib * GIB))}
    if defaults != {wishes.staging_mb}:
        environment["SGL_DISAGG_STAGING_MB"] = str(wishes.staging_mb)
    if storage.convolution_dtype == "float32":
        environment["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    is_decode = server.role == "decode"
    sizing: Flags = {
        "--tp-size": server.tp,
        "--attn-dp-size": server.attn_dp > 1 and server.attn_dp,
        "--dtype": wishes.dtype,
        "--kv-cache-dtype": storage.kv_flag,
        "--mamba-ssm-dtype": wishes.mamba_ssm_dtype,
        "--page-size": wishes.page_size,
        "--disable-hybrid-swa-memory": wishes.disable_hybrid_swa_memory,
        "--mem-fraction-static": wishes.mem_fraction_static,
        "--max-total-tokens": pools.kv_tokens,
        # SGLang divides these two, unlike the one above, among the DP groups.
        "--max-mamba-cache-size": pools.mamba_slots * server.attn_dp,
        "--max-running-requests": is_decode and pools.requests * server.attn_dp,
    }
    beside_prefill = is_decode and wishes.prefill.host == server.host
    place: Flags = {
        "--model-path": wishes.model_path or source.model_path,
        "--revision": source.revision,
        "--host": bare_host(server.host),
        "--port": _PORTS[server.role],
        "--base-gpu-id": beside_prefill and fits_one_node(wishes) and wishes.prefill.tp,
        "--disaggregation-mode": server.role,
        "--disaggregation-transfer-backend": BACKEND_NAME,
    }
    assignments = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    command = shlex.join(["sglang", "serve", *_words(place | sizing)])
    return Launch(environment, _words(sizing), " ".join([*assignments, command]))


def router_command(wishes: Wishes) -> str:
    prefill, decode = (
        f"http://{join_address(server.host, _PORTS[server.role])}"
        for server in (wishes.prefill, wishes.decode)
    )
    router = ["python3", "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    workers = ["--prefill", prefill, str(_BOOTSTRAP_PORT), "--decode", decode]
    return shlex.join([*router, *workers, "--host", "127.0.0.1", "--port", str(_ROUTER_PORT)])


def fits_one_node(wishes: Wishes) -> bool:
    return wishes.prefill.tp + wishes.decode.tp <= GPUS_PER_NODE


def _words(flags: Flags) -> list[str]:
    """A flag whose value is None, False or 0 is left out."""
    chosen = (
        [name] if value is True else [name, str(value)] for name, value in flags.items() if value
    )
    return [word for words in chosen for word in words]
