"""The pool classes that we serve, each with one entry in `POOLS`, and their layers' buffers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sgl_disagg_ext.layout.geometry import Section
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.layout.survey import Buffer, Survey
from sgl_disagg_ext.plugin import deepseek_v4
from sgl_disagg_ext.plugin.groups import Groups
from sgl_disagg_ext.plugin.listing import Entry, Listed
from sgl_disagg_ext.plugin.unsupported import refusal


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
    "DeepSeekV4TokenToKVPool": OwnSurvey(deepseek_v4.survey),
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


def in_group(leaf: Leaf, target: Leaf, groups: Groups) -> Leaf:
    kind = POOLS[class_name(leaf.pool)]
    if isinstance(kind, Attention) and kind.deals_out == "pages":
        return leaf._replace(group=leaf.pool.shard_size, turn="page")
    # Most drafts stay outside DCP, and then have a row for every token of the group.
    if groups.dcp > 1 and leaf.pool.size < target.pool.size * groups.dcp:
        return leaf._replace(group=groups.dcp, turn="token")
    if groups.cp > 1 and leaf.draft and isinstance(kind, Attention) and kind.split_by_head:
        # SGLang spreads some of these over the CP ranks, and not others.
        raise refusal("a draft with KV heads beside prefill context parallelism")
    return leaf._replace(group=groups.cp)


def attention_buffers(
    leaf: Leaf, entries: list[Entry], rows_per_page: int, scales: bool = False
) -> Iterator[Buffer]:
    kind = POOLS[class_name(leaf.pool)]
    if not isinstance(kind, Attention):
        raise refusal(f"the KV pool {class_name(leaf.pool)} inside another")
    if kind.attributes:
        tensors = [tensor for name in kind.attributes for tensor in getattr(leaf.pool, name)]
        entries = [Entry(t.data_ptr(), t.nbytes, t[0].nbytes * rows_per_page) for t in tensors]
    owners = [(name, layer) for name in kind.parts for layer in leaf.layers]
    if len(owners) != len(entries):
        raise refusal(
            f"{type(leaf.pool).__name__} with {len(entries)} buffers for {len(leaf.layers)} layers"
        )
    dtype = "scale" if scales else dtype_name(leaf.pool)
    order = "nhd" if scales else getattr(leaf.pool, "kv_cache_layout", "nhd")
    units, local = (leaf.heads, leaf.pool.head_num) if kind.split_by_head else (1, 1)
    for (name, layer), entry in zip(owners, entries, strict=True):
        if entry.size:
            section = Section(units, entry.item_bytes // rows_per_page // local)
            buffer = buffer_of(leaf, name, layer, dtype, entry, section, rows_per_page)
            yield buffer._replace(order=order)


def dtype_name(holder: Any) -> str:
    return str(holder.dtype).removeprefix("torch.")


def buffer_of(
    leaf: Leaf, name: str, layer: int, dtype: str, entry: Entry, section: Section, rows: int
) -> Buffer:
    """`rows` is the number of rows in a page."""
    part, region = f"draft_{name}" if leaf.draft else name, Region(entry.address, entry.size)
    buffer = Buffer(part, layer, dtype, region, entry.item_bytes // rows, (section,))
    stripe_rows = {"page": rows, "token": 1, None: 0}[leaf.turn]
    # Every rank holds all of a single unit anyway, so it needs no group.
    group = leaf.group if stripe_rows or section.units > 1 else 1
    return buffer._replace(draft=leaf.draft, group=group, stripe_rows=stripe_rows)


def leaf_of(pool: Any, heads: int, window: bool = False) -> Leaf:
    kind = POOLS[class_name(pool)]
    if isinstance(kind, Attention):
        layers = range(pool.start_layer, pool.start_layer + pool.layer_num)
        if kind.deals_out == "layers":
            layers = layers[slice(*pool._owned_local_layer_range())]
        return Leaf(pool, layers, heads)
    if isinstance(kind, OwnSurvey):
        raise refusal(f"a draft in {class_name(pool)} beside another pool")
    inner, numbers = kind(pool, window)
    if getattr(inner, "layer_shard_enabled", False):
        raise refusal(f"the DSA layer split inside {class_name(pool)}")
    return Leaf(inner, numbers, heads)


def class_name(pool: Any) -> str:
    """SGLang's own class. A platform's subclass keeps its layout; SGLang's subclasses do not."""
    own = (kind for kind in type(pool).__mro__ if kind.__module__.startswith("sglang."))
    if (name := next(own, type(pool)).__name__) not in POOLS:
        raise refusal(f"the KV pool {name}")
    return name


def tokens_in_row(leaf: Leaf, page_size: int) -> int:
    order = getattr(leaf.pool, "kv_cache_layout", "nhd")
    if order not in ("nhd", "vectorized_5d"):
        raise refusal(f"the KV layout {order}")
    return 1 if order == "nhd" else page_size
