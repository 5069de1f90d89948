"""What a token, a slot and a request each take of one GPU's memory."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from sgl_disagg_ext.layout.geometry import KV, Layout, Part
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.tools.planning.compressed import REQUEST_STATE, RING_STATE, ring_turns
from sgl_disagg_ext.tools.planning.layouts import INDEX, SCALES, STATE, WINDOW, WINDOW_SCALES
from sgl_disagg_ext.tools.planning.model import Model, Recurrent
from sgl_disagg_ext.tools.planning.storage import DTYPE_BYTES, Storage
from sgl_disagg_ext.tools.planning.wishes import Server, Speculation

# A sharded cache gathers prefixes into two buffers, each with room for this many whole contexts.
_GATHERED_CONTEXTS = 8
DEFAULT_CHUNK_TOKENS = 8192


class Costs(Struct, frozen=True, kw_only=True):
    """Bytes of one GPU. In a pipeline, each figure is that of the stage where it is highest."""

    # A token of the KV pool, and one of the window pool. Compressed rows make these fractions.
    token: float
    window_token: float = 0
    mamba_slot: int = 0
    # State outside the pools, for each request that is running or in transfer.
    request: int = 0
    # Speculation's scratch states, for each request that is running.
    running_request: int = 0
    fixed: int = 0
    # The ranks that take turns to hold a request's tokens. Each has a pool of its own.
    token_ranks: int = 1


def costs_of(stages: Sequence[Layout], extra_layers: int = 0) -> Costs:
    """`extra_layers` is the room that each rank has for layers that are not its own."""
    ranks = max(stage.stripe_ranks() for stage in stages)

    def per_token(name: str) -> float:
        return max(_token_bytes(stage, name, ranks, extra_layers) for stage in stages)

    def per_row(name: str) -> int:
        streams = ((stage.stream(name), stage.tp_size) for stage in stages)
        return max(stream.row_bytes(tp_size) if stream else 0 for stream, tp_size in streams)

    # Every rank of a layer split holds the draft, but only the last is listed as sending it.
    token = sum(map(per_token, (KV, INDEX, SCALES)))
    token += sum(_token_bytes(stages[-1], name, ranks, draft=True) for name in (KV, INDEX))
    window = sum(map(per_token, (WINDOW, WINDOW_SCALES, RING_STATE)))
    window += _token_bytes(stages[-1], WINDOW, ranks, draft=True)
    return Costs(
        token=_whole_if_it_is(token),
        window_token=_whole_if_it_is(window),
        mamba_slot=per_row(STATE),
        request=per_row(REQUEST_STATE),
        token_ranks=ranks,
    )


def server_costs(
    stages: Sequence[Layout], model: Model, storage: Storage, server: Server, context_len: int
) -> Costs:
    costs = costs_of(stages, extra_layers=int(server.layer_split))
    speculation = server.speculation
    costs = replace(costs, request=costs.request * ring_turns(speculation is not None))
    if server.kv_sharding and costs.token_ranks > 1:
        costs = replace(costs, fixed=_gather_bytes(stages[0], server, context_len, model))
    if speculation and costs.mamba_slot:
        return _with_scratch(costs, stages, model, storage, server, speculation)
    return costs


def _with_scratch(
    costs: Costs,
    stages: Sequence[Layout],
    model: Model,
    storage: Storage,
    server: Server,
    speculation: Speculation,
) -> Costs:
    """Speculation keeps what it needs to put a recurrent state back to any draft token."""
    state, tokens = model.recurrent, speculation.num_draft_tokens
    heads = [part for stage in stages for part in _parts(stage, STATE) if part.name == "temporal"]
    layers = max((len(part.layers) for part in heads), default=0)
    temporal = layers * heads[0].row_bytes(stages[0].tp_size) if heads else 0
    convolution = costs.mamba_slot - temporal
    scratch = tokens * convolution
    if state and state.kind != "KDA" and speculation.has_draft and speculation.eagle_topk == 1:
        # The windows of a draft without branches overlap, and are stored once.
        scratch = convolution * (state.kernel + tokens - 2) // (state.kernel - 1)
    if speculation.replay_len and state and state.kind != "Mamba2":
        record = layers * speculation.replay_len * _replay_bytes(state, storage, server)
        if state.kind == "KDA":
            costs = replace(costs, mamba_slot=costs.mamba_slot + record)
        else:
            costs = replace(costs, request=record)
    else:
        scratch += tokens * temporal
    # Prefill verifies no drafts.
    return replace(costs, running_request=scratch if server.role == "decode" else 0)


def _parts(layout: Layout, name: str) -> tuple[Part, ...]:
    stream = layout.stream(name)
    return stream.parts if stream else ()


def _token_bytes(
    layout: Layout, name: str, ranks: int, extra_layers: int = 0, draft: bool = False
) -> float:
    if (stream := layout.stream(name)) is None:
        return 0
    rows = stream.ring.rows / layout.page_size if stream.ring else 1 / stream.row_tokens
    # Beside KV that is spread, a part that is not has rows for the tokens of all the ranks.
    return rows * sum(
        part.row_bytes(layout.tp_size)
        * (len(part.layers) + extra_layers)
        * (1 if part.stripe_rows else ranks)
        for part in stream.parts
        if part.draft == draft
    )


def _whole_if_it_is(size: float) -> float:
    return round(size) if size == round(size) else size


def _gather_bytes(layout: Layout, server: Server, context_len: int, model: Model) -> int:
    turn = layout.page_size * layout.stripe_ranks()
    chunk = max(server.tuning.chunked_prefill_size or DEFAULT_CHUNK_TOKENS, 1) // server.attn_dp
    rows = _GATHERED_CONTEXTS * ceil_div(context_len, turn) * turn
    rows += ceil_div(chunk, layout.page_size) * layout.page_size + layout.page_size
    one_layer = sum(
        part.row_bytes(layout.tp_size) // stream.row_tokens
        for stream in layout.streams
        for part in stream.parts
        if not part.draft
    )
    return 2 * rows * one_layer * (2 if model.draft else 1)


def _replay_bytes(state: Recurrent, storage: Storage, server: Server) -> int:
    """One step of one layer's record: its keys and values, their rounding errors, and its gates."""
    heads, key_heads = state.heads // server.head_ranks, state.groups // server.head_ranks
    size, gate = DTYPE_BYTES[str(storage.convolution_dtype)], DTYPE_BYTES["float32"]
    inputs = (heads * state.head_dim + key_heads * state.state_size) * size
    if state.kind == "KDA":
        return 2 * inputs + heads * (1 + state.state_size) * gate
    return (1 if size == gate else 2) * inputs + heads * gate
