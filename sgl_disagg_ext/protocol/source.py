"""Where a request's KV lies in the sender's pools, and how much of it is final.

During a forward pass, that rests on a forecast of the request's pages. SGLang names the true ones
only after the pass, when its prefix cache may have swapped them and given ours to another request.
If they differ, a new attempt sends everything again. The receiver cannot finish before the last
offer, which names true pages, so it never uses what a wrong forecast has sent.

The cache's pages stay locked for the request, so a swap is never undone. Only a request that starts
over can get its old pages back, and the caller then says that no forecast is to be trusted.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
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
from sgl_disagg_ext.layout.staircase import ALL_LAYERS, Staircase
from sgl_disagg_ext.protocol.facts import Facts, require_same
from sgl_disagg_ext.protocol.local import Local

States = Sequence[ArrayLike | None]


class Forecast(NamedTuple):
    """The pages in which a forward pass puts the tokens from `start`, a page's first, to `stop`."""

    start: int
    stop: int
    pages: ArrayLike
    # These come with the prompt's last chunk. A state that cannot be forecast is None.
    states: States | None = None
    has_ended: Callable[[], bool] = lambda: False


class Held(NamedTuple):
    """A prompt's first `tokens` as they lie in a cache, and the weights that computed them."""

    pages: ArrayLike
    tokens: int
    states: States
    weights: Facts


class Source:
    """The receiver holds the first `prefix` of the prompt's `tokens` already."""

    def __init__(self, local: Local, prefix: int, tokens: int) -> None:
        layout = self._layout = local.shard.layout
        self._local, self._tokens = local, tokens
        row_tokens = layout.streams[0].row_tokens
        first, stop = prefix // row_tokens, ceil_div(tokens, row_tokens)
        self.rows = {KV: RowMap(first, np.empty(stop - first, dtype=np.int64))}
        # For each stream, the layers and positions that are final.
        self.final = {KV: Staircase(first)}
        self.attempt = 0
        # If this rank's group takes turns to hold the pages: the rank that holds the first.
        self.rotation = 0
        self.forecast: Forecast | None = None
        self.trusts_forecasts = layout.stripe_ranks() == 1
        # SGLang has named the pages up to this token. It begins at a page's first.
        self._named = prefix - prefix % layout.page_size
        # The positions that are known for the KV, from a forecast or for sure.
        self._known = self._sure = first

    def add_forecast(self, forecast: Forecast, layers: int) -> dict[str, int]:
        """Returns how far each stream is now final in the first `layers`, if that can be said."""
        if not self.trusts_forecasts or forecast.stop <= self._named:
            return {}
        if forecast is not self.forecast:
            located = self._locate(forecast.start, forecast.stop, forecast.pages, forecast.states)
            kv = located.pop(KV)
            if not kv.start <= self._known <= kv.stop:
                return {}
            self._store(kv.clipped(self._known, kv.stop))
            self.rows |= {name: rows for name, rows in located.items() if len(rows.rows)}
            self.forecast = forecast
        return self._finish(self._known, layers)

    def add(self, pages: ArrayLike, tokens: int, states: States | None) -> dict[str, int]:
        """`pages` hold the next `tokens` for sure. Returns how far each stream is now final."""
        start, stop, first_pages = self._named, self._named + tokens, as_indices(pages)[:1]
        located = self._locate(start, stop, pages, states)
        if self._known == self.rows[KV].start and len(first_pages):
            first_block = int(first_pages[0]) - start // self._layout.page_size
            self.rotation = first_block % self._layout.stripe_ranks()
        if self.forecast is not None and not (self.trusts_forecasts and self._foresaw(located)):
            self._start_over()
        kv = located.pop(KV)
        self._store(kv)
        self.rows |= located
        self._named, self._sure = stop, max(self._sure, kv.stop)
        return self._finish(self._sure, ALL_LAYERS, located)

    def _locate(
        self, start: int, stop: int, pages: ArrayLike, states: States | None
    ) -> dict[str, RowMap]:
        layout, indices, own = self._layout, as_indices(pages), self.rows[KV]
        kv, page_size = layout.streams[0], layout.page_size
        if start % page_size or len(indices) != ceil_div(stop - start, page_size):
            raise ProtocolError(f"{len(indices)} pages cannot hold the tokens {start} to {stop}")
        if states is not None or stop > self._tokens:
            lengths = {"length": str(stop)}, {"length": str(self._tokens)}
            require_same(*self._local.prefill_first(*lengths))
        rows = paged_rows(kv, page_size, indices, start // page_size)
        located = {KV: rows.clipped(own.start, ceil_div(stop, kv.row_tokens))}
        located |= {} if states is None else state_rows(layout, states, stop)
        for stream, found in located.items():
            check_rows(stream, found.rows, self._local.pools.capacity[stream])
        return located

    def _store(self, kv: RowMap) -> None:
        if len(kv.rows):
            self.rows[KV].between(kv.start, kv.stop)[:] = kv.rows
            self._known = max(self._known, kv.stop)

    def _foresaw(self, located: Mapping[str, RowMap]) -> bool:
        kv = located[KV].clipped(self._sure, self._known)
        pairs = [
            (self.rows[name], located[name]) for name in located.keys() & self.rows.keys() - {KV}
        ]
        pairs.append((self.rows[KV].clipped(kv.start, kv.stop), kv))
        return all(np.array_equal(ours.rows, true.rows) for ours, true in pairs)

    def _start_over(self) -> None:
        """Only what is sure remains. Writes that still run keep the array that they were given."""
        kv = self.rows[KV]
        self.rows, self.final = {KV: RowMap(kv.start, kv.rows.copy())}, {KV: Staircase(kv.start)}
        self.forecast, self.trusts_forecasts, self._known = None, False, self._sure
        self.attempt += 1

    def _finish(
        self, kv_stop: int, layers: int, states: Mapping[str, RowMap] | None = None
    ) -> dict[str, int]:
        known = self.rows if states is None else states
        stops = {name: rows.stop for name, rows in known.items()} | {KV: kv_stop}
        for name, stop in stops.items():
            self.final.setdefault(name, Staircase(self.rows[name].start)).rise(layers, stop)
        return stops
