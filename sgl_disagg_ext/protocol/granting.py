"""Decides which chunks the receiver grants and when, and gives each its slots or its rows.

What has been offered is granted first, a few chunks at a time on each link. Beyond that, a download
is granted early. An early grant waits for the model, and is withheld if its sender freezes
meanwhile, so early grants have small budgets of their own.
"""

import itertools
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT, Chunk
from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.layout.rows import ceil_div, run_breaks
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.incoming import Downlink, Download, Incoming, IssuedGrant
from sgl_disagg_ext.protocol.limits import MAX_GRANTS
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.slots import Run
from sgl_disagg_ext.protocol.withheld import Withheld

_MAX_EARLY_GRANTS = MAX_GRANTS - CHUNKS_IN_FLIGHT
# The first few requests of a link are always granted early. More have early direct grants while
# all of these together cover this share of what may be withheld.
_SHARE_OF_WITHHOLD_LIMIT = 0.5


@dataclass(eq=False)
class Granting:
    local: Local
    withheld: Withheld
    # Links on which something has changed, in the order of their turns.
    _due: OrderedDict[Downlink, None] = field(default_factory=OrderedDict)
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    # The requests with an early direct grant, and the sum of their rows.
    _pinned: set[Incoming] = field(default_factory=set)
    _pinned_rows: int = 0

    def wake(self, link: Downlink, download: Download | None = None) -> None:
        self._due[link] = None
        if download is not None and not download.incoming.ended:
            link.turns.setdefault(download)

    def grant(self) -> None:
        """Take the links in turn, and the downloads of a link in turn."""
        while self._due:
            link, _ = self._due.popitem(last=False)
            if self._grant_offered(link):
                self._due[link] = None
            else:
                self._grant_to_line(link)

    def forget(self, incoming: Incoming) -> None:
        if incoming in self._pinned:
            self._pinned.remove(incoming)
            self._pinned_rows -= len(incoming.rows[KV].rows)
        for download in incoming.downloads:
            link = download.link
            link.turns.pop(download, None)
            link.line.pop(download, None)
            link.granted_early.discard(download)
            self.wake(link)

    def needs_slots(self, download: Download) -> bool:
        attempt = download.attempt
        return any(not chunk.direct for chunk, _ in attempt.retries) or any(
            not self._goes_direct(download, band) for band in attempt.granted
        )

    def _grant_offered(self, link: Downlink) -> bool:
        """Issues one grant if it can."""
        while link.turns and link.in_flight < CHUNKS_IN_FLIGHT:
            download = next(iter(link.turns))
            if not download.awaits_earlier_attempt:
                if (found := self._next_offered(download)) is not None:
                    link.turns.move_to_end(download)
                    return self._issue_offered(download, *found)
                self._grant_next_step(download)
            del link.turns[download]
        return False

    def _next_offered(self, download: Download) -> tuple[Chunk, int] | None:
        attempt, link = download.attempt, download.link
        if attempt.retries:
            return attempt.retries[0]
        for index in attempt.granted:
            offered = attempt.offered.get(link.plan[index].stream)
            for below, stop in reversed(offered.steps) if offered else ():
                chunk = self._next_chunk(
                    download, index, bisect_left(link.layers[index], below), stop
                )
                if chunk is not None:
                    return self._within_limits(link, chunk), 0
        return None

    def _issue_offered(self, download: Download, chunk: Chunk, failures: int) -> bool:
        link, band, run = download.link, download.link.plan[chunk.band], None
        if not chunk.direct and not (run := self.local.slots.take(link.holder, chunk.size(band))):
            link.turns.move_to_end(download, last=False)
            return False
        issued = self._issue(download, chunk, run, failures, early=False)
        if failures:
            download.attempt.retries.popleft()
            if issued.stop_piece < chunk.stop_piece:
                rest = replace(chunk, first_piece=issued.stop_piece)
                download.attempt.retries.appendleft((rest, failures))
        return True

    def _grant_next_step(self, download: Download) -> None:
        """A forward pass will soon finish its next layers, which then need no round trip."""
        attempt, link = download.attempt, download.link
        for index in list(attempt.granted) if attempt.next_layers else ():
            if offered := attempt.offered.get(link.plan[index].stream):
                pieces = bisect_left(link.layers[index], attempt.next_layers)
                may_pin = self._may_pin(download.incoming)
                self._grant_early(download, index, pieces, offered.height, may_pin)

    def _grant_to_line(self, link: Downlink) -> None:
        # Without staging, the only way to expose fewer pages is to wait for each offer.
        while link.line and (self.local.slots.count or not self.withheld.is_over_limit):
            download = next(iter(link.line))
            is_among_first = len(link.granted_early) < self.local.limits.early_requests
            if not (is_among_first or self._may_pin(download.incoming)):
                return
            for index in list(download.attempt.granted):
                band, own = link.plan[index], download.incoming.rows[link.plan[index].stream]
                # A packed band is granted early only if all of it can be.
                size = Chunk(index, 0, len(band), own.start, own.stop).size(band)
                if self._goes_direct(download, index) or (
                    is_among_first and size <= self.local.slots.early_bytes(link.holder)
                ):
                    self._grant_early(download, index, len(band), own.stop, may_pin=True)
            if download.grants:
                link.granted_early.add(download)
            elif not is_among_first:
                return
            del link.line[download]

    def _grant_early(
        self, download: Download, index: int, pieces: int, stop: int, may_pin: bool
    ) -> None:
        link, band, slots = download.link, download.link.plan[index], self.local.slots
        while len(download.grants) < _MAX_EARLY_GRANTS and index in download.attempt.granted:
            if (chunk := self._next_chunk(download, index, pieces, stop)) is None:
                return
            if chunk.direct:
                # On a wire that is slower than the kernels, the digests of small chunks overlap it.
                overlaps = link.checksum and slots.count
                is_too_large = overlaps and chunk.size(band) > self.local.limits.chunks.direct_bytes
                if is_too_large or not may_pin:
                    return
                self._pin(download.incoming)
                self._issue(download, chunk.head(band, inf, inf), None)
            elif budget := slots.early_bytes(link.holder):
                chunk = self._within_limits(link, chunk).first_pieces(band, budget)
                self._issue(download, chunk, slots.take_early(link.holder, chunk.size(band)))
            else:
                return

    def _next_chunk(self, download: Download, index: int, pieces: int, stop: int) -> Chunk | None:
        """Of a band's first `pieces` up to `stop`: the oldest that has not been granted."""
        if not (gaps := download.attempt.granted[index].gaps(pieces, stop)):
            return None
        chunk = Chunk(index, *gaps[-1], direct=self._goes_direct(download, index))
        link, band = download.link, download.link.plan[index]
        # A sliver, such as a few layers of a convolution, waits for the band's other layers.
        is_partial = pieces < len(band) and len(gaps) == 1
        return None if is_partial and chunk.size(band) < link.least_step_bytes else chunk

    def _within_limits(self, link: Downlink, chunk: Chunk) -> Chunk:
        band, direct_bytes = link.plan[chunk.band], self.local.limits.chunks.direct_bytes
        if chunk.direct:
            return chunk.head(band, direct_bytes, direct_bytes)
        return chunk.head(band, link.slot_bytes, max(link.slot_bytes, link.packed_bytes))

    def _goes_direct(self, download: Download, index: int) -> bool:
        """Only this rank's rows count. The sender gathers its own if they are more scattered."""
        if self.local.slots.count and self.withheld.is_over_limit:
            return False
        if index not in download.goes_direct:
            band, rule = download.link.plan[index], self.local.limits.rule
            rows, stripe = download.incoming.rows[band.stream].rows, band.stripe
            runs = len(run_breaks(rows)) + 1 if rule.min_run_bytes else 1
            count = ceil_div(len(rows), stripe.ranks)
            if stripe.on_source:
                runs = max(runs // stripe.ranks, ceil_div(count, stripe.block_rows))
            download.goes_direct[index] = rule.prefers_direct(band, count, min(runs, count))
        return download.goes_direct[index]

    def _may_pin(self, incoming: Incoming) -> bool:
        limits = self.local.limits
        share = limits.withhold_limit * _SHARE_OF_WITHHOLD_LIMIT
        rows = self._pinned_rows + len(incoming.rows[KV].rows)
        fits_the_pool = rows <= share * self.local.pools.capacity[KV]
        fits = fits_the_pool and len(self._pinned) + 1 <= share * limits.most_requests
        return incoming in self._pinned or (fits and not self.withheld.is_over_limit)

    def _pin(self, incoming: Incoming) -> None:
        if incoming not in self._pinned:
            self._pinned.add(incoming)
            self._pinned_rows += len(incoming.rows[KV].rows)

    def _issue(
        self,
        download: Download,
        chunk: Chunk,
        run: Run | None,
        failures: int = 0,
        early: bool = True,
    ) -> Chunk:
        """Grants as much of the chunk as the run holds, and returns that much."""
        link, incoming, attempt = download.link, download.incoming, download.attempt
        band, number = link.plan[chunk.band], next(self._numbers)
        own = incoming.rows[band.stream]
        if run is not None:
            chunk = chunk.first_pieces(band, run.count * self.local.staging.slot_bytes)
        if not failures:
            attempt.granted[chunk.band].rise(chunk.stop_piece, chunk.stop)
            if attempt.granted[chunk.band].covers(len(band), own.stop):
                del attempt.granted[chunk.band]
        grant = IssuedGrant(number, download, attempt, chunk, run, failures, early, self.local.now)
        link.grants[number], download.grants[grant] = grant, None
        link.in_flight += not early
        if run is None:
            incoming.writers.add(grant)
        slot, rows = (
            (run.start, b"") if run else (None, own.between(chunk.start, chunk.stop).tobytes())
        )
        names = number, incoming.generation, attempt.number
        is_awaited = run is not None or not early
        link.send(
            m.Grant(*names, chunk, link.checksum, slot, rows, not attempt.granted, is_awaited)
        )
        return chunk
