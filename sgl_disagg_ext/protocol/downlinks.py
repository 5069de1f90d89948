"""Asks other ranks to write to this one, and looks for proof that their writes have ended."""

import logging
import secrets
from collections.abc import Callable
from functools import partial
from typing import Protocol

from sgl_disagg_ext.errors import DisaggError, ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import Failure, failure, failure_from
from sgl_disagg_ext.protocol.incoming import Downlink
from sgl_disagg_ext.protocol.links import Connection, Link, Links
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import LinkState
from sgl_disagg_ext.protocol.topology import RankRecord, Sending

logger = logging.getLogger(__name__)


class DownlinkIO(Protocol):
    """None of these may block."""

    def dial(self, rank: RankRecord, then: Callable[[Connection | Exception], None]) -> None:
        """Report a connection whose frames and end go to `Links`."""

    def hello(self, link: Downlink) -> m.Hello: ...

    def admit(self, link: Downlink, note: bytes) -> None:
        """Have the wire let the link's peer in, until `dismiss`."""

    def dismiss(self, link: Downlink) -> None: ...

    def read_probe(self, link: Downlink, then: Callable[[bytes | Exception], None]) -> None:
        """Report what lies in the cell that the link's `Hello` named."""


class Downlinks:
    def __init__(self, links: Links, receiver: Receiver, io: DownlinkIO) -> None:
        self.all: dict[Link, Downlink] = {}
        # It is told of each link that has opened, or has ended for a reason.
        self.on_change: Callable[[Downlink, Failure | None], None] = lambda link, why: None
        self._by_epoch: dict[str, Downlink] = {}
        self._links, self._receiver, self._io = links, receiver, io
        self._local, self._withheld = receiver.local, receiver.withheld
        links.serve(m.ToReceiver, self)

    def link_to(self, peer: Sending) -> Downlink:
        """It may not be open yet."""
        if peer.epoch in self._by_epoch:
            return self._by_epoch[peer.epoch]
        link_id, own = secrets.token_hex(8), self._local.shard
        link = Downlink(Link(self._links.unsent), link_id, peer, own)
        link.holder.wake = partial(self._receiver.granting.wake, link)
        self.all[link.control] = self._by_epoch[peer.epoch] = link
        self._io.dial(peer.record, partial(self._dialed, link))
        return link

    def close(self, link: Downlink) -> None:
        self._links.drop(link.control, failure("aborted", "it is no longer needed"))

    def hear(self, control: Link, message: m.Message) -> None:
        link = self.all.get(control)
        match message:
            case m.Approach(note) if link is not None:
                link.become(LinkState.ADMITTING)
                self._io.admit(link, note)
                link.send(m.Admitted())
            case m.Welcome() if link is not None:
                link.become(LinkState.PROBING)
                self._withheld.fence.hear(link, message.note)
                self._io.read_probe(link, partial(self._check_probe, link, message))
            case _ if link is None or not link.is_open:
                raise ProtocolError(f"{type(message).__name__} is out of place on this link")
            case m.WireAnswer(body):
                self._withheld.fence.hear(link, body)
            case _:
                self._receiver.hear(link, message)

    def lost(self, control: Link, why: Failure, replaced: bool) -> None:
        if (link := self.all.pop(control, None)) is None:
            return
        del self._by_epoch[link.epoch]
        link.lose()
        self._io.dismiss(link)
        self._receiver.lose_link(link, why)
        if replaced:
            self._withheld.sender_drained(link.epoch)
        self.on_change(link, why)
        if link.state is LinkState.LOST:
            logger.warning("Lost %s: %s", link.name, why.detail)
            self._ask_silent_senders()

    def tick(self, once_a_second: bool) -> None:
        self._receiver.tick()
        for hold in self._withheld.fence.passed():
            self._withheld.release(hold)
        if once_a_second:
            self._ask_silent_senders()
            if (question := self._withheld.fence.question()) is not None:
                for link in self.open():
                    link.send(m.WireQuestion(question))

    def open(self) -> list[Downlink]:
        return [link for link in self.all.values() if link.is_open]

    def unhealthy_reason(self) -> str | None:
        return self._withheld.unhealthy_reason({link.peer.server for link in self.open()})

    def wind_down(self) -> None:
        why = failure("peer_lost", f"{self._local.receiver} is shutting down")
        for incoming in list(self._receiver.rooms):
            self._receiver.end(incoming, why)

    def _dialed(self, link: Downlink, result: Connection | Exception) -> None:
        if link.closed:
            if not isinstance(result, Exception):
                result.close()
        elif not isinstance(result, Exception):
            self._links.attach(link.control, result)
            link.send(self._io.hello(link))
        elif isinstance(result, DisaggError):
            self._links.drop(link.control, failure_from(result))
        else:
            why = failure("unreachable", f"cannot connect to its control port: {result}")
            # If its host is up and nothing listens on the port, the process has exited.
            self._links.drop(link.control, why, isinstance(result, ConnectionRefusedError))

    def _check_probe(self, link: Downlink, welcome: m.Welcome, found: bytes | Exception) -> None:
        if link.closed:
            return
        if found == link.epoch.encode():
            self._open(link, welcome)
            return
        sender, receiver = self._local.sender, self._local.receiver
        detail = (
            f"{receiver} cannot read {sender}'s test write: {found!r}"
            if isinstance(found, Exception)
            else f"{sender}'s test write did not land where {receiver} looked for it, so the "
            "transport would misplace KV. Run `sgl-disagg doctor` on both hosts"
        )
        self._links.drop(link.control, failure("write_failed", detail))

    def _open(self, link: Downlink, welcome: m.Welcome) -> None:
        limits, slots = self._local.limits, self._local.slots
        link.become(LinkState.OPEN)
        link.slot_bytes = min(welcome.slot_bytes, slots.slot_bytes)
        own_bytes = slots.chunk_bytes(link.holder.siblings)
        link.packed_bytes = min(limits.chunks.packed_bytes, own_bytes, welcome.packed_bytes)
        link.checksum = welcome.checksum or limits.checksum
        link.least_step_bytes = welcome.least_step_bytes
        for hold in self._withheld.holds:
            if hold.awaits_sender and hold.link.epoch == link.epoch:
                link.send(m.Flush(hold.link.id))
        self.on_change(link, None)

    def _ask_silent_senders(self) -> None:
        """On a new link the sender can say that its writes have ended. A refusal shows it too."""
        for hold in list(self._withheld.holds):
            if not hold.sender_exited:
                self.link_to(hold.link.peer)
