"""Checks what a prefill rank offers against what decode expects, and cuts it into chunks."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk, PathRule, direct_chunks, packed_chunks
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import ceil_div, check_rows, run_breaks, state_rows
from sgl_disagg_ext.protocol._facts import require_same
from sgl_disagg_ext.protocol.incoming import Arrival, PrefillMember
from sgl_disagg_ext.protocol.messages import Ready, Span


def accept_offer(
    member: PrefillMember, ready: Ready, layout: Layout, targets: AddressMap, rule: PathRule
) -> list[Chunk]:
    """Each position is accepted once, in order, and the last offer must leave none out."""
    if member.state == "offered":
        raise ProtocolError("more was offered after the last offer")
    if ready.tokens is not None:
        _learn_length(member, ready.tokens, layout, targets)
    if not member.offered:
        member.rotation = ready.rotation
    chunks: list[Chunk] = []
    for span in ready.spans:
        chunks += _cut(member, span, _first_new_position(member, span, layout), rule)
    if ready.tokens is not None:
        _check_complete(member)
        _take_aux(member, ready.aux, layout)
        member.on("last_offer")
    return chunks


def trim_to_offer(arrival: Arrival) -> None:
    """An early grant covers whole pages, and prefill has written only as far as the prompt goes."""
    member, stream = arrival.member, arrival.band.stream
    offered, chunk = member.offered.get(stream, 0), arrival.chunk
    if chunk.start >= offered or (chunk.stop > offered and member.state != "offered"):
        raise ProtocolError(f"write {arrival.number} ended before its positions were offered")
    arrival.chunk = chunk.ending_by(offered)
    arrival.rows = arrival.rows[: arrival.chunk.stop - chunk.start]


def _learn_length(member: PrefillMember, tokens: int, layout: Layout, targets: AddressMap) -> None:
    incoming = member.incoming
    if incoming.tokens is not None:
        if tokens != incoming.tokens:
            raise ProtocolError(f"prefill's ranks report {incoming.tokens} and {tokens} tokens")
        return
    require_same({"length": str(tokens)}, {"length": str(incoming.length or tokens)})
    suffix = tokens - incoming.prefix
    if suffix < 0 or ceil_div(suffix, layout.page_size) != incoming.pages:
        raise _different_prompt(member, f"{tokens}", layout)
    states = state_rows(layout, incoming.states, tokens)
    for stream, located in states.items():
        check_rows(stream, located.rows, targets.capacity[stream])
    kv_rows = ceil_div(tokens, layout.streams[0].row_tokens)
    furthest = max(other.offered.get(KV, 0) for other in incoming.members)
    if furthest > kv_rows:
        raise ProtocolError(f"KV was offered up to {furthest}, but the prompt ends at {kv_rows}")
    incoming.rows = {KV: incoming.rows[KV].clipped(0, kv_rows), **states}
    incoming.tokens = tokens


def _first_new_position(member: PrefillMember, span: Span, layout: Layout) -> int:
    own, stream = member.incoming.rows.get(span.stream), layout.stream(span.stream)
    if own is None or stream is None or span.start > span.stop:
        raise ProtocolError(f"{span.stream} was offered out of turn")
    if span.stream == KV:
        if span.start != member.offered.get(KV, own.start):
            raise ProtocolError(
                f"the KV that was offered from {span.start} leaves a gap or repeats"
            )
        if span.stop > own.stop:
            raise _different_prompt(member, f"at least {span.stop * stream.row_tokens}", layout)
    else:
        # Decode's first page may begin before the window. A later start would leave a hole.
        slack = layout.page_size // stream.row_tokens if stream.row_tokens else 1
        if (
            span.stream in member.offered
            or span.stop != own.stop
            or span.start - own.start >= slack
        ):
            raise LayoutError(
                f"the rows of {span.stream} differ: prefill has {span.start} to {span.stop}, "
                f"decode has {own.start} to {own.stop}"
            )
    member.offered[span.stream] = span.stop
    return max(span.start, own.start)


def _cut(member: PrefillMember, span: Span, first: int, rule: PathRule) -> Iterator[Chunk]:
    link, jumps = member.link, cache(lambda: _jumps(member, span, first))
    for index, band in enumerate(link.plan):
        if band.stream != span.stream:
            continue
        start, stop = (band.stripe.count_before(at, member.rotation) for at in (first, span.stop))
        member.incoming.expected_bytes += (stop - start) * len(band) * band.length
        if start == stop or index in member.granted_early:
            continue
        breaks = jumps() if band.stripe.ranks == 1 else _jumps_in_stripe(member, band, start, stop)
        if breaks is not None and rule.prefers_direct(band, stop - start, len(breaks) + 1):
            yield from direct_chunks(index, band, start, stop, breaks, link.chunks)
        else:
            sizes = link.slot_bytes, link.chunks.packed_bytes
            yield from packed_chunks(index, band, start, stop, *sizes)


def _jumps(member: PrefillMember, span: Span, start: int) -> Indices | None:
    """Where the rows of either side jump, if prefill has listed its own."""
    if span.breaks is None:
        return None
    rows = member.incoming.rows[span.stream].between(start, span.stop)
    breaks = np.union1d(np.array(span.breaks, dtype=np.int64), run_breaks(rows) + start)
    return breaks[(breaks > start) & (breaks < span.stop)]


def _jumps_in_stripe(member: PrefillMember, band: Band, start: int, stop: int) -> Indices:
    own = member.incoming.rows[band.stream]
    rows = band.stripe.target_rows(own.between, start, stop, member.rotation)
    return np.union1d(band.stripe.block_edges(start, stop), run_breaks(rows) + start)


def _check_complete(member: PrefillMember) -> None:
    for stream in {band.stream for band in member.link.plan}:
        own = member.incoming.rows[stream]
        reached = member.offered.get(stream, own.start)
        if reached != own.stop:
            raise ProtocolError(f"{stream} was offered up to {reached}, not {own.stop}")


def _take_aux(member: PrefillMember, row: bytes | None, layout: Layout) -> None:
    if member.link.aux is None:
        return
    expected = sum(layout.aux[name] for name in member.link.aux)
    if row is None or len(row) != expected:
        raise ProtocolError(f"the first token's metadata does not have {expected} bytes")
    offset = 0
    for name in member.link.aux:
        member.incoming.aux[name] = row[offset : offset + layout.aux[name]]
        offset += layout.aux[name]


def _different_prompt(member: PrefillMember, tokens: str, layout: Layout) -> LayoutError:
    incoming = member.incoming
    return LayoutError(
        f"the prompt's length differs: prefill has {tokens} tokens, decode has {incoming.prefix} "
        f"cached and {incoming.pages} pages of {layout.page_size}"
    )
