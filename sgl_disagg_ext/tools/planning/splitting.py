"""The TP sizes that SGLang can split a model into."""

from collections.abc import Iterator
from dataclasses import replace

from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.model import Heads, Model
from sgl_disagg_ext.tools.planning.wishes import MAX_TP, Server


def check_split(model: Model, server: Server) -> None:
    asked = f"--{server.role}-tp {server.tp}"
    if server.tp % server.attn_dp:
        raise ModelError(f"--{server.role}-attn-dp {server.attn_dp} must divide {asked}.")
    if (obstacle := next(_obstacles(model, server), None)) is None:
        return
    sizes = range(server.attn_dp, MAX_TP + 1, server.attn_dp)
    possible = [str(tp) for tp in sizes if not any(_obstacles(model, replace(server, tp=tp)))]
    raise ModelError(
        f"{model.architecture} cannot run with {asked}: {obstacle}. "
        f"Sizes that it can have: {', '.join(possible) or 'none at this attention DP size'}."
    )


def _obstacles(model: Model, server: Server) -> Iterator[str]:
    ranks, mlp = server.attention_tp, model.feed_forward
    split = {"attention heads": (model.query_heads, ranks)}
    # Fewer KV heads than ranks are replicated, and so is Mamba2's only group.
    if isinstance(model.attention, Heads) and ranks % model.attention.kv_heads:
        split["KV heads"] = model.attention.kv_heads, ranks
    if state := model.recurrent:
        split[f"{state.kind} heads"] = state.heads, ranks
        if state.kind != "Mamba2":
            split[f"{state.kind} key heads"] = state.groups, ranks
        elif state.groups > 1:
            split["Mamba2 groups"] = state.groups, ranks
    split["MLP channels"] = mlp.dense_width, server.tp
    split["channels of each expert"] = mlp.expert_width, server.tp
    for what, (count, among) in split.items():
        if count % among:
            yield f"its {count:,} {what} do not divide among {among} ranks"
