"""A prefill rank. It sends each request's KV, and may first pull some of it from decode."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.kernels.copier import Pollable, block_until
from sgl_disagg_ext.protocol.doors import LobbyWatch, Question, Verdicts
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.failures import Failure
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.pulls import Pull, Pulls
from sgl_disagg_ext.protocol.source import Forecast, States
from sgl_disagg_ext.transfer.control.listener import bind
from sgl_disagg_ext.transfer.inbound import Inbound
from sgl_disagg_ext.transfer.node import End, Node
from sgl_disagg_ext.transfer.offers import Computed, Offers
from sgl_disagg_ext.transfer.outbound import Outbound
from sgl_disagg_ext.transfer.reactor import OnHealth, Reactor
from sgl_disagg_ext.transfer.recompute import OwnServer, Recomputes
from sgl_disagg_ext.transfer.workers import Workers

Forecasts = list[tuple[Outgoing, Forecast]]


class PrefillRank(Reactor):
    """The scheduler calls the methods from `open` to `close`, and those of `pulling`."""

    def __init__(self, node: Node, on_health: OnHealth | None = None) -> None:
        port = bind(node.host, node.settings.control_port_range())
        super().__init__(node, on_health)
        self.outbound = outbound = Outbound(self, node.forward, port)
        self.sender, self.uplinks, self.record = outbound.sender, outbound.uplinks, outbound.record
        # One thread waits for all the layers' events, which keeps them in order.
        self._layers = Workers("sgl-disagg-layers", self._bind_thread, self.post, kept=0, most=1)
        self._offers = Offers(self, self.sender, node.aux, outbound.crashed)
        self._recomputes = Recomputes(self.sender, self.record, self.post)
        outbound.on_recompute = self._recomputes.start
        self._lobby_watch: LobbyWatch | None = None
        self.pulling = None if node.backward is None else Pulling(self, node.backward)
        self._thread.start()

    def join(self, server: OwnServer) -> None:
        """From now on, it asks that server about one-sided requests, and hands it recomputes."""

        def ask(question: Question, then: Callable[[Verdicts | Exception], None]) -> None:
            self.in_background(partial(server.client.ask_doors, server.address, question), then)

        self._lobby_watch, self._recomputes.server = LobbyWatch(self.sender, ask), server

    def open(self, room: int | Outgoing, facts: Facts) -> Outgoing:
        outgoing = room if isinstance(room, Outgoing) else Outgoing(room)
        outgoing.facts = facts
        self.post(self.sender.open, outgoing)
        return outgoing

    def send(self, outgoing: Outgoing, computed: Computed) -> None:
        if outgoing.started is None:
            outgoing.started = time.monotonic()
        self.post(self._offers.add, outgoing, computed)

    def send_ahead(self, requests: Forecasts, below: int, event: Pollable) -> None:
        """Once `event` has fired, the layers before `below` are final for these requests."""
        offer = partial(self._offer_layers, requests, below)
        self._layers.run(partial(block_until, event), offer)

    def distrust_forecasts(self, outgoing: Outgoing) -> None:
        self.post(self.sender.distrust_forecasts, outgoing)

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        self.post(self.sender.fail, outgoing, why)

    def close(self) -> None:
        self.outbound.close(super().close)
        self._layers.close()
        self._recomputes.close()

    def _offer_layers(self, requests: Forecasts, below: int, error: Exception | None) -> None:
        for outgoing, forecast in requests:
            try:
                if error is not None:
                    raise error
                self.sender.offer_layers(outgoing, forecast, below)
            except Exception as raised:
                self.outbound.crashed(outgoing, raised)

    def _advance(self) -> None:
        self.outbound.advance()
        if self.pulling is not None:
            self.pulling.inbound.advance()

    def _tick(self, once_a_second: bool) -> None:
        self.outbound.tick()
        self._recomputes.tick()
        if self._lobby_watch is not None:
            self._lobby_watch.tick()
        self.node.reports.tick()
        self._report_health(self.uplinks.unhealthy_reason())
        self.node.metrics.set(
            rooms=len(self.sender.rooms),
            peers=len(self.uplinks.open),
            slots_in_use=self.node.local.slots.in_use,
            mapped_bytes=self.node.wire.mapped_bytes,
        )
        if self.pulling is not None:
            self.pulling.tick(once_a_second)


class Pulling:
    """A prefill rank's receiver. Its troubles never make the rank unhealthy."""

    def __init__(self, rank: PrefillRank, end: End) -> None:
        self._rank, self.inbound = rank, Inbound(rank, end)
        self.pulls = Pulls(rank.uplinks, self.inbound.downlinks, self.inbound.receiver)
        rank.outbound.survey.describe = self.pulls.describe

    def start(
        self,
        pull: Pull,
        pages: ArrayLike,
        states: States,
        seconds: float,
        events: Sequence[Pollable] = (),
    ) -> None:
        """Nothing is read from `pages` and `states`, or written there, before the events fire."""

        def begin(error: Exception | None) -> None:
            if error is None:
                self.inbound.attempt(pull, self.pulls.start, pull, pages, states, seconds)
            else:
                self.inbound.crashed(pull, error)

        self._rank.after(events, begin)

    def fail(self, pull: Pull, why: Failure) -> None:
        self._rank.post(self.inbound.receiver.end, pull, why)

    def tick(self, once_a_second: bool) -> None:
        downlinks = self.inbound.downlinks
        downlinks.tick(once_a_second)
        if once_a_second:
            self.pulls.follow_uplinks()
        self._rank.node.metrics.set(
            pull_peers=len(downlinks.open()),
            pull_slots_in_use=self.inbound.receiver.local.slots.in_use,
        )
