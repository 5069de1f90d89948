"""A prefill's forward passes, layer by layer, with SGLang's prefix cache at work between them."""

from sgl_disagg_ext.protocol.source import Forecast
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.simulation import model as models
from tests.protocol.simulation.world import Queue


class LayeredPrefill:
    """One request on one rank. Until a layer has run, its rows hold what an earlier owner left."""

    def __init__(self, server, rank, outgoing, request):
        self._server, self._rank, self._world = server, rank, server.world
        self._outgoing, self._request = outgoing, request
        # The model's work, and the thread that waits for its events. Each keeps its own order.
        self._device, self._events = Queue(self._world), Queue(self._world)
        self._placed = {}
        self._pages = []
        self._starting_over = False
        self._first = self._sent = self._cached = self._computed = outgoing.prefix

    def begin(self):
        self._then(self._run_pass)

    def _then(self, action, *args):
        self._device.put(self._rank.step, self._unless_ended, action, *args)

    def _unless_ended(self, action, *args):
        if not self._outgoing.ended:
            action(*args)

    def _run_pass(self):
        rng, page, request = self._world.rng, self._server.page, self._request
        start = self._computed
        stop = self._computed = min(request.tokens, start + page * rng.choice((2, 5, 24)))
        pages, rows = self._rank.memory.allocate("kv", request, range(start, stop))
        self._pages += pages
        self._placed["kv"] = self._pages, self._placed.get("kv", (0, {}))[1] | rows
        fresh, states = {"kv": rows}, None
        if stop == request.tokens:
            self._placed |= self._server.allocate_states(self._rank, request)
            others = {name: found for name, found in self._placed.items() if name != "kv"}
            fresh |= {name: rows for name, (_, rows) in others.items()}
            states = [list(pages) if rng.random() < 0.8 else None for pages, _ in others.values()]
        forecast = Forecast(start, stop, pages, states) if rng.random() < 0.9 else None
        for layer in range(models.LAYERS):
            self._then(self._run_layer, layer, fresh, forecast)
        self._then(self._end_pass)

    def _run_layer(self, layer, fresh, forecast):
        self._store(fresh, f"/{layer}")
        if forecast is not None and self._world.rng.random() < 0.85:
            offer = self._rank.sender.offer_layers
            self._events.put(self._rank.step, offer, self._outgoing, forecast, layer + 1)

    def _end_pass(self):
        """The overlap scheduler sends a chunk while the next one runs, or later still."""
        self._starting_over = False
        if self._world.strikes("swapped pages"):
            self._swap(self._world.rng.choice(list(self._placed)))
        if self._world.strikes("started over"):
            self._start_over()
        elif self._computed == self._request.tokens:
            self._then(self._send, self._computed)
        else:
            stop, when = self._computed, self._world.rng.choice(("now", "late", "with the next"))
            if when == "now":
                self._send(stop)
            self._run_pass()
            if when == "late":
                self._then(self._send, stop)

    def _start_over(self):
        """The unsent pages are used by another request, and then come back to this one."""
        self._starting_over = True
        unsent = {at: row for at, row in self._placed["kv"][1].items() if at >= self._sent}
        for block, buffer in self._rank.memory.of_stream("kv"):
            for row in unsent.values():
                block[row * buffer.stride : (row + 1) * buffer.stride] = b"\xee" * buffer.stride
        self._then(self._rank.sender.distrust_forecasts, self._outgoing)
        self._then(self._store, {"kv": unsent})
        self._then(self._end_pass)

    def _swap(self, stream):
        """The cache has these tokens already, so it frees our pages and gives us its own.

        Those stay locked for the request, so no token's page is swapped twice.
        """
        memory, request, page = self._rank.memory, self._request, self._server.page
        pages, rows = self._placed[stream]
        unsent = range(max(self._sent, self._cached), self._computed)
        if stream == "kv":
            self._cached = self._computed
            if not unsent:
                return
        positions = unsent if stream == "kv" else request.needed(self._server.model, stream)
        theirs, moved = memory.allocate(stream, request, positions)
        first = (unsent.start - self._first) // page if stream == "kv" else 0
        memory.free(stream, pages[first:])
        pages[first:] = theirs
        rows.update(moved)
        self._store({stream: moved})

    def _store(self, rows_by_stream, layer=""):
        for stream, rows in rows_by_stream.items():
            for block, buffer in self._rank.memory.of_stream(stream):
                for position, row in rows.items() if buffer.name.endswith(layer) else ():
                    at = row * buffer.stride
                    block[at : at + buffer.stride] = buffer.row(self._request, position)

    def _send(self, stop):
        if (
            self._starting_over
            or stop < self._sent
            or self._outgoing.status is not Status.WAITING_FOR_INPUT
        ):
            return
        page, start, self._sent = self._server.page, self._sent, stop
        pages = self._pages[(start - self._first) // page : -(-(stop - self._first) // page)]
        ending = ()
        if stop == self._request.tokens:
            states = [pages for name, (pages, _) in self._placed.items() if name != "kv"]
            ending = states, self._server.aux_of(self._rank, self._request)
        self._rank.sender.offer(self._outgoing, pages, stop - start, *ending)
