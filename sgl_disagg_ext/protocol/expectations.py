"""Checks what a prefill rank offers against what decode expects, and cuts it into chunks."""

from collections.abc import Iterator

import numpy as np

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk, PathRule, direct_chunks, packed_chunks
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.plan import bytes_per_row
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import ceil_div, check_rows, run_breaks, state_rows
from sgl_disagg_ext.protocol.incoming import Arrival, Leg
from sgl_disagg_ext.protocol.messages import Ready, Span


def accept_offer(
    leg: Leg, ready: Ready, layout: Layout, targets: AddressMap, rule: PathRule
) -> list[Chunk]:
    """Each position is accepted once, in order, and the last offer must leave none out."""
    if leg.heard_last:
        raise ProtocolError("more was offered after the last chunk")
    if ready.tokens is not None:
        _learn_length(leg, ready.tokens, layout, targets)
    chunks: list[Chunk] = []
    for span in ready.spans:
        chunks += _cut(leg, span, _first_new_position(leg, span, layout), rule)
    if ready.tokens is not None:
        _check_complete(leg)
        _take_aux(leg, ready.aux, layout)
        leg.heard_last = True
    return chunks


def trim_to_offer(arrival: Arrival) -> None:
    """An early grant covers whole pages, and prefill has written only as far as the prompt goes."""
    leg, stream = arrival.leg, arrival.band.stream
    offered, chunk = leg.offered.get(stream, 0), arrival.chunk
    if chunk.start >= offered or (chunk.stop > offered and not leg.heard_last):
        raise ProtocolError(f"write {arrival.number} ended before its positions were offered")
    arrival.chunk = chunk.ending_by(offered)
    arrival.rows = arrival.rows[: arrival.chunk.stop - chunk.start]


def _learn_length(leg: Leg, tokens: int, layout: Layout, targets: AddressMap) -> None:
    incoming = leg.incoming
    if incoming.tokens is not None:
        if tokens != incoming.tokens:
            raise ProtocolError(f"prefill's ranks report {incoming.tokens} and {tokens} tokens")
        return
    suffix = tokens - incoming.prefix
    if suffix < 0 or ceil_div(suffix, layout.page_size) != incoming.pages:
        raise _different_prompt(leg, f"{tokens}", layout)
    states = state_rows(layout, incoming.states, tokens)
    for stream, located in states.items():
        check_rows(stream, located.rows, targets.capacity[stream])
    kv_rows = ceil_div(tokens, layout.streams[0].row_tokens)
    furthest = max(other.offered.get(KV, 0) for other in incoming.legs)
    if furthest > kv_rows:
        raise ProtocolError(f"KV was offered up to {furthest}, but the prompt ends at {kv_rows}")
    incoming.rows = {KV: incoming.rows[KV].clipped(0, kv_rows), **states}
    incoming.tokens = tokens


def _first_new_position(leg: Leg, span: Span, layout: Layout) -> int:
    own, stream = leg.incoming.rows.get(span.stream), layout.stream(span.stream)
    if own is None or stream is None or span.start > span.stop:
        raise ProtocolError(f"{span.stream} was offered out of turn")
    if span.stream == KV:
        if span.start != leg.offered.get(KV, own.start):
            raise ProtocolError(
                f"the KV that was offered from {span.start} leaves a gap or repeats"
            )
        if span.stop > own.stop:
            raise _different_prompt(leg, f"at least {span.stop * stream.row_tokens}", layout)
    else:
        # Our first page may begin before the window does. Any more than that would be missing.
        slack = layout.page_size // stream.row_tokens if stream.row_tokens else 1
        if span.stream in leg.offered or span.stop != own.stop or span.start - own.start >= slack:
            raise LayoutError(
                f"the rows of {span.stream} differ: prefill has {span.start} to {span.stop}, "
                f"decode has {own.start} to {own.stop}"
            )
    leg.offered[span.stream] = span.stop
    return max(span.start, own.start)


def _cut(leg: Leg, span: Span, start: int, rule: PathRule) -> Iterator[Chunk]:
    if start == span.stop:
        return
    link, breaks = leg.link, None
    leg.incoming.expected_bytes += (span.stop - start) * bytes_per_row(link.plan, span.stream)
    for index, band in enumerate(link.plan):
        if band.stream != span.stream or index in leg.granted_early:
            continue
        if breaks is None and span.breaks is not None:
            rows = leg.incoming.rows[span.stream].between(start, span.stop)
            breaks = np.union1d(np.array(span.breaks, dtype=np.int64), run_breaks(rows) + start)
            breaks = breaks[(breaks > start) & (breaks < span.stop)]
        if breaks is not None and rule.prefers_direct(band, span.stop - start, len(breaks) + 1):
            yield from direct_chunks(index, band, start, span.stop, breaks, link.chunks)
        else:
            sizes = link.slot_bytes, link.chunks.packed_bytes
            yield from packed_chunks(index, band, start, span.stop, *sizes)


def _check_complete(leg: Leg) -> None:
    for stream in {band.stream for band in leg.link.plan}:
        own = leg.incoming.rows[stream]
        reached = leg.offered.get(stream, own.start)
        if reached != own.stop:
            raise ProtocolError(f"{stream} was offered up to {reached}, not {own.stop}")


def _take_aux(leg: Leg, row: bytes | None, layout: Layout) -> None:
    if leg.link.aux is None:
        return
    expected = sum(layout.aux[name] for name in leg.link.aux)
    if row is None or len(row) != expected:
        raise ProtocolError(f"the first token's metadata does not have {expected} bytes")
    offset = 0
    for name in leg.link.aux:
        leg.incoming.aux[name] = row[offset : offset + layout.aux[name]]
        offset += layout.aux[name]


def _different_prompt(leg: Leg, tokens: str, layout: Layout) -> LayoutError:
    incoming = leg.incoming
    return LayoutError(
        f"the prompt's length differs: prefill has {tokens} tokens, decode has {incoming.prefix} "
        f"cached and {incoming.pages} pages of {layout.page_size}"
    )
