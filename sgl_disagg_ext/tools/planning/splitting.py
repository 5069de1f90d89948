"""The ways in which SGLang, and the backend, can split a model over a server's GPUs."""

from collections.abc import Iterator
from dataclasses import replace

from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.model import Compressed, Heads, Latent, Model
from sgl_disagg_ext.tools.planning.wishes import MAX_TP, Server


class SplitError(ModelError):
    """The model cannot be split as a server's flags ask."""


def check_split(model: Model, server: Server) -> None:
    asked = f"--{server.role}-tp {server.tp}"
    if server.tp % server.attn_dp:
        raise SplitError(f"--{server.role}-attn-dp {server.attn_dp} must divide {asked}.")
    if problem := next(_impossible_parallelism(model, server), None):
        raise SplitError(f"{model.architecture} cannot run on {server.role} as asked: {problem}.")
    if (obstacle := next(_obstacles(model, server), None)) is None:
        return
    possible = [str(other.tp) for other in possible_sizes(model, server)]
    raise SplitError(
        f"{model.architecture} cannot run with {asked}: {obstacle}. "
        f"Sizes that it can have: {', '.join(possible) or 'none at this attention DP size'}."
    )


def possible_sizes(model: Model, server: Server) -> Iterator[Server]:
    """The same server at each TP size that it can have. Experts that span it go on doing so."""
    step = server.attn_dp * server.attn_cp * server.dcp
    for tp in range(step, MAX_TP + 1, step):
        other = replace(server, tp=tp, ep=tp if server.ep == server.tp > 1 else server.ep)
        if tp % other.ep == 0 and not any(_obstacles(model, other)):
            yield other


def _impossible_parallelism(model: Model, server: Server) -> Iterator[str]:
    within = {
        "--ep-size": (server.ep, server.tp),
        "--attn-cp-size": (server.attn_cp, server.attention_tp),
        "--dcp-size": (server.dcp, server.attention_tp),
    }
    for flag, (size, ranks) in within.items():
        if ranks % size:
            yield f"{flag} {size} does not divide the {ranks} ranks that it would span"
    if server.pp * (server.attn_cp if server.layer_split else 1) > model.depth:
        yield f"it has only {model.depth} layers to deal out"
    is_plain = not model.window_layers and (model.index_layers or not model.attention.index_layers)
    if server.dcp > 1 and not is_plain:
        yield "the backend refuses --dcp-size with a window or MiniMax's index"
    if server.kv_sharding and (not is_plain or model.has_state):
        yield "SGLang shards only plain attention, MLA and DSA"
    if server.layer_split and not (model.index_layers and server.attn_cp > 1):
        yield "the layer split needs a DSA model and --enable-prefill-cp"
    if server.layer_split and server.kv_sharding:
        yield "SGLang cannot both split the layers and shard the pages"
    if server.attn_cp > 1 and model.has_state:
        yield "SGLang has no context parallelism for recurrent state on a prefill server"
    if server.attn_cp > 1 and model.draft and isinstance(model.draft.attention, Heads):
        yield "the backend refuses a draft with KV heads beside prefill context parallelism"


def _obstacles(model: Model, server: Server) -> Iterator[str]:
    ranks, mlp = server.head_ranks, model.feed_forward
    split = {"attention heads": (model.query_heads, ranks)}
    attentions: dict[str, tuple[Heads | Latent | Compressed | None, int]] = {
        "KV heads": (model.attention, ranks // server.dcp),
        "KV heads of the window layers": (model.window_attention, ranks),
        "KV heads of the draft": (model.draft.attention if model.draft else None, ranks),
    }
    for what, (attention, among) in attentions.items():
        # Fewer KV heads than ranks are replicated, and so is Mamba2's only group.
        if isinstance(attention, Heads) and among % attention.kv_heads:
            split[what] = attention.kv_heads, among
    if isinstance(model.attention, Compressed):
        split["groups of attention heads"] = model.attention.output_groups, ranks
    if state := model.recurrent:
        split[f"{state.kind} heads"] = state.heads, ranks
        if state.kind != "Mamba2":
            split[f"{state.kind} key heads"] = state.groups, ranks
        elif state.groups > 1:
            split["Mamba2 groups"] = state.groups, ranks
    if model.convolutions and server.tuning.enable_scattered_sconv:
        split["hidden channels"] = model.hidden_size, ranks
    split["MLP channels"] = mlp.dense_width, 1 if server.whole_dense_mlps else server.tp
    if mlp.experts:
        what = "experts, with the redundant ones," if server.redundant_experts else "experts"
        split[what] = mlp.experts + server.redundant_experts, server.ep
        split["channels of each expert"] = mlp.expert_width, server.tp // server.ep
    for what, (count, among) in split.items():
        if count % among:
            yield f"its {count:,} {what} do not divide among {among} ranks"
