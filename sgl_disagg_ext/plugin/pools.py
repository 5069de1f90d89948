"""Describes SGLang's pools as a layout, and checks the description against their real sizes.

A pool class that we serve has one entry in `POOLS`, and a kind of state has one in `STATES`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from sgl_disagg_ext.layout.geometry import KV, Layout, Section
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.layout.survey import Buffer, Survey
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.recurrent import recurrent_buffers
from sgl_disagg_ext.plugin.unsupported import refusal

logger = logging.getLogger(__name__)


class Attention(NamedTuple):
    """A pool with a buffer for each of `parts` in each layer."""

    parts: tuple[str, ...]
    split_by_head: bool


def _inside_hybrid(pool: Any, window: bool) -> tuple[Any, list[int]]:
    return pool.full_kv_pool, list(pool.full_attention_layer_id_mapping)


def _inside_swa(pool: Any, window: bool) -> tuple[Any, list[int]]:
    layers = [layer for layer, (_, is_swa) in pool.layers_mapping.items() if is_swa == window]
    return pool.swa_kv_pool if window else pool.full_kv_pool, layers


# By SGLang's class name. A pool that wraps others has a function, which finds the inner pool of
# the full or the window layers, and those layers' numbers.
POOLS: dict[str, Attention | Callable[[Any, bool], tuple[Any, list[int]]]] = {
    "MHATokenToKVPool": Attention(("k", "v"), split_by_head=True),
    "MHATokenToKVPoolMXFP8": Attention(("k", "v"), split_by_head=True),
    "MLATokenToKVPool": Attention(("latent",), split_by_head=False),
    "DSATokenToKVPool": Attention(("latent",), split_by_head=False),
    "HybridLinearKVPool": _inside_hybrid,
    "SWAKVPool": _inside_swa,
}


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


class Pools(NamedTuple):
    """`leaves` are the full-attention pools of the target and, if there is one, the draft."""

    outer: Any
    leaves: list[Leaf]
    facts: ModelFacts
    page_size: int


# The tokens in a row of a stream, and the stream's buffers.
Described = tuple[int, Iterable[Buffer]]


def _window(pools: Pools, entries: list[Entry]) -> Described:
    leaf = _leaf(pools.outer, pools.facts.window_kv_heads, window=True)
    row_tokens = _row_tokens(leaf, pools.page_size)
    return row_tokens, _attention(leaf, entries, pools.page_size // row_tokens)


def _scales(pools: Pools, entries: list[Entry], window: bool = False) -> Described:
    leaf = _leaf(pools.outer, pools.facts.window_kv_heads, True) if window else pools.leaves[0]
    # Interleaved scales keep each head's page together, so only whole pages can be moved.
    row_tokens = pools.page_size if getattr(leaf.pool, "mxfp8_sf_interleaved", False) else 1
    return row_tokens, _attention(leaf, entries, pools.page_size // row_tokens, scales=True)


def _sparse_index(pools: Pools, entries: list[Entry]) -> Described:
    """A page is all its keys and then all their scales, so only whole pages can be moved."""
    owners = [(leaf, layer) for leaf in pools.leaves for layer in leaf.layers]
    return pools.page_size, (
        _buffer(leaf, "index", layer, "uint8", entry, Section(1, entry.item_bytes), 1)
        for (leaf, layer), entry in zip(owners, entries, strict=False)
        if entry.size and entry.item_bytes
    )


def _opaque(pools: Pools, entries: list[Entry]) -> Described:
    return 0, (
        Buffer("state", i, "bytes", Region(entry.address, entry.size), entry.item_bytes, None)
        for i, entry in enumerate(entries)
        if entry.size and entry.item_bytes
    )


# By the value of SGLang's `StateType`. Any other state is opaque, and is copied whole.
STATES: dict[str, Callable[[Pools, list[Entry]], Described]] = {
    "mamba": lambda pools, _: (0, recurrent_buffers(pools.outer.mamba_pool, pools.facts)),
    "swa": _window,
    "block_scale": _scales,
    "block_scale_swa": partial(_scales, window=True),
    "dsa": _sparse_index,
}


def describe(
    kv_args: Any, pool: Any, draft_pool: Any, facts: ModelFacts, tp_size: int, aux: dict[str, int]
) -> tuple[Layout, Regions]:
    page_size, leaves, survey = kv_args.page_size, [_leaf(pool, facts.kv_heads)], Survey(tp_size)
    if draft_pool is not None:
        leaves.append(_leaf(draft_pool, facts.draft_kv_heads)._replace(draft=True))
    listed = list(map(Entry, kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens))
    split = len(listed) - kv_args.num_draft_entries
    row_tokens = _row_tokens(leaves[0], page_size)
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
        state = STATES.get(kind.value, _opaque)(Pools(pool, leaves, facts, page_size), entries)
        survey.add(f"{kind.value}{kv_args.state_types[:index].count(kind) or ''}", *state)
    for name in survey.opaque:
        logger.warning("%s is copied whole, so both servers need the same TP size.", name)
    return Layout(facts.shared, tp_size, page_size, tuple(survey.streams), aux), survey.regions


def plain_indices(kinds: Sequence[Any], payloads: Sequence[Any] | None) -> list[Any]:
    """SGLang's payloads as plain index lists. A DSA tail names its row first, then a part of it."""
    return [
        payload[:1] if kind == "dsa_tail" and payload is not None else payload
        for kind, payload in zip(kinds, () if payloads is None else payloads, strict=False)
    ]


def _attention(
    leaf: Leaf, entries: list[Entry], rows_per_page: int, scales: bool = False
) -> Iterator[Buffer]:
    kind = POOLS[_class_name(leaf.pool)]
    if not isinstance(kind, Attention):
        raise refusal(f"the KV pool {_class_name(leaf.pool)} inside another")
    owners = [(name, layer) for name in kind.parts for layer in leaf.layers]
    if len(owners) != len(entries):
        raise refusal(
            f"{type(leaf.pool).__name__} with {len(entries)} buffers for {len(leaf.layers)} layers"
        )
    dtype = "scale" if scales else str(leaf.pool.dtype).removeprefix("torch.")
    order = "nhd" if scales else getattr(leaf.pool, "kv_cache_layout", "nhd")
    units, local = (leaf.heads, leaf.pool.head_num) if kind.split_by_head else (1, 1)
    for (name, layer), entry in zip(owners, entries, strict=True):
        if entry.size:
            section = Section(units, entry.item_bytes // rows_per_page // local)
            buffer = _buffer(leaf, name, layer, dtype, entry, section, rows_per_page)
            yield buffer._replace(order=order)


def _buffer(
    leaf: Leaf, name: str, layer: int, dtype: str, entry: Entry, section: Section, rows: int
) -> Buffer:
    """`rows` is the number of rows in a page."""
    part, region = f"draft_{name}" if leaf.draft else name, Region(entry.address, entry.size)
    return Buffer(
        part, layer, dtype, region, entry.item_bytes // rows, (section,), draft=leaf.draft
    )


def _leaf(pool: Any, heads: int, window: bool = False) -> Leaf:
    kind = POOLS[_class_name(pool)]
    if isinstance(kind, Attention):
        return Leaf(pool, range(pool.start_layer, pool.start_layer + pool.layer_num), heads)
    return Leaf(*kind(pool, window), heads)


def _class_name(pool: Any) -> str:
    """SGLang's own class. A platform's subclass keeps its layout; SGLang's subclasses do not."""
    own = (kind for kind in type(pool).__mro__ if kind.__module__.startswith("sglang."))
    if (name := next(own, type(pool)).__name__) not in POOLS:
        raise refusal(f"the KV pool {name}")
    return name


def _row_tokens(leaf: Leaf, page_size: int) -> int:
    order = getattr(leaf.pool, "kv_cache_layout", "nhd")
    if order not in ("nhd", "vectorized_5d"):
        raise refusal(f"the KV layout {order}")
    return 1 if order == "nhd" else page_size
