"""Decode's links, one to each prefill process, and its search for proof that writes have ended."""

import logging
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from sgl_disagg_ext.errors import DisaggError, LayoutError
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.routing import Routes, RoutingIO
from sgl_disagg_ext.protocol.states import Failure, failure, lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.withheld import Fence

logger = logging.getLogger(__name__)


class ConnectorIO(RoutingIO, Protocol):
    def dial(self, rank: RankRecord) -> Any:
        """Blocks. Returns a connection to the rank, on which both have proved the token."""

    def connect(
        self,
        link: PrefillLink,
        dialed: Any,
        on_frame: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> m.Hello:
        """Give the link that connection, and return this rank's introduction."""

    def transmit(self, link: PrefillLink, frame: bytes) -> bool:
        """False if the connection has gone."""

    def admit(self, link: PrefillLink, note: bytes) -> None:
        """Have the wire let the link's rank in, until `disconnect`."""

    def disconnect(self, link: PrefillLink) -> None: ...

    def read_probe(self, link: PrefillLink, then: Callable[[bytes | Exception], None]) -> None:
        """Report what lies in the cell that the link's `Hello` named."""


class Connector:
    def __init__(self, receiver: Receiver, io: ConnectorIO, fence: Fence) -> None:
        self.links: dict[str, PrefillLink] = {}
        self.routes = Routes(receiver, io, self.link_to)
        self._receiver, self._io, self._fence = receiver, io, fence

    def link_to(self, rank: RankRecord, source: Shard) -> PrefillLink:
        """The link to `rank`, which may not be open yet."""
        if rank.epoch not in self.links:
            link = PrefillLink(secrets.token_hex(8), rank, source, self._receiver.shard)
            self.links[rank.epoch] = link
            self._io.in_background(partial(self._io.dial, rank), partial(self._dialed, link))
        return self.links[rank.epoch]

    def send_unsent(self) -> None:
        self._receiver.send_unsent(self._io.transmit, self._drop)

    def tick(self, ping: bool) -> None:
        self._receiver.tick()
        self.routes.tick()
        self._release_fenced()
        if ping:
            self._ask_silent_senders()
            question = self._fence.question()
            for link in self.links.values():
                if link.is_open:
                    message = m.Ping() if question is None else m.WireNote(question)
                    self._receiver.send(link, message)

    def complaint(self) -> str | None:
        return self._receiver.complaint(
            {link.server for link in self.links.values() if link.is_open}
        )

    def wind_down(self) -> None:
        for incoming in list(self._receiver.rooms):
            self._receiver.fail(incoming, failure("peer_lost", "decode is shutting down"))

    def _dialed(self, link: PrefillLink, dialed: Any) -> None:
        error = dialed
        if not isinstance(dialed, Exception):
            on_end = partial(self._drop, link, lost_peer(self._receiver.limits.peer_timeout))
            try:
                hello = self._io.connect(link, dialed, partial(self._read, link), on_end)
                self._receiver.send(link, hello)
                return
            except Exception as raised:
                error = raised
        if isinstance(error, DisaggError):
            self._drop(
                link, failure("mismatch" if isinstance(error, LayoutError) else "protocol", error)
            )
        else:
            self._drop(link, failure("unreachable", f"cannot connect to its control port: {error}"))
        if isinstance(error, ConnectionRefusedError):
            # Its host is up and nothing listens on the port, so the process has exited.
            self._receiver.withheld.sender_drained(link.epoch)

    def _read(self, link: PrefillLink, frame: bytes) -> None:
        try:
            for message in link.channel.open(frame):
                self._hear(link, message)
                if isinstance(message, m.Refuse):
                    self._drop(link, message.failure)
                    return
        except Exception as error:
            if not isinstance(error, DisaggError):
                logger.exception("Could not handle a control message")
            self._drop(link, failure("protocol", error))

    def _hear(self, link: PrefillLink, message: m.Message) -> None:
        if isinstance(message, m.WireNote):
            self._fence.hear(link, message.body)
        elif isinstance(message, m.Approach):
            link.on("admit")
            self._io.admit(link, message.note)
            self._receiver.send(link, m.Admitted())
        elif isinstance(message, m.Welcome):
            link.on("welcome")
            self._fence.hear(link, message.note)
            self._io.read_probe(link, partial(self._check_probe, link, message))
        else:
            self._receiver.handle(link, message)

    def _check_probe(self, link: PrefillLink, welcome: m.Welcome, found: bytes | Exception) -> None:
        if link.closed:
            return
        if found == link.epoch.encode():
            self._receiver.open_link(link, welcome)
            self.routes.link_opened()
            return
        detail = (
            f"decode cannot read prefill's test write: {found!r}"
            if isinstance(found, Exception)
            else "prefill's test write did not land where decode looked for it, so the transport "
            "would misplace KV. Run `sgl-disagg doctor` on both hosts"
        )
        self._drop(link, failure("write_failed", detail))

    def _drop(self, link: PrefillLink, why: Failure) -> None:
        del self.links[link.epoch]
        self._io.disconnect(link)
        self._receiver.lose_link(link, why)
        self._lost(link, why)

    def _lost(self, link: PrefillLink, why: Failure) -> None:
        self.routes.link_lost(link, why)
        if link.state == "lost":
            logger.warning("Lost %s: %s", link.name, why.detail)
            self._release_fenced()
            self._ask_silent_senders()

    def _ask_silent_senders(self) -> None:
        """On a new link the sender can say that its writes have ended. A refusal shows it too."""
        for hold in self._receiver.withheld.holds:
            if not hold.sender_exited:
                self.link_to(hold.link.rank, hold.link.source).server = hold.link.server

    def _release_fenced(self) -> None:
        for hold in self._fence.passed():
            hold.on("fence_passed")
            self._receiver.withheld.release(hold)
