"""Gives a layout the groups and the stages that context and pipeline parallelism make."""

from itertools import accumulate, pairwise

from msgspec.structs import replace

from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Stream
from sgl_disagg_ext.tools.planning.layouts import INDEX
from sgl_disagg_ext.tools.planning.model import Latent, Model
from sgl_disagg_ext.tools.planning.wishes import Server


def token_ranks(model: Model, server: Server) -> int:
    """The ranks that take turns to hold a request's tokens."""
    if not server.kv_sharding:
        return server.dcp
    among_tp = isinstance(model.attention, Latent) and server.attn_cp == 1
    return server.attention_tp if among_tp else server.attn_cp


def stages_of(layout: Layout, model: Model, server: Server) -> list[Layout]:
    """One layout for each stage. The CP ranks of a layer split count as stages."""
    if server.layer_split:
        layout = replace(layout, tp_size=server.head_ranks)
    else:
        streams = tuple(_grouped(stream, model, server, layout) for stream in layout.streams)
        layout = replace(layout, streams=streams, page_size=layout.page_size * server.dcp)
    # SGLang gives the spare layers to a pipeline's last stages, but to a layer split's first ranks.
    sizes = _even_parts(model.depth, server.pp)[::-1]
    if server.layer_split:
        sizes = [size for stage in sizes for size in _even_parts(stage, server.attn_cp)]
    spans = list(pairwise(accumulate(sizes, initial=0)))
    return [_only(layout, range(*span), span is spans[-1]) for span in spans]


def _even_parts(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _grouped(stream: Stream, model: Model, server: Server, layout: Layout) -> Stream:
    ranks = token_ranks(model, server)

    def grouped(part: Part) -> Part:
        if server.kv_sharding and ranks > 1:
            return replace(part, group=ranks, stripe_rows=layout.page_size // stream.row_tokens)
        # Under DCP each rank keeps all of the DSA index, and of any draft but a plain MLA one.
        is_spread = not part.draft or (part.name == "draft_latent" and not model.index_layers)
        if server.dcp > 1 and stream.name == KV and is_spread:
            return replace(part, group=ranks, stripe_rows=1)
        is_split = any(section.units > 1 for section in part.sections)
        return replace(part, group=server.attn_cp) if is_split else part

    page_size = layout.page_size if server.dcp > 1 and stream.name == INDEX else 0
    return replace(stream, parts=tuple(map(grouped, stream.parts)), page_size=page_size)


def _only(layout: Layout, layers: range, is_last: bool) -> Layout:
    """The last stage has the draft."""

    def kept(part: Part) -> Part:
        own = (layer for layer in part.layers if (is_last if part.draft else layer in layers))
        return replace(part, layers=tuple(own))

    streams = (
        replace(stream, parts=tuple(part for part in map(kept, stream.parts) if part.layers))
        for stream in layout.streams
    )
    return replace(layout, streams=tuple(streams))
