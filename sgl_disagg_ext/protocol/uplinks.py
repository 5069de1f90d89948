"""Whom this rank agrees to write to, and when it stops."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.facts import require_same
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.limits import MAX_LINKS
from sgl_disagg_ext.protocol.links import Link, Links
from sgl_disagg_ext.protocol.outgoing import Uplink, Upload
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import LinkState

logger = logging.getLogger(__name__)

# A router sends nothing to an unhealthy server, so only time can give it another try.
_UNHEALTHY_SECONDS = 15.0


class UplinkIO(Protocol):
    """None of these may block."""

    def attach(self, link: Uplink) -> None:
        """Give the link a peer on the wire. Raises ProtocolError if its `Hello` names none."""

    def approach(self, link: Uplink, then: Callable[[bytes | Exception], None]) -> None:
        """Report what the peer's wire must know, once no earlier write could get in with ours."""

    def probe(self, link: Uplink, then: Callable[[bytes | Exception], None]) -> None:
        """Make the test write, and report the wire's first note for the peer."""

    def answer(self, link: Uplink, question: bytes) -> bytes:
        """The wire's answer to the peer's fence."""

    def measure(self, asked: m.Measure, reply: Callable[[m.Message], None]) -> None: ...

    def recompute(self, upload: Upload, asked: m.Recompute) -> None:
        """Have this rank's server run the request."""

    def detach(self, link: Uplink) -> None:
        """Close the link's peer. Its running writes are still reported."""


class Uplinks:
    def __init__(self, links: Links, sender: Sender, io: UplinkIO, transport: str) -> None:
        self.all: dict[Link, Uplink] = {}
        # By the id that its `Hello` gave it.
        self.open: dict[str, Uplink] = {}
        # It is told whenever a link has opened or has been lost.
        self.on_change: Callable[[], None] = lambda: None
        self._links, self._sender, self._io, self._transport = links, sender, io, transport
        self._local = sender.local
        # When a write last could not reach a peer at all, and why.
        self._unwritable = float("-inf"), ""
        # Links whose test write is under way.
        self._probing: set[Uplink] = set()
        links.serve(m.ToSender, self)

    def hear(self, control: Link, message: m.Message) -> None:
        link = self.all.get(control)
        match message:
            case m.Measure() if link is None:
                self._io.measure(message, partial(self._links.say_last, control))
            case m.Hello() if link is None:
                self._admit(control, message)
            case m.Admitted() if link is not None:
                link.become(LinkState.PROBING)
                self._probe(link)
            case _ if link is None or not link.is_open or isinstance(message, m.Hello | m.Measure):
                raise ProtocolError(f"{type(message).__name__} is out of place on this link")
            case m.WireQuestion(body):
                link.send(m.WireAnswer(self._io.answer(link, body)))
            case m.Recompute(generation) if generation in link.uploads:
                self._io.recompute(link.uploads[generation], message)
            case _:
                if isinstance(message, m.Flush) and (earlier := self.open.get(message.link)):
                    self._links.drop(earlier.control, failure("peer_lost", "the peer reconnected"))
                self._sender.hear(link, message)

    def lost(self, control: Link, why: Failure, replaced: bool) -> None:
        if (link := self.all.pop(control, None)) is None:
            return
        logger.info("Lost %s", link.name)
        if link.is_open:
            del self.open[link.hello.link]
        link.lose()
        self._sender.lose_link(link, why)
        self._io.detach(link)
        self.on_change()

    def tick(self) -> None:
        self._sender.tick()
        for write in self._sender.writing.newly_overdue():
            # The receiver then fails the link's requests, and withholds their targets.
            detail = (
                f"a write did not end within {self._local.limits.write_timeout:g} s "
                "(SGL_DISAGG_WRITE_TIMEOUT); the link between the two ranks is down or overloaded"
            )
            self._cannot_write(write.link, detail)
        for link in [link for link in self._sender.doubted if link not in self._probing]:
            self._probe(link)

    def unhealthy_reason(self) -> str | None:
        """A rank is unhealthy if it has just failed to write, and serves nobody."""
        when, why = self._unwritable
        return why if self._local.now < when + _UNHEALTHY_SECONDS and not self.open else None

    def wind_down(self) -> None:
        """Fail every request, which also answers each grant that is not being written."""
        sender, why = self._sender, failure("peer_lost", f"{self._local.sender} is shutting down")
        for meeting in [*sender.lobby.waiting.values(), *(x.meeting for x in sender.rooms)]:
            sender.end(meeting, why)

    def _admit(self, control: Link, hello: m.Hello) -> None:
        if hello.target != self._local.epoch:
            self._links.refuse(
                control, failure("peer_lost", f"{self._local.sender} has restarted"), replaced=True
            )
            return
        prefill, decode = self._local.prefill_first(self._transport, hello.transport)
        if prefill != decode:
            raise LayoutError(f"the transport differs: prefill has {prefill}, decode has {decode}")
        if len(self.all) >= MAX_LINKS:
            raise ProtocolError(f"{MAX_LINKS} {self._local.receiver} ranks are already connected")
        link = Uplink(control, self._local.shard, hello)
        link.holder.wake = partial(self._sender.writing.wake, link)
        require_same(*self._local.prefill_first(self._local.limits.about.model, hello.facts))
        self._io.attach(link)
        self.all[control] = link
        self._io.approach(link, partial(self._approached, link))

    def _approached(self, link: Uplink, result: bytes | Exception) -> None:
        if isinstance(result, Exception):
            self._cannot_write(link, f"{self._local.sender} cannot write to {link.name}; {result}")
        elif not link.closed:
            link.become(LinkState.ADMITTING)
            link.send(m.Approach(result))

    def _probe(self, link: Uplink) -> None:
        self._probing.add(link)
        self._io.probe(link, partial(self._probed, link))

    def _probed(self, link: Uplink, result: bytes | Exception) -> None:
        self._probing.remove(link)
        self._sender.doubted.pop(link, None)
        if isinstance(result, Exception):
            self._cannot_write(link, f"{self._local.sender} cannot write to {link.name}; {result}")
        elif link.state is LinkState.PROBING and link.hello.link in self.open:
            self._links.refuse(link.control, failure("protocol", "the link id is in use"))
        elif link.state is LinkState.PROBING:
            link.become(LinkState.OPEN)
            self.open[link.hello.link] = link
            limits, slots = self._local.limits, self._local.slots
            sizes = slots.chunk_bytes(link.holder.siblings), limits.least_step_bytes
            link.send(m.Welcome(slots.slot_bytes, limits.checksum, *sizes, result))
            self.on_change()

    def _cannot_write(self, link: Uplink, detail: str) -> None:
        if not link.closed:
            self._unwritable = self._local.now, detail
            self._links.refuse(link.control, failure("write_failed", detail))
