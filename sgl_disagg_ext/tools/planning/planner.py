"""Puts a whole plan together. Its records are the command's JSON."""

from dataclasses import replace

from msgspec import Struct

from sgl_disagg_ext.settings import MIB
from sgl_disagg_ext.tools.planning.architectures import read_model, text_config
from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.launching import Launch, router_command, server_launch
from sgl_disagg_ext.tools.planning.layouts import make_layout
from sgl_disagg_ext.tools.planning.model import Model
from sgl_disagg_ext.tools.planning.pools import Budget, Pools, size_decode, size_prefill
from sgl_disagg_ext.tools.planning.routes import Transfer, plan_transfer
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.splitting import check_split
from sgl_disagg_ext.tools.planning.storage import Storage, choose_storage
from sgl_disagg_ext.tools.planning.traps import find_traps
from sgl_disagg_ext.tools.planning.weights import Weights, size_weights
from sgl_disagg_ext.tools.planning.wishes import GIB, Server, Wishes

# What SGLang assumes of a config that gives no length.
_DEFAULT_CONTEXT_LEN = 2048


class ServerPlan(Struct, frozen=True, kw_only=True):
    """Bytes are those of one GPU."""

    tp: int
    attn_dp: int
    static_bytes: int
    weight_bytes: int
    staging_bytes: int
    pools: Pools
    # Over all attention DP groups.
    concurrency: int
    launch: Launch


class DeploymentPlan(Struct, frozen=True, kw_only=True):
    architecture: str
    description: list[str]
    storage: Storage
    weights: Weights
    input_len: int
    output_len: int
    transfer: Transfer
    prefill: ServerPlan
    decode: ServerPlan
    router_command: str
    warnings: list[str]
    estimates: tuple[str, ...] = ("weights", "weight_bytes", "pools", "concurrency")


def plan_deployment(source: Source, wishes: Wishes) -> DeploymentPlan:
    model, config = read_model(source.config), text_config(source.config)
    if wishes.disable_hybrid_swa_memory:
        layers = tuple(sorted(model.full_layers + model.window_layers))
        model = replace(model, full_layers=layers, window_layers=(), window=0)
    check_split(model, wishes.prefill)
    check_split(model, wishes.decode)
    storage = choose_storage(model, config, wishes)
    weights = size_weights(
        model, config, storage.dtype, source.checkpoint_bytes, wishes.weights_gib
    )
    prefill = _budget(model, storage, weights, wishes, wishes.prefill)
    decode = _budget(model, storage, weights, wishes, wishes.decode)
    context_len = config.number("max_position_embeddings", default=_DEFAULT_CONTEXT_LEN)
    prefill_pools, decode_pools = size_prefill(prefill, context_len), size_decode(decode)

    def describe(server: Server, pools: Pools) -> ServerPlan:
        return ServerPlan(
            tp=server.tp,
            attn_dp=server.attn_dp,
            static_bytes=_static_bytes(server, wishes),
            weight_bytes=weights.per_gpu(server),
            staging_bytes=wishes.staging_mb * MIB,
            pools=pools,
            concurrency=pools.requests * server.attn_dp,
            launch=server_launch(server, wishes, source, storage, pools),
        )

    return DeploymentPlan(
        architecture=model.architecture,
        description=model.describe(),
        storage=storage,
        weights=weights,
        input_len=wishes.input_len,
        output_len=wishes.output_len,
        transfer=plan_transfer(prefill.layout, decode.layout, wishes.input_len, model.window),
        prefill=describe(wishes.prefill, prefill_pools),
        decode=describe(wishes.decode, decode_pools),
        router_command=router_command(wishes),
        warnings=find_traps(model, config, storage, wishes, decode_pools),
    )


def _static_bytes(server: Server, wishes: Wishes) -> int:
    return int(server.gpu_memory_gib * GIB * wishes.mem_fraction_static)


def _budget(
    model: Model, storage: Storage, weights: Weights, wishes: Wishes, server: Server
) -> Budget:
    static, taken = _static_bytes(server, wishes), weights.per_gpu(server)
    if taken >= static:
        raise ModelError(
            f"The weights take about {taken / GIB:.1f} GiB of each {server.role} GPU at TP "
            f"{server.tp}, and --mem-fraction-static {wishes.mem_fraction_static:g} of "
            f"{server.gpu_memory_gib:g} GiB is {static / GIB:.1f} GiB. "
            f"Raise --{server.role}-tp or --gpu-memory."
        )
    layout = make_layout(model, storage, server.attention_tp)
    return Budget(server, wishes, static - taken, layout, model.window)
