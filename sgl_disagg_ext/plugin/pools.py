"""Describes SGLang's pools as a layout, and checks the description against their real sizes.

A pool class that we serve has one entry in `POOLS`, and a kind of state has one in `STATES`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from sgl_disagg_ext.layout.geometry import GROUPED, Layout, Section
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.layout.survey import Buffer, Survey
from sgl_disagg_ext.plugin import _deepseek_v4
from sgl_disagg_ext.plugin._groups import NO_GROUPS, Groups
from sgl_disagg_ext.plugin._listing import Entry, Listed, listed_streams
from sgl_disagg_ext.plugin._release import release
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.recurrent import recurrent_buffers
from sgl_disagg_ext.plugin.unsupported import refusal

logger = logging.getLogger(__name__)


class Attention(NamedTuple):
    """A pool with a buffer for each of `parts` in each layer."""

    parts: tuple[str, ...]
    split_by_head: bool
    # The pool's attribute for each of `parts`, where SGLang's own list is wrong.
    attributes: tuple[str, ...] = ()
    # What the ranks of a group deal out between them, if each does not hold everything.
    deals_out: Literal["pages", "layers"] | None = None


class OwnSurvey(NamedTuple):
    """A pool whose buffers are not listed by layer. `survey` describes all its streams."""

    survey: Callable[[Survey, Sequence[Listed], Any, Any, int], dict[str, str]]


def _inside_hybrid(pool: Any, window: bool) -> tuple[Any, list[int]]:
    return pool.full_kv_pool, list(pool.full_attention_layer_id_mapping)


def _inside_swa(pool: Any, window: bool) -> tuple[Any, list[int]]:
    layers = [layer for layer, (_, is_swa) in pool.layers_mapping.items() if is_swa == window]
    return pool.swa_kv_pool if window else pool.full_kv_pool, layers


def _inside_minimax(pool: Any, window: bool) -> tuple[Any, list[int]]:
    """SGLang lists the dense layers as a state."""
    return pool.main_pool, sorted(pool.sparse_layer_id_mapping)


# By SGLang's class name. A pool that wraps others has a function, which finds the inner pool of
# the full or the window layers, and those layers' numbers.
POOLS: dict[str, Attention | OwnSurvey | Callable[[Any, bool], tuple[Any, list[int]]]] = {
    "MHATokenToKVPool": Attention(("k", "v"), split_by_head=True),
    "MHATokenToKVPoolMXFP8": Attention(("k", "v"), split_by_head=True),
    "MLATokenToKVPool": Attention(("latent",), split_by_head=False),
    # SGLang lists these rows at twice their size, and leaves their scales out.
    "MLATokenToKVPoolFP4": Attention(("latent", "scale"), False, ("kv_buffer", "kv_scale_buffer")),
    "DSATokenToKVPool": Attention(("latent",), split_by_head=False),
    "PageInterleaveMHATokenToKVPool": Attention(("k", "v"), True, deals_out="pages"),
    "PageInterleaveMLATokenToKVPool": Attention(("latent",), False, deals_out="pages"),
    "PageInterleaveDSATokenToKVPool": Attention(("latent",), False, deals_out="pages"),
    "LayerSplitDSATokenToKVPool": Attention(("latent",), False, deals_out="layers"),
    "HybridLinearKVPool": _inside_hybrid,
    "SWAKVPool": _inside_swa,
    "MiniMaxSparseKVPool": _inside_minimax,
    "DeepSeekV4TokenToKVPool": OwnSurvey(_deepseek_v4.survey),
}


class Leaf(NamedTuple):
    """A pool of attention layers."""

    pool: Any
    layers: Sequence[int]
    heads: int
    draft: bool = False
    # This many neighbouring ranks hold the same heads. They may take turns to hold a page or token.
    group: int = 1
    turn: Literal["page", "token"] | None = None


class Pools(NamedTuple):
    """`leaves` are the full-attention pools of the target and, if there is one, the draft."""

    outer: Any
    leaves: list[Leaf]
    facts: ModelFacts
    page_size: int
    recurrent: Any = None
    groups: Groups = NO_GROUPS


# The tokens in a row of a stream, and the stream's buffers.
Described = tuple[int, Iterable[Buffer]]


def _window_leaf(pools: Pools) -> Leaf:
    leaf = _leaf(pools.outer, pools.facts.window_kv_heads, window=True)
    return leaf._replace(group=pools.groups.cp)


def _window(pools: Pools, entries: list[Entry]) -> Described:
    leaf = _window_leaf(pools)
    row_tokens = _row_tokens(leaf, pools.page_size)
    return row_tokens, _attention(leaf, entries, pools.page_size // row_tokens)


def _scales(pools: Pools, entries: list[Entry], window: bool = False) -> Described:
    leaf = _window_leaf(pools) if window else pools.leaves[0]
    # Interleaved scales keep each head's page together, so only whole pages can be moved.
    row_tokens = pools.page_size if getattr(leaf.pool, "mxfp8_sf_interleaved", False) else 1
    return row_tokens, _attention(leaf, entries, pools.page_size // row_tokens, scales=True)


def _sparse_index(pools: Pools, entries: list[Entry]) -> Described:
    """A page is all its keys and then all their scales, so only whole pages can be moved."""
    # Each DCP rank keeps the index of every token.
    leaves = [leaf._replace(turn=None) if leaf.turn == "token" else leaf for leaf in pools.leaves]
    owners = [(leaf, layer) for leaf in leaves for layer in leaf.layers]
    buffers = []
    for (leaf, layer), entry in zip(owners, entries, strict=False):
        if entry.size and entry.item_bytes:
            # Under DCP, SGLang lists several of a draft's pages as one.
            rows = leaf.pool.page_size // pools.page_size
            section = Section(1, entry.item_bytes // rows)
            buffers.append(_buffer(leaf, "index", layer, "uint8", entry, section, rows))
    return pools.page_size, buffers


def _minimax_dense(pools: Pools, entries: list[Entry]) -> Iterable[Buffer]:
    layers = sorted(pools.outer._dense_layer_ids)
    return _attention(pools.leaves[0]._replace(layers=layers), entries, pools.page_size)


def _minimax_index(pools: Pools, entries: list[Entry]) -> Iterable[Buffer]:
    """It has one head, so every rank holds all of it, beside KV heads that are split."""
    leaf, rows = pools.leaves[0], pools.page_size
    dtype = _dtype_name(pools.outer.index_k_pool)
    for layer, entry in zip(pools.outer.index_k_layer_id_mapping, entries, strict=True):
        yield _buffer(
            leaf, "index", layer, dtype, entry, Section(1, entry.item_bytes // rows), rows
        )


def _recurrent(pools: Pools, entries: list[Entry]) -> Described:
    buffers = recurrent_buffers(pools.recurrent, pools.facts)
    return 0, (buffer._replace(group=pools.groups.state) for buffer in buffers)


def _opaque(pools: Pools, entries: list[Entry]) -> Described:
    return 0, (
        Buffer("state", i, "bytes", Region(entry.address, entry.size), entry.item_bytes, None)
        for i, entry in enumerate(entries)
        if entry.size and entry.item_bytes
    )


# By the value of SGLang's `StateType`. Any other state is opaque, and is copied whole.
STATES: dict[str, Callable[[Pools, list[Entry]], Described]] = {
    "mamba": _recurrent,
    "swa": _window,
    "block_scale": _scales,
    "block_scale_swa": partial(_scales, window=True),
    "dsa": _sparse_index,
}
# These states lie in the KV's own pages, so they are sent with each chunk of the KV.
PART_OF_KV: dict[str, Callable[[Pools, list[Entry]], Iterable[Buffer]]] = {
    "minimax_dense_kv": _minimax_dense,
    "minimax_index_k": _minimax_index,
}


def describe(
    kv_args: Any,
    pool: Any,
    draft_pool: Any,
    facts: ModelFacts,
    tp_size: int,
    aux: dict[str, int],
    recurrent_pool: Any = None,
    groups: Groups = NO_GROUPS,
) -> tuple[Layout, Regions]:
    """`recurrent_pool` is needed where the KV pool does not hold the model's recurrent state."""
    listed, survey, shared = list(listed_streams(kv_args)), Survey(tp_size), facts.shared
    kind, page_size = POOLS[_class_name(pool)], kv_args.page_size
    if groups.dcp > 1:
        _require_fit_for_dcp(pool, listed)
    if isinstance(kind, OwnSurvey):
        shared = shared | kind.survey(survey, listed, pool, draft_pool, page_size)
    else:
        leaves = [_leaf(pool, facts.kv_heads)]
        if kv_args.num_draft_entries:
            leaves.append(_leaf(draft_pool, facts.draft_kv_heads)._replace(draft=True))
        leaves = [_in_group(leaf, leaves[0], groups) for leaf in leaves]
        recurrent_pool = getattr(pool, "mamba_pool", recurrent_pool)
        pools = Pools(pool, leaves, facts, page_size, recurrent_pool, groups)
        streams = _by_layer(listed, pools, kv_args.num_draft_entries)
        for stream, described in zip(listed, streams, strict=True):
            # DCP widens the KV's pages, but not those of the index.
            narrow = groups.dcp > 1 and stream.kind == "dsa"
            survey.add(stream.name, *described, page_size=page_size if narrow else 0)
    for name in survey.opaque:
        if groups != NO_GROUPS:
            raise refusal(f"context parallelism with {name}, whose split between ranks is unknown")
        logger.warning("%s is copied whole, so both servers need the same TP size.", name)
    layout = Layout(shared, tp_size, page_size * groups.dcp, tuple(survey.streams), aux)
    if layout.has_groups():
        layout = replace(layout, model=shared | {GROUPED: "a kind that release 0.1.0 lacks"})
    return layout, survey.regions


def _require_fit_for_dcp(pool: Any, listed: list[Listed]) -> None:
    inner = _class_name(getattr(pool, "full_kv_pool", pool))
    plain = inner in ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool")
    states = {stream.kind for stream in listed[1:]}
    if others := ([] if plain else [inner]) + sorted(states - {"mamba", "dsa"}):
        raise refusal(f"decode context parallelism with {', '.join(others)}")
    if release().spreads_the_index_by_token():
        raise refusal("decode context parallelism that spreads the sparse-attention index")


def _in_group(leaf: Leaf, target: Leaf, groups: Groups) -> Leaf:
    kind = POOLS[_class_name(leaf.pool)]
    if isinstance(kind, Attention) and kind.deals_out == "pages":
        return leaf._replace(group=leaf.pool.shard_size, turn="page")
    # Most drafts stay outside DCP, and then have a row for every token of the group.
    if groups.dcp > 1 and leaf.pool.size < target.pool.size * groups.dcp:
        return leaf._replace(group=groups.dcp, turn="token")
    if groups.cp > 1 and leaf.draft and isinstance(kind, Attention) and kind.split_by_head:
        # SGLang spreads some of these over the CP ranks, and not others.
        raise refusal("a draft with KV heads beside prefill context parallelism")
    return leaf._replace(group=groups.cp)


def _by_layer(listed: list[Listed], pools: Pools, draft_entries: int) -> Iterator[Described]:
    kv, *states = listed
    split, row_tokens = (
        len(kv.entries) - draft_entries,
        _row_tokens(pools.leaves[0], pools.page_size),
    )
    if any(_row_tokens(leaf, pools.page_size) != row_tokens for leaf in pools.leaves):
        raise refusal("a draft whose KV layout differs from the target's")
    buffers: list[Buffer] = []
    for leaf, entries in zip(pools.leaves, (kv.entries[:split], kv.entries[split:]), strict=False):
        page_size = leaf.pool.page_size if pools.groups.dcp > 1 else pools.page_size
        buffers += _attention(leaf, entries, page_size // row_tokens)
    for state in states:
        if state.kind in PART_OF_KV:
            buffers += PART_OF_KV[state.kind](pools, state.entries)
    yield row_tokens, buffers
    for state in states:
        describer = STATES.get(state.kind, _opaque)
        yield (1, ()) if state.kind in PART_OF_KV else describer(pools, state.entries)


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
    if kind.attributes:
        tensors = [tensor for name in kind.attributes for tensor in getattr(leaf.pool, name)]
        entries = [Entry(t.data_ptr(), t.nbytes, t[0].nbytes * rows_per_page) for t in tensors]
    owners = [(name, layer) for name in kind.parts for layer in leaf.layers]
    if len(owners) != len(entries):
        raise refusal(
            f"{type(leaf.pool).__name__} with {len(entries)} buffers for {len(leaf.layers)} layers"
        )
    dtype = "scale" if scales else _dtype_name(leaf.pool)
    order = "nhd" if scales else getattr(leaf.pool, "kv_cache_layout", "nhd")
    units, local = (leaf.heads, leaf.pool.head_num) if kind.split_by_head else (1, 1)
    for (name, layer), entry in zip(owners, entries, strict=True):
        if entry.size:
            section = Section(units, entry.item_bytes // rows_per_page // local)
            buffer = _buffer(leaf, name, layer, dtype, entry, section, rows_per_page)
            yield buffer._replace(order=order)


def _dtype_name(holder: Any) -> str:
    return str(holder.dtype).removeprefix("torch.")


def _buffer(
    leaf: Leaf, name: str, layer: int, dtype: str, entry: Entry, section: Section, rows: int
) -> Buffer:
    """`rows` is the number of rows in a page."""
    part, region = f"draft_{name}" if leaf.draft else name, Region(entry.address, entry.size)
    buffer = Buffer(part, layer, dtype, region, entry.item_bytes // rows, (section,))
    stripe_rows = {"page": rows, "token": 1, None: 0}[leaf.turn]
    # Every rank holds all of a single unit anyway, so it needs no group.
    group = leaf.group if stripe_rows or section.units > 1 else 1
    return buffer._replace(draft=leaf.draft, group=group, stripe_rows=stripe_rows)


def _leaf(pool: Any, heads: int, window: bool = False) -> Leaf:
    kind = POOLS[_class_name(pool)]
    if isinstance(kind, Attention):
        layers = range(pool.start_layer, pool.start_layer + pool.layer_num)
        if kind.deals_out == "layers":
            layers = layers[slice(*pool._owned_local_layer_range())]
        return Leaf(pool, layers, heads)
    if isinstance(kind, OwnSurvey):
        raise refusal(f"a draft in {_class_name(pool)} beside another pool")
    inner, numbers = kind(pool, window)
    if getattr(inner, "layer_shard_enabled", False):
        raise refusal(f"the DSA layer split inside {_class_name(pool)}")
    return Leaf(inner, numbers, heads)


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
