"""A decode rank: runs the receiver against real sockets and kernels."""

import itertools
import logging
import socket
import time
from collections.abc import Callable
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.incoming import Downlink, Incoming, IssuedGrant
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.messages import MAX_RECOMPUTE_BYTES, PROBE_BYTES, Hello, Recompute
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.routing import Route, Routes
from sgl_disagg_ext.protocol.source import States
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.control.connection import Connection
from sgl_disagg_ext.transfer.control.dialing import dial
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import OnHealth, Reactor
from sgl_disagg_ext.transfer.recompute import key_proof

logger = logging.getLogger(__name__)

_REQUERY_SECONDS = 0.01


class DecodeRank(Reactor):
    """The scheduler calls the methods from `connect` to `close`, and the protocol the others."""

    def __init__(self, node: Node, on_health: OnHealth | None = None) -> None:
        super().__init__(node, on_health)
        self.client = BootstrapClient(node.settings, node.limits.peer_timeout / 3, guarded=True)
        self.topology, self.ask_doors = self.client.topology, self.client.ask_doors
        self.receiver = Receiver(node.local, node.wire.fence(self.in_background), self)
        self.downlinks = Downlinks(self.links, self.receiver, self)
        self.routes = Routes(self.receiver, self.downlinks, self)
        # The address and DP rank of each prefill to which it has links. The scheduler reads this.
        self.linked: frozenset[tuple[str, int]] = frozenset()
        self._lands_late = node.wire.lands_on_default_stream
        self._probe_numbers = itertools.count()
        self._probes: dict[Downlink, int] = {}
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
        self.post(self._try, incoming, self.receiver.request, incoming, pages, states, prefix)

    def recompute(self, incoming: Incoming, body: bytes, api_key: str | None) -> None:
        """Has the request's prefill run `body`. Call this once the request has its links."""
        self.post(self._try, incoming, self._ask_to_recompute, incoming, body, api_key)

    def fail(self, incoming: Incoming, why: Failure) -> None:
        self.post(self.receiver.end, incoming, why)

    def close(self) -> None:
        self.post(self.downlinks.wind_down)
        super().close()

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]:
        ranks = self.client.query_dp_ranks(address, rooms)
        if not ranks:
            time.sleep(_REQUERY_SECONDS)
        return ranks

    def dial(self, rank: RankRecord, then: Callable[[Connection | Exception], None]) -> None:
        seconds = min(self.node.limits.peer_timeout, GRACE_SECONDS)
        work = partial(dial, rank, self.node.settings.token, seconds)
        self.in_background(work, lambda dialed: then(self._adopt(dialed)))

    def hello(self, link: Downlink) -> Hello:
        node, about = self.node, self.node.limits.about
        self._probes[link] = next(self._probe_numbers)
        return Hello(
            link=link.id,
            target=link.epoch,
            epoch=node.epoch,
            name=f"decode {node.shard.position} at {node.wire.address}",
            shard=node.shard,
            regions=node.addresses.regions,
            staging=node.staging,
            transport=node.wire.transport,
            wire=node.wire.metadata(link.id),
            probe=self._probes[link],
            server=about.server or node.epoch,
            address=about.address or node.host,
            facts=dict(about.model),
        )

    def admit(self, link: Downlink, note: bytes) -> None:
        self.node.wire.admit(link.id, note)

    def dismiss(self, link: Downlink) -> None:
        if self._probes.pop(link, None) is not None:
            self.node.wire.dismiss(link.id)

    def read_probe(self, link: Downlink, then: Callable[[bytes | Exception], None]) -> None:
        def read() -> bytes:
            if self._lands_late:
                copier.follow_default_stream()
            return copier.read([(cell, PROBE_BYTES)])

        copier, cell = self.node.copier, self.node.staging.probe_cell(self._probes[link])
        self.waiters.run(read, then)

    def land(self, grant: IssuedGrant) -> None:
        if grant.run is None and not grant.download.link.checksum and not self._lands_late:
            self.receiver.landed(grant)
        else:
            self.waiters.run(partial(self._scatter, grant), partial(self._scattered, grant))

    def store_aux(self, incoming: Incoming) -> None:
        if incoming.aux_index is not None:
            write = partial(self.node.aux.write, incoming.aux_index, incoming.aux)
            if self.node.aux.blocks:
                self.waiters.run(write, partial(self._stored_aux, incoming))
                return
            self._try(incoming, write)
        self.receiver.stored_aux(incoming)

    def _adopt(self, dialed: socket.socket | Exception) -> Connection | Exception:
        if isinstance(dialed, Exception):
            return dialed
        try:
            connection = Connection(self.connections, dialed)
        except OSError as error:
            return error
        connection.on_frame = partial(self.links.read, connection)
        connection.on_end = lambda error: self.links.ended(connection)
        connection.trust()
        return connection

    def _ask_to_recompute(self, incoming: Incoming, body: bytes, api_key: str | None) -> None:
        if len(body) > MAX_RECOMPUTE_BYTES:
            detail = f"a request to recompute may have {MAX_RECOMPUTE_BYTES} bytes, not {len(body)}"
            self.receiver.end(incoming, failure("recompute", detail))
        elif not incoming.ended and (rank := (link := incoming.downloads[0].link).peer.record):
            link.send(Recompute(incoming.generation, body, key_proof(api_key, rank, link.id)))

    def _scatter(self, grant: IssuedGrant) -> bytes:
        """Runs on a waiter. Returns the digests of what is in the pool, if the link wants them."""
        node, checksum, began = self.node, grant.download.link.checksum, time.monotonic()
        job: Job = node.copier.follow_default_stream() if self._lands_late else Finished()
        if grant.run is not None:
            job = node.copier.scatter(
                *grant.target, node.staging.address(grant.run.start), checksum
            )
        elif checksum:
            job = node.copier.digest(*grant.target)
        block_until(job)
        ended = time.monotonic()
        node.metrics.count("stage_seconds", "scatter", ended - began)
        grant.note("scatter", began, ended)
        return job.digests()

    def _scattered(self, grant: IssuedGrant, digests: bytes | Exception) -> None:
        if isinstance(digests, Exception):
            self._crashed(grant.download.incoming, digests)
            digests = b""
        self.receiver.landed(grant, digests)

    def _stored_aux(self, incoming: Incoming, error: Exception | None) -> None:
        if error is not None:
            self._crashed(incoming, error)
        self.receiver.stored_aux(incoming)

    def _try(self, incoming: Incoming, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._crashed(incoming, error)

    def _crashed(self, incoming: Incoming, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", incoming.room, exc_info=error)
        self.receiver.end(incoming, failure("internal", repr(error)))

    def _advance(self) -> None:
        self.receiver.granting.grant()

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
