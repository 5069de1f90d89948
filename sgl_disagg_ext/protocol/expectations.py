"""Checks what a prefill rank offers against what decode expects, and cuts it into chunks."""

from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk, PathRule, direct_chunks, packed_chunks
from sgl_disagg_ext.layout.geometry import KV, Layout
from sgl_disagg_ext.layout.plan import Band
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import RowMap, ceil_div
from sgl_disagg_ext.layout.staircase import Staircase, part_of
from sgl_disagg_ext.protocol.facts import require_same
from sgl_disagg_ext.protocol.incoming import Arrival, PrefillMember
from sgl_disagg_ext.protocol.messages import Ahead, Ready, Span

# A band this small, such as a convolution's, is not worth a chunk in every step of a pass. It
# waits until all its layers are final.
_MINOR_SHARE = 1 / 32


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
    chunks = [] if ready.redo is None else _withdraw(member, ready.redo, rule)
    for span in ready.spans:
        first = _first_new_position(member, span, layout)
        member.offered_from.setdefault(span.stream, first)
        member.offered[span.stream] = span.stop
        chunks += _cut(member, span, first, rule)
    if ready.tokens is not None:
        _check_complete(member)
        _take_aux(member, ready.aux, layout)
        member.on("last_offer")
    return chunks


def accept_ahead(
    member: PrefillMember, ahead: Ahead, layout: Layout, targets: AddressMap, rule: PathRule
) -> list[Chunk]:
    """The true offer of the same positions follows, and then adds only the other layers."""
    if member.state == "offered" or member.withdrawn:
        raise ProtocolError("layers were offered ahead out of turn")
    if ahead.tokens is not None:
        _learn_length(member, ahead.tokens, layout, targets)
    chunks: list[Chunk] = []
    news = [(span, _first_new_position(member, span, layout)) for span in ahead.spans]
    total = sum(
        _size(band, first, span.stop)
        for span, first in news
        for _, band in _bands(member, span, granted_early=False)
    )
    for span, first in news:
        final = set(ahead.buffers.get(span.stream, ()))
        if span.stream == KV:
            member.offered_ahead = max(member.offered_ahead, span.stop)
        for index, band in _bands(member, span, granted_early=False):
            stairs = member.stairs[index] = member.stairs.get(index) or Staircase(band)
            is_minor = _size(band, first, span.stop) < _MINOR_SHARE * total
            if is_minor and not stairs.lies_within(final):
                continue
            for pieces, since in stairs.rise(first, span.stop, final):
                cut = _cut_pieces(member, index, pieces, range(since, span.stop), rule)
                chunks += (replace(chunk, ahead=True) for chunk in cut)
    return chunks


def includes(offer: Ahead | Ready, earlier: Ahead) -> bool:
    """Whether an offer makes an earlier one needless."""
    if isinstance(offer, Ready):
        return offer.tokens is not None or offer.redo is not None
    return offer.spans == earlier.spans


def trim_to_offer(arrival: Arrival) -> None:
    """An early grant covers whole pages, and prefill has written only what it has offered."""
    member, band, granted = arrival.member, arrival.band, arrival.chunk
    offered = member.offered.get(band.stream, 0)
    chunk = granted.within(member.offered_from.get(band.stream, 0), offered)
    if chunk.start == chunk.stop or (granted.stop > offered and member.state != "offered"):
        raise ProtocolError(f"write {arrival.number} ended before its positions were offered")
    own = band.stripe.own_positions(range(chunk.start, chunk.stop), member.rotation)
    rows = RowMap(granted.start, arrival.rows).between
    arrival.rows = band.stripe.target_rows(rows, own.start, own.stop, member.rotation)
    arrival.chunk = replace(chunk, start=own.start, stop=own.stop)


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
    if incoming.length is None:
        incoming.locate_states(layout, targets, tokens)
    kv_rows = ceil_div(tokens, layout.streams[0].row_tokens)
    furthest = max(max(x.offered.get(KV, 0), x.offered_ahead) for x in incoming.members)
    if furthest > kv_rows:
        raise ProtocolError(f"KV was offered up to {furthest}, but the prompt ends at {kv_rows}")
    incoming.rows[KV] = incoming.rows[KV].clipped(0, kv_rows)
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
    return max(span.start, own.start)


def _withdraw(member: PrefillMember, redo: tuple[Span, ...], rule: PathRule) -> list[Chunk]:
    """Forget what was offered ahead. Returns the chunks that earlier offers now lack."""
    if member.withdrawn:
        raise ProtocolError("the offers were withdrawn twice")
    member.withdrawn, member.stairs = True, {}
    dropped = (chunk for chunk, _ in member.queue if chunk.ahead)
    member.incoming.expected_bytes -= sum(x.size(member.link.plan[x.band]) for x in dropped)
    member.queue = deque(entry for entry in member.queue if not entry[0].ahead)
    chunks: list[Chunk] = []
    for span in redo:
        start = member.incoming.rows[KV].start
        if span.stream != KV or not start <= span.start <= span.stop == member.offered.get(KV):
            raise ProtocolError("what is to be sent again was never offered")
        positions = range(span.start, span.stop)
        for index, _ in _bands(member, span, granted_early=False):
            chunks += _cut_pieces(member, index, None, positions, rule)
    return chunks


def _bands(member: PrefillMember, span: Span, granted_early: bool) -> Iterator[tuple[int, Band]]:
    for index, band in enumerate(member.link.plan):
        if band.stream == span.stream and (index in member.granted_early) == granted_early:
            yield index, band


def _size(band: Band, start: int, stop: int) -> int:
    return (stop - start) * len(band) * band.length


def _cut(member: PrefillMember, span: Span, first: int, rule: PathRule) -> Iterator[Chunk]:
    for _, band in _bands(member, span, granted_early=True):
        own = band.stripe.own_positions(range(first, span.stop), member.rotation)
        member.incoming.expected_bytes += _size(band, own.start, own.stop)
    for index, _ in _bands(member, span, granted_early=False):
        stairs = member.stairs.get(index)
        for pieces, since in stairs.rise(first, span.stop) if stairs else [(None, first)]:
            yield from _cut_pieces(member, index, pieces, range(since, span.stop), rule)


def _cut_pieces(
    member: PrefillMember,
    index: int,
    pieces: slice | None,
    positions: range,
    rule: PathRule,
) -> Iterator[Chunk]:
    """Expect these positions of a band's `pieces`, or of all, and cut them into chunks."""
    link, band = member.link, member.link.plan[index]
    band = band if pieces is None else part_of(band, pieces)
    own = band.stripe.own_positions(positions, member.rotation)
    member.incoming.expected_bytes += _size(band, own.start, own.stop)
    if member.incoming.goes_direct(band, positions, rule):
        chunks = direct_chunks(index, band, own.start, own.stop, link.direct_bytes)
    else:
        chunks = packed_chunks(index, band, own.start, own.stop, link.slot_bytes, link.packed_bytes)
    return chunks if pieces is None else (_moved(chunk, pieces.start) for chunk in chunks)


def _moved(chunk: Chunk, by: int) -> Chunk:
    return replace(chunk, first_piece=chunk.first_piece + by, stop_piece=chunk.stop_piece + by)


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
