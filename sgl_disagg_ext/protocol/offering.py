"""Tells decode which rows prefill has computed: after a forward pass, or ahead of its end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.rows import (
    RowMap,
    as_indices,
    ceil_div,
    check_rows,
    paged_rows,
    state_rows,
)
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.ahead import AheadOffers, Forecast
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.outgoing import DecodeLink, DecodeMember, Outgoing


@dataclass(eq=False)
class Offering:
    """Both kinds of offer raise ProtocolError, before they send anything, if the pages are bad."""

    side: Machine[DecodeLink]

    def offer(
        self,
        outgoing: Outgoing,
        pages: ArrayLike,
        tokens: int,
        states: Sequence[ArrayLike | None] | None,
        aux: Mapping[str, bytes] | None,
        weights: Facts | None,
    ) -> None:
        offered = self._offered(outgoing)
        fresh = self._locate(outgoing, pages, tokens, states)
        again = self._withdraw_if_void(outgoing, fresh, offered)
        for stream, rows in fresh.items():
            outgoing.readable.setdefault(stream, []).append(rows)
        outgoing.timeline.offers.append(self.side.now)
        total = None if states is None else outgoing.tokens_sent
        for member in outgoing.members:
            link, spans = member.link, _spans(member, fresh)
            row = None if aux is None or link.aux is None else b"".join(aux[n] for n in link.aux)
            redo = None if again is None else _spans(member, again)
            facts = dict(weights or {})
            ready = m.Ready(member.generation, spans, total, row, facts, outgoing.rotation, redo)
            if spans and redo is None and member.has_granted_direct(fresh):
                # This is sent with the next message, so that decode wakes only once for both.
                link.channel.put(ready)
            elif spans or total is not None or redo is not None:
                self.side.send(link, ready)
        if total is not None:
            outgoing.on("last_offer")
            outgoing.timeline.enter(None, self.side.now)

    def offer_ahead(
        self, outgoing: Outgoing, forecast: Forecast, below: int
    ) -> dict[str, tuple[int, ...]]:
        """Returns the buffers of each stream that are final, as far as the forecast goes."""
        layout, offered = self.side.shard.layout, self._offered(outgoing)
        ahead = outgoing.ahead = outgoing.ahead or AheadOffers()
        if ahead.void or layout.stripe_ranks() > 1:
            return {}
        if not ahead.knows(forecast):
            located = self._checked(forecast.locate(layout))
            if not ahead.add(forecast, located, offered, partial(outgoing.rows, KV)):
                return {}
        rows = ahead.rows | {KV: ahead.rows[KV].clipped(offered, ahead.rows[KV].stop)}
        rows = {name: located for name, located in rows.items() if len(located.rows)}
        final = {s.name: ahead.finish_layers(s, below) for s in layout.streams if s.name in rows}
        outgoing.timeline.offers.append(self.side.now)
        outgoing.started = outgoing.started or self.side.now
        for member in outgoing.members:
            if not member.has_granted_direct(rows):
                offer = m.Ahead(member.generation, _spans(member, rows), final, ahead.tokens)
                self.side.send(member.link, offer)
        return final

    def _offered(self, outgoing: Outgoing) -> int:
        """The position up to which decode has the KV, or has had a true offer of it."""
        tokens = max(outgoing.tokens_sent, outgoing.decode_prefix)
        return tokens // self.side.shard.layout.streams[0].row_tokens

    def _withdraw_if_void(
        self, outgoing: Outgoing, fresh: Mapping[str, RowMap], offered: int
    ) -> dict[str, RowMap] | None:
        """If a forecast has turned out wrong: the rows of earlier offers to send again."""
        ahead = outgoing.ahead
        if ahead is None or ahead.withdrawn or not ahead.rows:
            return None
        ahead.check(fresh)
        if not ahead.void:
            return None
        ahead.withdrawn, start = True, ahead.rows[KV].start
        self.side.observer.withdrew()
        return {KV: RowMap(start, outgoing.rows(KV, start, offered))} if start < offered else {}

    def _locate(
        self,
        outgoing: Outgoing,
        pages: ArrayLike,
        tokens: int,
        states: Sequence[ArrayLike | None] | None,
    ) -> dict[str, RowMap]:
        layout, start, indices = self.side.shard.layout, outgoing.tokens_sent, as_indices(pages)
        if outgoing.state != "computing":
            raise ProtocolError(f"KV was sent in state {outgoing.status.name}")
        if start % layout.page_size or len(indices) != ceil_div(tokens, layout.page_size):
            raise ProtocolError(f"{len(indices)} pages cannot hold {tokens} tokens after {start}")
        if len(indices) and not outgoing.readable:
            first_block = int(indices[0]) - start // layout.page_size
            outgoing.rotation = first_block % layout.stripe_ranks()
        outgoing.tokens_sent += tokens
        kv = layout.streams[0]
        rows = paged_rows(kv, layout.page_size, indices, start // layout.page_size)
        wanted = outgoing.decode_prefix // kv.row_tokens, ceil_div(start + tokens, kv.row_tokens)
        fresh = {KV: rows.clipped(*wanted)}
        if states is not None:
            fresh |= state_rows(layout, states, outgoing.tokens_sent)
        self._checked(fresh)
        return {name: rows for name, rows in fresh.items() if name != KV or len(rows.rows)}

    def _checked(self, located: dict[str, RowMap]) -> dict[str, RowMap]:
        for stream, rows in located.items():
            check_rows(stream, rows.rows, self.side.pools.capacity[stream])
        return located


def _spans(member: DecodeMember, located: Mapping[str, RowMap]) -> tuple[m.Span, ...]:
    streams = sorted({band.stream for band in member.link.plan} & located.keys())
    return tuple(m.Span(name, located[name].start, located[name].stop) for name in streams)
