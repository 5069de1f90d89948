"""Describes SGLang's pools as a layout, and checks the description against their real sizes."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache.kv.memory.views import MLAKVView

from sgl_disagg_ext.layout.geometry import KV, Layout, Section
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.layout.survey import Buffer, Survey
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.recurrent import recurrent_buffers
from sgl_disagg_ext.plugin.unsupported import refusal

logger = logging.getLogger(__name__)

_WRAPPERS = ("HybridLinearKVPool", "SWAKVPool")
_LEAVES = ("MHATokenToKVPool", "MHATokenToKVPoolMXFP8", "MLATokenToKVPool", "DSATokenToKVPool")


class Entry(NamedTuple):
    """One of the buffers that SGLang lists, with the bytes of a page or slot in it."""

    address: int
    size: int
    item_bytes: int


class Leaf(NamedTuple):
    """A pool of attention layers."""

    pool: Any
    layers: Sequence[int]
    heads: int
    draft: bool = False


def describe(
    kv_args: Any, pool: Any, draft_pool: Any, facts: ModelFacts, tp_size: int, aux: dict[str, int]
) -> tuple[Layout, Regions]:
    page_size = kv_args.page_size
    full = _leaf(pool, facts.kv_heads)
    leaves = [full]
    if draft_pool is not None:
        leaves.append(_leaf(draft_pool, facts.draft_kv_heads)._replace(draft=True))
    survey = Survey(tp_size)
    listed = list(map(Entry, kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens))
    split = len(listed) - kv_args.num_draft_entries
    row_tokens = _row_tokens(full, page_size)
    if any(_row_tokens(leaf, page_size) != row_tokens for leaf in leaves):
        raise refusal("a draft whose KV layout differs from the target's")
    kv = [
        buffer
        for leaf, entries in zip(leaves, (listed[:split], listed[split:]), strict=False)
        for buffer in _attention(leaf, entries, page_size // row_tokens)
    ]
    survey.add(KV, row_tokens, kv)

    for index, kind in enumerate(kv_args.state_types):
        columns = kv_args.state_data_ptrs, kv_args.state_data_lens, kv_args.state_item_lens
        entries = list(map(Entry, *(column[index] for column in columns)))
        repeats = kv_args.state_types[:index].count(kind)
        name = f"{kind.value}{repeats or ''}"
        survey.add(name, *_state(kind, entries, pool, leaves, facts, page_size))
    for name in survey.opaque:
        logger.warning("%s is copied whole, so both servers need the same TP size.", name)
    return Layout(facts.shared, tp_size, page_size, tuple(survey.streams), aux), survey.regions


def plain_indices(kinds: Sequence[Any], payloads: Sequence[Any] | None) -> list[Any]:
    """SGLang's payloads as plain index lists. A DSA tail names its row first, then a part of it."""
    if payloads is None:
        return []
    return [
        payload[:1] if kind is StateType.DSA_TAIL and payload is not None else payload
        for kind, payload in zip(kinds, payloads, strict=False)
    ]


def _state(
    kind: Any,
    entries: list[Entry],
    pool: Any,
    leaves: list[Leaf],
    facts: ModelFacts,
    page_size: int,
) -> tuple[int, list[Buffer]]:
    if kind is StateType.MAMBA:
        return 0, list(recurrent_buffers(pool.mamba_pool, facts))
    if kind is StateType.SWA:
        window = _leaf(pool, facts.window_kv_heads, window=True)
        row_tokens = _row_tokens(window, page_size)
        return row_tokens, list(_attention(window, entries, page_size // row_tokens))
    if kind in (StateType.BLOCK_SCALE, StateType.BLOCK_SCALE_SWA):
        windowed = kind is StateType.BLOCK_SCALE_SWA
        leaf = _leaf(pool, facts.window_kv_heads, window=True) if windowed else leaves[0]
        # Interleaved scales keep each head's page together, so only whole pages can be moved.
        row_tokens = page_size if getattr(leaf.pool, "mxfp8_sf_interleaved", False) else 1
        return row_tokens, list(_attention(leaf, entries, page_size // row_tokens, scales=True))
    if kind is StateType.DSA:
        # A page is all its keys, then all their scales.
        owners = [(leaf, layer) for leaf in leaves for layer in leaf.layers]
        return page_size, [
            _buffer(leaf, "index", layer, "uint8", entry, Section(1, entry.item_bytes), 1)
            for (leaf, layer), entry in zip(owners, entries, strict=False)
            if entry.size and entry.item_bytes
        ]
    return 0, [
        Buffer("state", i, "bytes", Region(entry.address, entry.size), entry.item_bytes, None)
        for i, entry in enumerate(entries)
        if entry.size and entry.item_bytes
    ]


def _attention(
    leaf: Leaf, entries: list[Entry], rows_per_page: int, scales: bool = False
) -> Iterator[Buffer]:
    latent = isinstance(leaf.pool, MLAKVView)
    owners = [(name, layer) for name in (["latent"] if latent else "kv") for layer in leaf.layers]
    if len(owners) != len(entries):
        raise refusal(
            f"{type(leaf.pool).__name__} with {len(entries)} buffers for {len(leaf.layers)} layers"
        )
    dtype = "scale" if scales else str(leaf.pool.dtype).removeprefix("torch.")
    order = "nhd" if scales else getattr(leaf.pool, "kv_cache_layout", "nhd")
    for (name, layer), entry in zip(owners, entries, strict=True):
        if entry.size:
            units, local = (1, 1) if latent else (leaf.heads, leaf.pool.head_num)
            section = Section(units, entry.item_bytes // rows_per_page // local)
            yield _buffer(leaf, name, layer, dtype, entry, section, rows_per_page)._replace(
                order=order
            )


def _buffer(
    leaf: Leaf,
    name: str,
    layer: int,
    dtype: str,
    entry: Entry,
    section: Section,
    rows_per_page: int,
) -> Buffer:
    return Buffer(
        f"draft_{name}" if leaf.draft else name,
        layer,
        dtype,
        Region(entry.address, entry.size),
        entry.item_bytes // rows_per_page,
        (section,),
        draft=leaf.draft,
    )


def _leaf(pool: Any, heads: int, window: bool = False) -> Leaf:
    family = _family(pool)
    if family not in _WRAPPERS + _LEAVES:
        raise refusal(f"the KV pool {family}")
    if family == "SWAKVPool":
        layers = [layer for layer, (_, is_swa) in pool.layers_mapping.items() if is_swa == window]
        pool = pool.swa_kv_pool if window else pool.full_kv_pool
    elif family == "HybridLinearKVPool":
        layers, pool = list(pool.full_attention_layer_id_mapping), pool.full_kv_pool
    else:
        layers = list(range(pool.start_layer, pool.start_layer + pool.layer_num))
    if _family(pool) not in _LEAVES:
        raise refusal(f"the KV pool {_family(pool)}")
    return Leaf(pool, layers, heads)


def _family(pool: Any) -> str:
    """SGLang's own class. A platform's subclass keeps its layout; SGLang's subclasses do not."""
    own = (kind for kind in type(pool).__mro__ if kind.__module__.startswith("sglang."))
    return next(own, type(pool)).__name__


def _row_tokens(leaf: Leaf, page_size: int) -> int:
    order = getattr(leaf.pool, "kv_cache_layout", "nhd")
    if order not in ("nhd", "vectorized_5d"):
        raise refusal(f"the KV layout {order}")
    return 1 if order == "nhd" else page_size
