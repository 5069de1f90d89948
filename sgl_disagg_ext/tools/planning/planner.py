"""Puts a whole plan together. Its records are the command's JSON."""

from dataclasses import replace

from msgspec import Struct

from sgl_disagg_ext.tools.planning.costs import Costs
from sgl_disagg_ext.tools.planning.launching import Launch, router_command, server_launch
from sgl_disagg_ext.tools.planning.overlap import Overlap, estimate_overlap
from sgl_disagg_ext.tools.planning.pools import Pools, size_decode, size_prefill
from sgl_disagg_ext.tools.planning.routes import Transfer, plan_between_stages
from sgl_disagg_ext.tools.planning.sides import Side, work_out
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.storage import Storage
from sgl_disagg_ext.tools.planning.traps import find_traps
from sgl_disagg_ext.tools.planning.unknowns import find_unknowns
from sgl_disagg_ext.tools.planning.weights import Weights
from sgl_disagg_ext.tools.planning.wishes import Wishes


class ServerPlan(Struct, frozen=True, kw_only=True):
    """Bytes are those of one GPU."""

    tp: int
    attn_dp: int
    static_bytes: int
    weight_bytes: int
    staging_bytes: int
    pools: Pools
    # Over all DP groups.
    concurrency: int
    launch: Launch
    pp: int = 1
    dp: int = 1
    ep: int = 1
    attn_cp: int = 1
    dcp: int = 1
    storage: Storage | None = None
    costs: Costs | None = None


class DeploymentPlan(Struct, frozen=True, kw_only=True):
    architecture: str
    description: list[str]
    # These two are decode's.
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
    # What the plan could not know, and what it took instead.
    unknowns: list[str] = []
    overlap: Overlap | None = None


def plan_deployment(source: Source, wishes: Wishes) -> DeploymentPlan:
    prefill, decode = (work_out(source, wishes, each) for each in (wishes.prefill, wishes.decode))
    transfer = plan_between_stages(
        prefill.stages, decode.stages, wishes.input_len, decode.model.window
    )
    prefill_plan, decode_plan = _plan_server(prefill, source), _plan_server(decode, source)
    settled = replace(decode.wishes, prefill=prefill.server, decode=decode.server)
    model, config, storage = decode.model, decode.config, decode.storage
    return DeploymentPlan(
        architecture=model.architecture,
        description=model.describe(),
        storage=storage,
        weights=decode.weights,
        input_len=wishes.input_len,
        output_len=wishes.output_len,
        transfer=transfer,
        prefill=prefill_plan,
        decode=decode_plan,
        router_command=router_command(wishes),
        warnings=find_traps(
            model, config, storage, settled, decode_plan.pools, decode.quantization
        ),
        unknowns=find_unknowns(source.config, prefill, decode),
        overlap=estimate_overlap(prefill, transfer),
    )


def _plan_server(side: Side, source: Source) -> ServerPlan:
    server, budget = side.server, side.budget()
    is_prefill = server.role == "prefill"
    pools = size_prefill(budget, side.context_len) if is_prefill else size_decode(budget)
    return ServerPlan(
        tp=server.tp,
        attn_dp=server.attn_dp,
        static_bytes=side.static_bytes,
        weight_bytes=side.weight_bytes,
        staging_bytes=side.wishes.staging_bytes,
        pools=pools,
        concurrency=pools.requests * server.attn_dp * server.dp,
        launch=server_launch(server, side.wishes, source, side.storage, pools),
        pp=server.pp,
        dp=server.dp,
        ep=server.ep,
        attn_cp=server.attn_cp,
        dcp=server.dcp,
        storage=side.storage,
        costs=budget.costs,
    )
