"""Prefill's record of what it offers of a request while the forward pass still runs.

Such an offer rests on a forecast of the request's pages. SGLang names the true ones only after
the pass, and its prefix cache may have swapped them by then, and given ours to another request.
So each true offer is compared with the forecast. If they differ, all that was offered ahead is
withdrawn and sent again. Decode cannot finish before the last true offer, so it never uses it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import Chunk
from sgl_disagg_ext.layout.geometry import KV, Layout, Stream
from sgl_disagg_ext.layout.plan import Band, Indices
from sgl_disagg_ext.layout.rows import RowMap, as_indices, ceil_div, paged_rows, state_rows
from sgl_disagg_ext.layout.staircase import layers_of


class Forecast(NamedTuple):
    """The pages in which a forward pass puts the tokens from `start`, a page's first, to `stop`."""

    start: int
    stop: int
    pages: ArrayLike
    # These come with the prompt's last chunk. A state that must wait for the true offer is None.
    states: Sequence[ArrayLike | None] | None = None
    has_ended: Callable[[], bool] = lambda: False

    def locate(self, layout: Layout) -> dict[str, RowMap]:
        kv, pages, page_size = layout.streams[0], as_indices(self.pages), layout.page_size
        if self.start % page_size or len(pages) != ceil_div(self.stop - self.start, page_size):
            raise ProtocolError(f"{len(pages)} pages cannot hold {self.start} to {self.stop}")
        rows = paged_rows(kv, page_size, pages, self.start // page_size)
        states = {} if self.states is None else state_rows(layout, self.states, self.stop)
        known = {name: located for name, located in states.items() if len(located.rows)}
        return {KV: rows.clipped(0, ceil_div(self.stop, kv.row_tokens)), **known}


class AheadOffers:
    def __init__(self) -> None:
        self.rows: dict[str, RowMap] = {}
        # The prompt's length, once its last chunk has been forecast.
        self.tokens: int | None = None
        # The forecast cannot be trusted any more. The next true offer tells decode so.
        self.void = False
        self.withdrawn = False
        self._forecasts: list[tuple[int, Forecast]] = []
        # For each stream and buffer, the position up to which it has been offered.
        self._reached: dict[str, Indices] = {}

    def knows(self, forecast: Forecast) -> bool:
        return bool(self._forecasts) and self._forecasts[-1][1] is forecast

    def add(
        self,
        forecast: Forecast,
        located: Mapping[str, RowMap],
        offered: int,
        true_rows: Callable[[int, int], Indices],
    ) -> bool:
        """False if that would leave a gap after `offered`, where the true offers of the KV end."""
        known = self.rows.get(KV, RowMap(offered, located[KV].rows[:0]))
        reached = max(known.stop, offered)
        if not located[KV].start <= reached <= located[KV].stop:
            return False
        between = [true_rows(known.stop, reached)] if known.stop < reached else []
        fresh = located[KV].between(reached, located[KV].stop)
        whole = RowMap(known.start, np.concatenate([known.rows, *between, fresh]))
        self.rows = {**located, KV: whole}
        self.tokens = None if forecast.states is None else forecast.stop
        self._forecasts.append((whole.stop, forecast))
        return True

    def finish_layers(self, stream: Stream, below: int) -> tuple[int, ...]:
        """Note that the layers before `below` are final. Returns their buffers."""
        layers = layers_of(stream)
        final = np.flatnonzero(layers < below)
        reached = self._reached.setdefault(stream.name, np.zeros_like(layers))
        reached[final] = self.rows[stream.name].stop
        return tuple(final.tolist())

    def check(self, true: Mapping[str, RowMap]) -> None:
        """Compare the forecast with a true offer."""
        for stream in true.keys() & self.rows.keys():
            ours, theirs = self.rows[stream], true[stream]
            if stream == KV:
                start, stop = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
                ours, theirs = ours.clipped(start, stop), theirs.clipped(start, stop)
            self.void |= not np.array_equal(ours.rows, theirs.rows)

    def rows_for(self, band: Band, chunk: Chunk) -> Callable[[int, int], Indices]:
        """Raises ProtocolError unless every piece of a granted chunk has been offered."""
        if (reached := self._reached.get(band.stream)) is not None:
            least = int(reached[band.source.buffer[chunk.pieces]].min())
            if chunk.stop <= band.stripe.count_before(least, 0):
                return self.rows[band.stream].between
        raise ProtocolError(f"a layer of {band.stream} was granted before it was offered")

    def is_in_time(self, band: Band, chunk: Chunk) -> bool:
        """Whether the forward pass that computed the chunk is still running."""
        for stop, forecast in self._forecasts:
            if band.stream == KV and chunk.stop <= band.stripe.count_before(stop, 0):
                return not forecast.has_ended()
        return not self._forecasts[-1][1].has_ended()
