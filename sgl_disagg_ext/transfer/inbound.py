"""Runs a receiver against real sockets, kernels and a wire."""

import itertools
import logging
import socket
import time
from collections.abc import Callable
from functools import partial

from sgl_disagg_ext.kernels.copier import Finished, Job, block_until
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.incoming import Downlink, Incoming, IssuedGrant
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, Hello
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.control.connection import Connection
from sgl_disagg_ext.transfer.control.dialing import dial
from sgl_disagg_ext.transfer.node import End
from sgl_disagg_ext.transfer.reactor import Reactor

logger = logging.getLogger(__name__)


class Inbound:
    """The methods from `dial` to `store_aux` are `DownlinkIO` and `ReceiverIO`."""

    def __init__(self, reactor: Reactor, end: End) -> None:
        self._reactor, self._node, (self._local, self._wire) = reactor, reactor.node, end
        self.receiver = Receiver(end.local, end.wire.fence(reactor.in_background), self)
        self.downlinks = Downlinks(reactor.links, self.receiver, self)
        # The ranks from which a sender may pull in return.
        self.lenders: tuple[RankRecord, ...] = ()
        self._lands_late = end.wire.lands_on_default_stream
        self._probe_numbers = itertools.count()
        self._probes: dict[Downlink, int] = {}

    def advance(self) -> None:
        self.receiver.granting.grant()

    def attempt(self, incoming: Incoming, action: Callable[..., None], *args: object) -> None:
        """If the action raises, only that request fails."""
        try:
            action(*args)
        except Exception as error:
            self.crashed(incoming, error)

    def crashed(self, incoming: Incoming, error: Exception) -> None:
        logger.error("Room %d failed unexpectedly", incoming.room, exc_info=error)
        self.receiver.end(incoming, failure("internal", repr(error)))

    def dial(self, rank: RankRecord, then: Callable[[Connection | Exception], None]) -> None:
        seconds = min(self._local.limits.peer_timeout, GRACE_SECONDS)
        work = partial(dial, rank, self._node.settings.token, seconds)
        self._reactor.in_background(work, lambda dialed: then(self._adopt(dialed)))

    def hello(self, link: Downlink) -> Hello:
        local, wire, about = self._local, self._wire, self._local.limits.about
        self._probes[link] = next(self._probe_numbers)
        return Hello(
            link=link.id,
            target=link.epoch,
            epoch=local.epoch,
            name=f"{local.receiver} {local.shard.position} at {wire.address}",
            shard=local.shard,
            regions=local.pools.regions,
            staging=local.staging,
            transport=wire.transport,
            wire=wire.metadata(link.id),
            probe=self._probes[link],
            server=about.server or local.epoch,
            address=about.address or self._node.host,
            facts=dict(about.model),
            lenders=self.lenders,
        )

    def admit(self, link: Downlink, note: bytes) -> None:
        self._wire.admit(link.id, note)

    def dismiss(self, link: Downlink) -> None:
        if self._probes.pop(link, None) is not None:
            self._wire.dismiss(link.id)

    def read_probe(self, link: Downlink, then: Callable[[bytes | Exception], None]) -> None:
        def read() -> bytes:
            if self._lands_late:
                copier.follow_default_stream()
            return copier.read([(cell, PROBE_BYTES)])

        copier, cell = self._node.copier, self._local.staging.probe_cell(self._probes[link])
        self._reactor.waiters.run(read, then)

    def land(self, grant: IssuedGrant) -> None:
        if grant.run is None and not grant.download.link.checksum and not self._lands_late:
            self.receiver.landed(grant)
        else:
            scatter = partial(self._scatter, grant)
            self._reactor.waiters.run(scatter, partial(self._scattered, grant))

    def store_aux(self, incoming: Incoming) -> None:
        if incoming.aux_index is not None:
            write = partial(self._node.aux.write, incoming.aux_index, incoming.aux)
            if self._node.aux.blocks:
                self._reactor.waiters.run(write, partial(self._stored_aux, incoming))
                return
            self.attempt(incoming, write)
        self.receiver.stored_aux(incoming)

    def _adopt(self, dialed: socket.socket | Exception) -> Connection | Exception:
        if isinstance(dialed, Exception):
            return dialed
        try:
            connection = Connection(self._reactor.connections, dialed)
        except OSError as error:
            return error
        links = self._reactor.links
        connection.on_frame = partial(links.read, connection)
        connection.on_end = lambda error: links.ended(connection)
        connection.trust()
        return connection

    def _scatter(self, grant: IssuedGrant) -> bytes:
        """Runs on a waiter. Returns the digests of what is in the pool, if the link wants them."""
        copier, checksum, began = self._node.copier, grant.download.link.checksum, time.monotonic()
        job: Job = copier.follow_default_stream() if self._lands_late else Finished()
        if grant.run is not None:
            slot = self._local.staging.address(grant.run.start)
            job = copier.scatter(*grant.target, slot, checksum)
        elif checksum:
            job = copier.digest(*grant.target)
        block_until(job)
        ended = time.monotonic()
        self._local.observer.worked("scatter", ended - began)
        grant.note("scatter", began, ended)
        return job.digests()

    def _scattered(self, grant: IssuedGrant, digests: bytes | Exception) -> None:
        if isinstance(digests, Exception):
            self.crashed(grant.download.incoming, digests)
            digests = b""
        self.receiver.landed(grant, digests)

    def _stored_aux(self, incoming: Incoming, error: Exception | None) -> None:
        if error is not None:
            self.crashed(incoming, error)
        self.receiver.stored_aux(incoming)
