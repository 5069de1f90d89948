"""A decode rank. It receives each request's KV, and may lend prefill what its cache holds."""

import time
from collections.abc import Sequence
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.kernels.copier import Pollable
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.messages import MAX_RECOMPUTE_BYTES, Recompute
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.routing import Route, Routes
from sgl_disagg_ext.protocol.source import States
from sgl_disagg_ext.transfer.control.listener import bind
from sgl_disagg_ext.transfer.inbound import Inbound
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.outbound import Outbound
from sgl_disagg_ext.transfer.reactor import OnHealth, Reactor
from sgl_disagg_ext.transfer.recompute import key_proof

_REQUERY_SECONDS = 0.01
_RETURNED = failure("aborted", "decode no longer lends this KV")


class DecodeRank(Reactor):
    """The scheduler calls the methods from `connect` to `close`. `Routes` calls the others."""

    def __init__(self, node: Node, on_health: OnHealth | None = None) -> None:
        super().__init__(node, on_health)
        self.client = BootstrapClient(node.settings, node.limits.peer_timeout / 3, guarded=True)
        self.topology, self.ask_doors = self.client.topology, self.client.ask_doors
        self.inbound = Inbound(self, node.forward)
        self.receiver, self.downlinks = self.inbound.receiver, self.inbound.downlinks
        self.routes = Routes(self.receiver, self.downlinks, self, node.backward is not None)
        # The address and DP rank of each prefill to which it has links. The scheduler reads this.
        self.linked: frozenset[tuple[str, int]] = frozenset()
        self.lending: Outbound | None = None
        if node.backward is not None:
            port = bind(node.host, node.settings.control_port_range())
            self.lending = Outbound(self, node.backward, port)
        self._thread.start()

    def connect(self, route: Route) -> None:
        self.post(self.routes.add, route)

    def request(
        self,
        incoming: Incoming,
        pages: ArrayLike,
        states: States,
        prefix: int,
        aux_index: int | None,
    ) -> None:
        incoming.aux_index = aux_index
        request = partial(self.receiver.request, incoming, pages, states, prefix)
        self.post(self.inbound.attempt, incoming, request)

    def recompute(self, incoming: Incoming, body: bytes, api_key: str | None) -> None:
        """Has the request's prefill run `body`. Call this once the request has its links."""
        self.post(self.inbound.attempt, incoming, self._ask_to_recompute, incoming, body, api_key)

    def fail(self, incoming: Incoming, why: Failure) -> None:
        self.post(self.receiver.end, incoming, why)

    def lend(self, loan: Outgoing, events: Sequence[Pollable] = ()) -> None:
        """Prefill may pull what the loan holds, from when the events have fired."""
        self.after(events, partial(self._open_loan, loan))

    def recall(self, loan: Outgoing) -> None:
        """Its pages may be reused at once. No pull that reads them from now on can succeed."""
        self.post(self._end_loan, loan)

    def close(self) -> None:
        self.post(self.downlinks.wind_down)
        if self.lending is None:
            super().close()
        else:
            self.lending.close(super().close)

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]:
        ranks = self.client.query_dp_ranks(address, rooms)
        if not ranks:
            time.sleep(_REQUERY_SECONDS)
        return ranks

    def _ask_to_recompute(self, incoming: Incoming, body: bytes, api_key: str | None) -> None:
        if len(body) > MAX_RECOMPUTE_BYTES:
            detail = f"a request to recompute may have {MAX_RECOMPUTE_BYTES} bytes, not {len(body)}"
            self.receiver.end(incoming, failure("recompute", detail))
        elif not incoming.ended:
            link = incoming.downloads[0].link
            proof = key_proof(api_key, link.peer.record, link.id)
            link.send(Recompute(incoming.generation, body, proof))

    def _open_loan(self, loan: Outgoing, error: Exception | None) -> None:
        if self.lending is not None and error is None:
            self.lending.sender.open(loan)

    def _end_loan(self, loan: Outgoing) -> None:
        if self.lending is not None:
            self.lending.sender.fail(loan, _RETURNED)

    def _advance(self) -> None:
        self.inbound.advance()
        if self.lending is not None:
            self.lending.advance()

    def _tick(self, once_a_second: bool) -> None:
        self.downlinks.tick(once_a_second)
        self.routes.tick()
        self.linked = frozenset(self.routes.linked())
        self.node.reports.tick()
        self._report_health(self.downlinks.unhealthy_reason())
        self.node.metrics.set(
            rooms=len(self.receiver.rooms),
            peers=len(self.downlinks.open()),
            slots_in_use=self.node.local.slots.in_use,
            slots_withheld=self.node.local.slots.withheld,
            tokens_withheld=self.receiver.withheld.tokens,
        )
        if self.lending is not None:
            self.lending.tick()
            self.node.metrics.set(
                pull_peers=len(self.lending.uplinks.open),
                pull_slots_in_use=self.lending.sender.local.slots.in_use,
            )
