"""Describes DeepSeek-V4's pool, whose buffers SGLang lists by compression ratio, not by layer.

Every rank holds all of them. A page's bytes cannot be told apart by token, so pages move whole.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sgl_disagg_ext.layout.geometry import KV, Ring, Section
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.layout.survey import Buffer, Survey
from sgl_disagg_ext.plugin.listing import Listed
from sgl_disagg_ext.plugin.unsupported import refusal

_WINDOW = "swa"
# The compressor of ratio 4 needs the block of tokens that is being filled, and the one before.
_BLOCK_TOKENS = 4
_LIVE_BLOCKS = 2
_RING_PARTS = ("c4_compressor", "c4_index_compressor")


def survey(
    found: Survey, listed: Sequence[Listed], pool: Any, draft_pool: Any, page_size: int
) -> dict[str, str]:
    """Adds the pool's streams to `found`, and returns the facts that both sides must share."""
    if draft_pool is not None and type(draft_pool) is not type(pool):
        raise refusal(f"a draft in {type(draft_pool).__name__} beside DeepSeek-V4")
    known = {
        tensor.data_ptr(): (tensor, f"draft_{part}" if draft else part, layer, draft)
        for owner, draft in ((pool, False), (draft_pool, True))
        if owner is not None
        for tensor, part, layer in _tensors(owner)
    }
    # Speculative decoding doubles the rings, and many deployments have it on decode alone.
    ring = Ring(_WINDOW, pool.get_ring_size(_BLOCK_TOKENS) // _BLOCK_TOKENS, _LIVE_BLOCKS)
    in_rings: list[Buffer] = []
    for stream in listed:
        buffers: list[Buffer] = []
        for address, size, item_bytes in stream.entries:
            if address not in known:
                raise refusal(f"this layout of DeepSeek-V4's {stream.name} buffers")
            tensor, part, layer, draft = known[address]
            row_bytes = item_bytes // ring.rows if part in _RING_PARTS else item_bytes
            dtype, sections = str(tensor.dtype).removeprefix("torch."), (Section(1, row_bytes),)
            buffer = Buffer(part, layer, dtype, Region(address, size), row_bytes, sections)
            (in_rings if part in _RING_PARTS else buffers).append(buffer._replace(draft=draft))
        found.add(stream.name, page_size if stream.kind in (KV, _WINDOW) else 0, buffers)
    found.add("c4_state", _BLOCK_TOKENS, in_rings, ring)
    return {"KV layout": _row_formats(pool)}


def _tensors(pool: Any) -> Iterator[tuple[Any, str, int]]:
    """Each buffer, with the name of its part and its layer."""
    if pool.swa_kv_pool is None:
        raise refusal("DeepSeek-V4 without pages for its window")
    for layer, tensor in enumerate(pool.swa_kv_pool.kv_buffer, pool._stage_start):
        yield tensor, "window", layer
    for ratio, layers in pool.sources_by_ratio.items():
        for layer, tensor in zip(layers, pool.kv_pools[ratio].kv_buffer, strict=True):
            yield tensor, f"c{ratio}", layer
        if ratio in pool.index_pools:
            index = pool.index_pools[ratio].contiguous_page_row_buffers()
            for layer, tensor in zip(layers, index, strict=False):
                yield tensor, f"c{ratio}_index", layer
    for name, states in (
        ("compressor", pool.compress_state_pools),
        ("index_compressor", pool.indexer_compress_state_pools),
    ):
        for layer, state in enumerate(states):
            if state is not None:
                yield state.kv_score_buffer.kv_score, f"c{state.ratio}_{name}", layer


def _row_formats(pool: Any) -> str:
    """Two formats can have rows of the same size."""
    if pool.uniform_fp8:
        return "uniform FP8 (--dsv4-attn-backend trtllm)"
    ratios = sorted(set(pool.compression_ratios) - {0})
    formats = [f"{pool.compressed_kv_layout(ratio).value} at ratio {ratio}" for ratio in ratios]
    return ", ".join([pool.kv_layout.value, *formats])
