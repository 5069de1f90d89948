"""Prefill's links: whom it accepts, when it drops them, and when it closes data connections."""

import hmac
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from sgl_disagg_ext.addresses import split_address
from sgl_disagg_ext.errors import DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol._facts import LACKS_CHECKS, require_same
from sgl_disagg_ext.protocol._link_survey import LinkSurvey
from sgl_disagg_ext.protocol._orphans import Orphans
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel, lone_frame
from sgl_disagg_ext.protocol.limits import MAX_LINKS
from sgl_disagg_ext.protocol.outgoing import DecodeLink
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Cause, Failure, failure, lost_peer

logger = logging.getLogger(__name__)

# A router sends nothing to an unhealthy server, so only time can give it another try.
_UNHEALTHY_SECONDS = 15.0
_SLOW_WRITE_SECONDS = 0.5
# No decode can restart within this time. After a longer pause, another may have its port.
_PAUSE_SECONDS = 2.0
# Two pings fit into this. The first makes a rebooted host answer, so that the second fails.
_RECHECK_SECONDS = 0.5


class AcceptorIO(Protocol):
    """A `route` is the control socket's name for one connection. None of these may block."""

    def transmit(self, route: bytes, frame: bytes) -> bool:
        """False if the connection has gone."""

    def greet(self, link: DecodeLink, then: Callable[[m.Connections | Exception], None]) -> None:
        """Make a small test write, and report the data connections that it opened."""

    def time_link(self, link: DecodeLink, then: Callable[[m.Speed | Exception], None]) -> None: ...

    def data_connections(self, link: DecodeLink) -> m.Connections: ...

    def close_data_connections(self, departed: "Departed") -> None: ...

    def abandon(self, link: DecodeLink) -> None:
        """On RDMA, stop retrying the link's writes."""

    def cut_slow_handshakes(self, links: list[DecodeLink]) -> None: ...


class Departed(NamedTuple):
    """A decode rank whose data connections are closed at `due`, unless it has come back."""

    due: float
    session: str
    address: tuple[str, int]
    adapters: tuple[str, ...] = ()


@dataclass(eq=False)
class Acceptor:
    sender: Sender
    io: AcceptorIO
    epoch: str
    token: str = field(repr=False)
    # As Mooncake names it, and as release 0.1.0 does, whose `Hello` has only that name.
    transports: tuple[str, str]
    links: dict[bytes, DecodeLink] = field(default_factory=dict)
    departed: deque[Departed] = field(default_factory=deque)
    # No write may start after this time. Ticks move it on, except while the links are rechecked.
    links_trusted_until: float = float("-inf")
    _last_tick: float = float("-inf")
    _rechecking_until: float = float("-inf")
    # When a write last could not reach a decode rank at all, and why.
    _unwritable: tuple[float, str] = float("-inf"), ""
    # Links whose test write is under way, and when it should have ended.
    _greeting: dict[DecodeLink, float] = field(default_factory=dict)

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

    def read(self, route: bytes, frame: bytes, *ignored: bytes) -> None:
        channel = self.links[route].channel if route in self.links else Channel(FROM_DECODE)
        try:
            for message in channel.open(frame):
                self._hear(route, channel, message)
        except Exception as error:
            if not isinstance(error, DisaggError):
                logger.exception("Could not handle a control message")
            cause: Cause = "mismatch" if isinstance(error, LayoutError) else "protocol"
            self._refuse(route, failure(cause, error))

    def send_unsent(self) -> None:
        self.sender.send_unsent(lambda link, frame: self.io.transmit(link.route, frame), self._drop)

    def tick(self, ping: bool) -> None:
        sender = self.sender
        sender.tick()
        self._orphans.tick()
        ping |= not self._renew_trust()
        for link, why in sender.stalled_links().items():
            self._refuse(link.route, why)
        for link in [link for link in sender.doubted if link not in self._greeting]:
            self._write_greeting(link)
        for link in list(self.links.values()):
            if link.closed:
                self._drop(link, lost_peer(sender.limits.peer_timeout))
            elif link.is_open and (ping or (link.writes and link.hello.adapters)):
                # A failed send is the only way in which prefill learns that a connection has gone.
                # During an RDMA write it must learn that before Mooncake's first retry.
                sender.send(link, m.Ping())
        while self.departed and self.departed[0].due <= sender.now:
            departed = self.departed.popleft()
            if departed.address not in map(_data_address, self.links.values()):
                self.io.close_data_connections(departed)
        if slow := self._slow_links():
            self.io.cut_slow_handshakes(slow)

    def _renew_trust(self) -> bool:
        """False while a rank that has been frozen finds out which of its links have gone."""
        now = self.sender.now
        if self.links and now > self._last_tick + _PAUSE_SECONDS:
            self._rechecking_until = now + _RECHECK_SECONDS
        self._last_tick = now
        if now >= self._rechecking_until:
            self.links_trusted_until = now + _PAUSE_SECONDS
        return now >= self._rechecking_until

    def _slow_links(self) -> list[DecodeLink]:
        """Mooncake shakes hands for a greeting and, on RDMA, again when it retries a write."""
        now, limits = self.sender.now, self.sender.limits
        slow = [link for link, deadline in self._greeting.items() if deadline <= now]
        if limits.about.adapters:
            latest = now + limits.write_timeout - _SLOW_WRITE_SECONDS
            slow += (write.link for write in self.sender.writes if write.deadline <= latest)
        return slow

    def _hear(self, route: bytes, channel: Channel, message: m.Message) -> None:
        link, sender = self.links.get(route), self.sender
        if link is None and isinstance(message, m.WithoutLink):
            if not hmac.compare_digest(message.token.encode(), self.token.encode()):
                raise LayoutError("SGL_DISAGG_TOKEN differs between prefill and decode")
            if isinstance(message, m.Reject):
                why = failure("rejected", message.failure.detail, message.side)
                sender.lobby.reject(message.room, message.side, why, sender.now)
            elif isinstance(message, m.Measure):
                self._survey.answer(message, lambda x: self.io.transmit(route, lone_frame(x)))
            else:
                self._greet(route, channel, message)
        elif link is None or not link.is_open:
            raise ProtocolError(f"{type(message).__name__} came without an open link")
        elif isinstance(message, m.ListConnections):
            sender.send(link, m.ConnectionList(message.census, self.io.data_connections(link)))
        else:
            sender.handle(link, message)
            if isinstance(message, m.Open) and message.generation in link.members:
                self._orphans.opened(link.members[message.generation])

    def _greet(self, route: bytes, channel: Channel, hello: m.Hello) -> None:
        if hello.target != self.epoch:
            self._refuse(route, failure("peer_lost", "prefill has restarted"), replaced=True)
            return
        ours = self.transports[0 if hello.protocol else 1]
        if (theirs := hello.protocol or hello.transport) != ours:
            raise LayoutError(f"the transport differs: prefill has {ours}, decode has {theirs}")
        if len(self.links) >= MAX_LINKS:
            raise ProtocolError(f"{MAX_LINKS} decode ranks are already connected")
        link = DecodeLink(self.sender.shard, hello, channel, route)
        require_same(self.sender.limits.about.model, hello.facts or {})
        if hello.facts is None:
            logger.warning(LACKS_CHECKS, hello.name)
        self.links[route] = link
        self._write_greeting(link)

    def _write_greeting(self, link: DecodeLink) -> None:
        self.io.greet(link, partial(self._greeted, link))
        self._greeting[link] = self.sender.now + self.sender.limits.greeting_timeout

    def _greeted(self, link: DecodeLink, result: m.Connections | Exception) -> None:
        del self._greeting[link]
        self.sender.doubted.pop(link, None)
        if isinstance(result, Exception) and not link.closed:
            detail = f"prefill cannot write to decode's Mooncake engine at {link.hello.session}"
            self._refuse(link.route, failure("write_failed", f"{detail}; {result}"))
        elif not isinstance(result, Exception) and link.state == "opening":
            try:
                self.sender.add_link(link, result)
            except ProtocolError as error:
                self._refuse(link.route, failure("protocol", error))

    def _refuse(self, route: bytes, why: Failure, replaced: bool = False) -> None:
        logger.warning("Refused a decode rank: %s", why.detail)
        if why.cause == "write_failed":
            self._unwritable = self.sender.now, why.detail
        self.io.transmit(route, lone_frame(m.Refuse(why, replaced)))
        if route in self.links:
            self._drop(self.links[route], why)

    def _drop(self, link: DecodeLink, why: Failure) -> None:
        logger.info("Lost %s", link.hello.name)
        del self.links[link.route]
        if link.is_open and why.cause == "peer_lost":
            self._orphans.lost(link.hello.name)
        if link.state != "never_opened" and link.hello.adapters:
            self.io.abandon(link)
        if link.is_open and (link.hello.data_port or link.hello.adapters):
            # Mooncake closes a data connection only after a failed write. During a partition that
            # write would hang and hold up the peer's next link, so it is put off for a while.
            due = self.sender.now + self.sender.limits.bootstrap_timeout
            self.departed.append(
                Departed(due, link.session, _data_address(link), link.hello.adapters)
            )
        self.sender.lose_link(link, why)


def _data_address(link: DecodeLink) -> tuple[str, int]:
    host, handshake_port = split_address(link.hello.session)
    return host, link.hello.data_port or handshake_port
