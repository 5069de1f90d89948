"""Estimates how long a request waits for its KV after the prefill, with and without layerwise.

The wire and the forward passes are two stages of a pipeline, through which the KV moves in equal
steps. Nothing else is counted: no latency, no packing and no other traffic.
"""

from collections import Counter

from msgspec import Struct

from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.layer_steps import LayerSteps
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.tools.planning.costs import DEFAULT_CHUNK_TOKENS
from sgl_disagg_ext.tools.planning.routes import Transfer
from sgl_disagg_ext.tools.planning.sides import Side
from sgl_disagg_ext.wire.costs import costs_of

# A slower link is taken to be TCP, which has smaller steps.
_SLOWEST_RDMA_GBPS = 100
_EARLY_STATES = ("swa", "mamba")
_PLAIN_PARTS = {"k", "v", "latent"}


class Overlap(Struct, frozen=True, kw_only=True):
    link_gbps: float
    # The busiest rank's bytes, at that speed.
    wire_seconds: float
    # None if it was not given. The prefill is then taken to be longer than the transfer.
    prefill_seconds: float | None
    wait_seconds: float
    layerwise_wait_seconds: float
    # Why layerwise sending would change nothing, if so.
    obstacle: str | None


def estimate_overlap(prefill: Side, transfer: Transfer) -> Overlap | None:
    """None without a link's speed."""
    gbps, tokens_per_second = prefill.wishes.link_gbps, prefill.wishes.prefill_speed
    if gbps is None:
        return None
    tokens, layout = prefill.wishes.input_len, prefill.stages[-1]
    wire = _busiest_rank_bytes(transfer) * 8 / (gbps * 1e9)
    compute = tokens / tokens_per_second if tokens_per_second else None
    shares = {name: x / transfer.bytes_per_request for name, x in transfer.bytes_by_stream.items()}
    chunk = prefill.server.tuning.chunked_prefill_size or DEFAULT_CHUNK_TOKENS
    chunk = tokens if chunk < 0 else min(tokens, max(1, chunk // prefill.server.attn_dp))
    passes = ceil_div(tokens, chunk)

    def wait(seconds: float, steps: int) -> float:
        """The wire can begin after the first step, and the last step follows the prefill."""
        return max(seconds / steps, seconds - (compute or seconds) * (1 - 1 / steps))

    # Today, only the KV of the earlier chunks travels during the prefill.
    kv, states = wire * shares[KV], wire * (1 - shares[KV])
    usual = wait(kv, passes) + states
    step_bytes = costs_of("rdma" if gbps >= _SLOWEST_RDMA_GBPS else "tcp").layer_step_bytes()
    steps = LayerSteps(layout, step_bytes)
    count = steps.count(chunk, last=True)
    obstacle = _obstacle(prefill, layout, tokens, steps.fewest_tokens)
    # States go in the last pass alone, and a draft's KV after each pass.
    early_states = wire * sum(shares.get(name, 0) for name in _EARLY_STATES)
    draft = kv * _draft_share(layout)
    in_last_pass = (kv - draft) / passes + early_states
    last_pass = (compute or wire) / passes * (1 - 1 / count)
    waits = in_last_pass / count, in_last_pass - last_pass
    backlog = wait(kv - draft + early_states, passes * count)
    layerwise = max(*waits, backlog) + draft / passes + states - early_states
    return Overlap(
        link_gbps=gbps,
        wire_seconds=wire,
        prefill_seconds=compute,
        wait_seconds=usual,
        layerwise_wait_seconds=usual if obstacle else min(usual, layerwise),
        obstacle=obstacle,
    )


def _busiest_rank_bytes(transfer: Transfer) -> int:
    totals: Counter[tuple[str, int]] = Counter()
    for route in transfer.routes:
        totals["prefill", route.prefill_rank] += route.bytes
        totals["decode", route.decode_rank] += route.bytes
    return max(totals.values())


def _draft_share(layout: Layout) -> float:
    kv = layout.streams[0]
    drafts = (x.row_bytes(layout.tp_size) * len(x.layers) for x in kv.parts if x.draft)
    return sum(drafts) / kv.row_bytes(layout.tp_size)


def _obstacle(prefill: Side, layout: Layout, tokens: int, fewest_tokens: int) -> str | None:
    parts = {part.name for part in layout.streams[0].parts if not part.draft}
    if not parts <= _PLAIN_PARTS or prefill.storage.kv_dtype == "mxfp8":
        return "it does not cover this kind of KV pool"
    if prefill.server.attn_cp > 1:
        return "it does not cover context parallelism on prefill"
    if tokens < fewest_tokens:
        return f"a prompt of fewer than {fewest_tokens:,} tokens is sent in one piece"
    return None
