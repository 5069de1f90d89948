"""Prefill's links: whom it accepts, and when it drops them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from sgl_disagg_ext.errors import DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel, lone_frame
from sgl_disagg_ext.protocol.facts import require_same
from sgl_disagg_ext.protocol.limits import MAX_LINKS
from sgl_disagg_ext.protocol.link_survey import LinkSurvey
from sgl_disagg_ext.protocol.orphans import Orphans
from sgl_disagg_ext.protocol.outgoing import DecodeLink, DecodeMember
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Cause, Failure, failure, lost_peer

logger = logging.getLogger(__name__)

# A router sends nothing to an unhealthy server, so only time can give it another try.
_UNHEALTHY_SECONDS = 15.0


class AcceptorIO(Protocol):
    """A `route` is a connection whose caller has proved the token. None of these may block."""

    def transmit(self, route: Any, frame: bytes) -> bool:
        """False if the connection has gone."""

    def hang_up(self, route: Any) -> None: ...

    def attach(self, link: DecodeLink) -> None:
        """Give the link a peer on the wire. Raises ProtocolError if its `Hello` names none."""

    def approach(self, link: DecodeLink, then: Callable[[bytes | Exception], None]) -> None:
        """Report what decode's wire must know, once no earlier write could get in with ours."""

    def probe(self, link: DecodeLink, then: Callable[[bytes | Exception], None]) -> None:
        """Make the test write, and report the wire's first note for decode."""

    def answer(self, link: DecodeLink, question: bytes) -> bytes:
        """The wire's answer to decode's fence."""

    def time_link(self, link: DecodeLink, then: Callable[[m.Speed | Exception], None]) -> None: ...

    def recompute(
        self, link: DecodeLink, asked: m.Recompute, then: Callable[[Exception | None], None]
    ) -> None:
        """Have this rank's server run the request, and report when it has ended."""

    def detach(self, link: DecodeLink) -> None:
        """Close the link's peer. Its running writes are still reported."""


@dataclass(eq=False)
class Acceptor:
    sender: Sender
    io: AcceptorIO
    epoch: str
    transport: str
    links: dict[Any, DecodeLink] = field(default_factory=dict)
    # When a write last could not reach a decode rank at all, and why.
    _unwritable: tuple[float, str] = float("-inf"), ""
    # Links whose test write is under way.
    _probing: set[DecodeLink] = field(default_factory=set)
    _recomputing: set[DecodeMember] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._orphans = Orphans(self.sender)
        self._survey = LinkSurvey(self.sender, self.io.time_link)

    def complaint(self) -> str | None:
        """Why this rank is unhealthy, if it is: it has just failed to write, and serves nobody."""
        when, why = self._unwritable
        return (
            why if self.sender.now < when + _UNHEALTHY_SECONDS and not self.sender.links else None
        )

    def wind_down(self) -> None:
        """Fail every request, which also answers each grant that is not being written."""
        why = failure("peer_lost", "prefill is shutting down")
        members = [each for link in self.sender.links.values() for each in link.members.values()]
        for outgoing in list(self.sender.rooms):
            self.sender.fail(outgoing, why)
        for member in members:
            if member.state != "failed":
                self.sender.lobby.fail(member.room, why, self.sender.now)

    def read(self, route: Any, frame: bytes) -> None:
        channel = self.links[route].channel if route in self.links else Channel(FROM_DECODE)
        try:
            for message in channel.open(frame):
                self._hear(route, channel, message)
                if route not in self.links:
                    return
        except Exception as error:
            if not isinstance(error, DisaggError):
                logger.exception("Could not handle a control message")
            cause: Cause = "mismatch" if isinstance(error, LayoutError) else "protocol"
            self._refuse(route, failure(cause, error))

    def ended(self, route: Any) -> None:
        """The connection has gone, or its caller has fallen silent."""
        if route in self.links:
            self._drop(self.links[route], lost_peer(self.sender.limits.peer_timeout))

    def send_unsent(self) -> None:
        self.sender.send_unsent(lambda link, frame: self.io.transmit(link.route, frame), self._drop)

    def tick(self, ping: bool) -> None:
        sender = self.sender
        sender.tick()
        self._orphans.tick()
        for link, why in sender.stalled_links().items():
            self._refuse(link.route, why)
        for link in [link for link in sender.doubted if link not in self._probing]:
            self._probe(link)
        for link in list(self.links.values()):
            if link.closed:
                self._drop(link, lost_peer(sender.limits.peer_timeout))
            elif link.is_open and ping:
                sender.send(link, m.Ping())

    def _hear(self, route: Any, channel: Channel, message: m.Message) -> None:
        link, sender = self.links.get(route), self.sender
        if link is None and isinstance(message, m.WithoutLink):
            if isinstance(message, m.Reject):
                why = failure("rejected", message.failure.detail, message.side)
                sender.lobby.reject(message.room, message.side, why, sender.now)
                self._reply(route, m.Noted())
            elif isinstance(message, m.Measure):
                self._survey.answer(message, partial(self._reply, route))
            else:
                self._admit(route, channel, message)
        elif link is not None and isinstance(message, m.Admitted):
            link.on("admit")
            self._probe(link)
        elif link is None or not link.is_open:
            raise ProtocolError(f"{type(message).__name__} came without an open link")
        elif isinstance(message, m.WireNote):
            sender.send(link, m.WireNote(self.io.answer(link, message.body)))
        elif isinstance(message, m.Recompute):
            self._recompute(link, message)
        else:
            sender.handle(link, message)
            if isinstance(message, m.Open) and message.generation in link.members:
                self._orphans.opened(link.members[message.generation])

    def _reply(self, route: Any, message: m.Message) -> None:
        self.io.transmit(route, lone_frame(message))
        self.io.hang_up(route)

    def _recompute(self, link: DecodeLink, asked: m.Recompute) -> None:
        member = link.members.get(asked.generation)
        if member is not None and member not in self._recomputing:
            self._recomputing.add(member)
            self.io.recompute(link, asked, partial(self._recomputed, member))

    def _recomputed(self, member: DecodeMember, error: Exception | None) -> None:
        self._recomputing.remove(member)
        if error is not None and member.state not in ("done", "failed"):
            detail = f"prefill did not recompute the request: {error}"
            self.sender.fail_member(member, failure("recompute", detail))

    def _admit(self, route: Any, channel: Channel, hello: m.Hello) -> None:
        if hello.target != self.epoch:
            self._refuse(route, failure("peer_lost", "prefill has restarted"), replaced=True)
            return
        if (theirs := hello.transport) != (ours := self.transport):
            raise LayoutError(f"the transport differs: prefill has {ours}, decode has {theirs}")
        if len(self.links) >= MAX_LINKS:
            raise ProtocolError(f"{MAX_LINKS} decode ranks are already connected")
        link = DecodeLink(self.sender.shard, hello, channel, route)
        require_same(self.sender.limits.about.model, hello.facts)
        self.io.attach(link)
        self.links[route] = link
        self.io.approach(link, partial(self._approached, link))

    def _approached(self, link: DecodeLink, result: bytes | Exception) -> None:
        if link.closed:
            return
        if isinstance(result, Exception):
            self._cannot_write(link, result)
        else:
            link.on("approach")
            self.sender.send(link, m.Approach(result))

    def _probe(self, link: DecodeLink) -> None:
        self._probing.add(link)
        self.io.probe(link, partial(self._probed, link))

    def _probed(self, link: DecodeLink, result: bytes | Exception) -> None:
        self._probing.remove(link)
        self.sender.doubted.pop(link, None)
        if isinstance(result, Exception) and not link.closed:
            self._cannot_write(link, result)
        elif not isinstance(result, Exception) and link.state == "probing":
            try:
                self.sender.add_link(link, result)
            except ProtocolError as error:
                self._refuse(link.route, failure("protocol", error))

    def _cannot_write(self, link: DecodeLink, error: Exception) -> None:
        detail = f"prefill cannot write to {link.hello.name}; {error}"
        self._refuse(link.route, failure("write_failed", detail))

    def _refuse(self, route: Any, why: Failure, replaced: bool = False) -> None:
        logger.warning("Refused a decode rank: %s", why.detail)
        if why.cause == "write_failed":
            self._unwritable = self.sender.now, why.detail
        self._reply(route, m.Refuse(why, replaced))
        if route in self.links:
            self._drop(self.links[route], why)

    def _drop(self, link: DecodeLink, why: Failure) -> None:
        logger.info("Lost %s", link.hello.name)
        del self.links[link.route]
        self.io.hang_up(link.route)
        if link.is_open and why.cause == "peer_lost":
            self._orphans.lost(link.hello.name)
        self.sender.lose_link(link, why)
        self.io.detach(link)
