"""What the receiver checks before it trusts a number, from its scheduler or from a sender."""

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.pieces import Selection
from sgl_disagg_ext.layout.rows import (
    RowMap,
    as_indices,
    ceil_div,
    check_rows,
    paged_rows,
    state_rows,
)
from sgl_disagg_ext.layout.staircase import ALL_LAYERS
from sgl_disagg_ext.protocol.incoming import Downlink, Download, IssuedGrant
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.messages import Offer, Written
from sgl_disagg_ext.protocol.source import States


def own_rows(
    local: Local, pages: ArrayLike, states: States, prefix: int, length: int | None
) -> tuple[int, dict[str, RowMap]]:
    """The prompt's length, and where each stream's positions are to lie."""
    layout, indices = local.shard.layout, as_indices(pages)
    kv, page_size = layout.streams[0], layout.page_size
    tokens = prefix + len(indices) * page_size if length is None else length
    if (
        prefix % page_size
        or prefix > tokens
        or ceil_div(tokens - prefix, page_size) != len(indices)
    ):
        raise ProtocolError(f"{len(indices)} pages cannot hold the tokens {prefix} to {tokens}")
    rows = paged_rows(kv, page_size, indices, prefix // page_size)
    located = {KV: rows.clipped(0, ceil_div(tokens, kv.row_tokens))}
    located |= state_rows(layout, states, tokens)
    for stream, found in located.items():
        check_rows(stream, found.rows, local.pools.capacity[stream])
    return tokens, located


def check_offer(local: Local, download: Download, offer: Offer) -> None:
    streams, rows = download.link.streams, download.incoming.rows
    if offer.attempt < download.attempt.number or not offer.stops.keys() <= streams:
        raise ProtocolError("an offer names an old attempt, or a stream that is not in the plan")
    if offer.last and not (offer.stops.keys() == streams and offer.layers == ALL_LAYERS):
        raise ProtocolError("the last offer leaves something out")
    for stream, stop in offer.stops.items():
        if stop > (own := rows[stream].stop) or (offer.last and stop != own):
            raise LayoutError(
                f"the rows of {stream} differ: {local.sender}'s end at {stop}, "
                f"{local.receiver}'s at {own}"
            )


def aux_of(local: Local, link: Downlink, row: bytes | None) -> dict[str, bytes]:
    if link.aux is None:
        return {}
    sizes, fields, offset = local.shard.layout.aux, {}, 0
    expected = sum(sizes[name] for name in link.aux)
    if row is None or len(row) != expected:
        raise ProtocolError(f"the first token's metadata does not have {expected} bytes")
    for name in link.aux:
        fields[name], offset = row[offset : offset + sizes[name]], offset + sizes[name]
    return fields


def target_of(local: Local, grant: IssuedGrant, written: Written) -> Selection:
    """The part of the pool that an answered grant fills."""
    band, chunk, layout = grant.band, grant.chunk, local.shard.layout
    own, stream = grant.download.incoming.rows[band.stream], layout.stream(band.stream)
    if written.outcome != "done":
        raise ProtocolError("a granted chunk was not sent")
    # This rank's first page may begin before a window. A later start would leave a hole.
    is_paged_state = stream is not None and stream.row_tokens and stream.name != KV
    slack = layout.page_size // stream.row_tokens - 1 if stream and is_paged_state else 0
    if not chunk.start <= written.start <= min(chunk.stop, max(chunk.start, own.start + slack)):
        raise LayoutError(
            f"the rows of {band.stream} differ: {local.sender}'s begin at {written.start} or "
            f"later, {local.receiver}'s at {own.start}"
        )
    filled = band.stripe.own_positions(range(written.start, chunk.stop), written.rotation)
    rows = band.stripe.target_rows(own.between, filled.start, filled.stop, written.rotation)
    return Selection(local.pools.locate(band, band.target).only(chunk.pieces), rows)


def describe_damage(local: Local, grant: IssuedGrant, digests: bytes) -> str:
    chunk, band, theirs = grant.chunk, grant.band, grant.source_digests
    differing = (i // 8 for i in range(len(digests)) if digests[i : i + 1] != theirs[i : i + 1])
    buffer = band.target.buffer[chunk.first_piece + next(differing, 0)]
    stream = next(s for s in local.shard.layout.streams if s.name == band.stream)
    part, layer = stream.buffers()[buffer]
    return (
        f"{band.stream}/{part.name} of layer {layer}, positions {chunk.start} to {chunk.stop}, "
        "differs between prefill's pool and decode's"
    )
