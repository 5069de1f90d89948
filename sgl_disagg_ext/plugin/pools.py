"""Describes SGLang's pools as a layout, and checks the description against their real sizes.

A kind of state that we serve has one entry in `STATES`. `pool_classes.py` has the pool classes.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from sgl_disagg_ext.layout.geometry import Layout, Section
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.layout.survey import Buffer, Survey
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.groups import NO_GROUPS, Groups
from sgl_disagg_ext.plugin.listing import Entry, Listed, listed_streams
from sgl_disagg_ext.plugin.pool_classes import (
    POOLS,
    Leaf,
    OwnSurvey,
    attention_buffers,
    buffer_of,
    class_name,
    dtype_name,
    in_group,
    leaf_of,
    tokens_in_row,
)
from sgl_disagg_ext.plugin.recurrent import recurrent_buffers
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.plugin.unsupported import refusal

logger = logging.getLogger(__name__)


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
    leaf = leaf_of(pools.outer, pools.facts.window_kv_heads, window=True)
    return leaf._replace(group=pools.groups.cp)


def _window(pools: Pools, entries: list[Entry]) -> Described:
    leaf = _window_leaf(pools)
    row_tokens = tokens_in_row(leaf, pools.page_size)
    return row_tokens, attention_buffers(leaf, entries, pools.page_size // row_tokens)


def _scales(pools: Pools, entries: list[Entry], window: bool = False) -> Described:
    leaf = _window_leaf(pools) if window else pools.leaves[0]
    # Interleaved scales keep each head's page together, so only whole pages can be moved.
    row_tokens = pools.page_size if getattr(leaf.pool, "mxfp8_sf_interleaved", False) else 1
    return row_tokens, attention_buffers(leaf, entries, pools.page_size // row_tokens, scales=True)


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
            buffers.append(buffer_of(leaf, "index", layer, "uint8", entry, section, rows))
    return pools.page_size, buffers


def _minimax_dense(pools: Pools, entries: list[Entry]) -> Iterable[Buffer]:
    layers = sorted(pools.outer._dense_layer_ids)
    return attention_buffers(pools.leaves[0]._replace(layers=layers), entries, pools.page_size)


def _minimax_index(pools: Pools, entries: list[Entry]) -> Iterable[Buffer]:
    """It has one head, so every rank holds all of it, beside KV heads that are split."""
    leaf, rows = pools.leaves[0], pools.page_size
    dtype = dtype_name(pools.outer.index_k_pool)
    for layer, entry in zip(pools.outer.index_k_layer_id_mapping, entries, strict=True):
        yield buffer_of(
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
    kind, page_size = POOLS[class_name(pool)], kv_args.page_size
    if groups.dcp > 1:
        _require_fit_for_dcp(pool, listed)
    if isinstance(kind, OwnSurvey):
        shared = shared | kind.survey(survey, listed, pool, draft_pool, page_size)
    else:
        leaves = [leaf_of(pool, facts.kv_heads)]
        if kv_args.num_draft_entries:
            leaves.append(leaf_of(draft_pool, facts.draft_kv_heads)._replace(draft=True))
        leaves = [in_group(leaf, leaves[0], groups) for leaf in leaves]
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
    return layout, survey.regions


def _require_fit_for_dcp(pool: Any, listed: list[Listed]) -> None:
    inner = class_name(getattr(pool, "full_kv_pool", pool))
    plain = inner in ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool")
    states = {stream.kind for stream in listed[1:]}
    if others := ([] if plain else [inner]) + sorted(states - {"mamba", "dsa"}):
        raise refusal(f"decode context parallelism with {', '.join(others)}")
    if release().spreads_the_index_by_token():
        raise refusal("decode context parallelism that spreads the sparse-attention index")


def _by_layer(listed: list[Listed], pools: Pools, draft_entries: int) -> Iterator[Described]:
    kv, *states = listed
    split, row_tokens = (
        len(kv.entries) - draft_entries,
        tokens_in_row(pools.leaves[0], pools.page_size),
    )
    if any(tokens_in_row(leaf, pools.page_size) != row_tokens for leaf in pools.leaves):
        raise refusal("a draft whose KV layout differs from the target's")
    buffers: list[Buffer] = []
    for leaf, entries in zip(pools.leaves, (kv.entries[:split], kv.entries[split:]), strict=False):
        page_size = leaf.pool.page_size if pools.groups.dcp > 1 else pools.page_size
        buffers += attention_buffers(leaf, entries, page_size // row_tokens)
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
