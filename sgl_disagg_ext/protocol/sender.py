"""Prefill's state machine. It offers what has been computed and writes what decode grants."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.staircase import in_layer_order
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.ahead import AheadOffers, Forecast
from sgl_disagg_ext.protocol.facts import Facts, require_same_prompt
from sgl_disagg_ext.protocol.limits import MAX_ROOMS, Limits
from sgl_disagg_ext.protocol.lobby import Lobby
from sgl_disagg_ext.protocol.machine import Machine
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.offering import Offering
from sgl_disagg_ext.protocol.outgoing import DecodeLink, DecodeMember, Outgoing
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.writes import Write
from sgl_disagg_ext.protocol.writing import Writing


class Sender(Machine[DecodeLink]):
    """The caller sets `now`, feeds in events, runs `next_write`, and calls `send_unsent`."""

    def __init__(
        self,
        shard: Shard,
        sources: AddressMap,
        staging: m.Staging,
        limits: Limits,
        observer: Observer,
    ) -> None:
        super().__init__(shard, sources, staging, limits, observer)
        self._writing = Writing(self, self.fail_member)
        self._offering = Offering(self)
        self.writes = self._writing.writes
        self.lobby = Lobby(limits.bootstrap_timeout, self._end)
        self.links: dict[str, DecodeLink] = {}
        self.rooms: dict[Outgoing, None] = {}
        # Links on which a write has failed, until the acceptor has tested them.
        self.doubted: dict[DecodeLink, None] = {}
        # An earlier link's id, and a link that has asked about it. Several may ask, in any order.
        self._flushes: dict[tuple[str, DecodeLink], None] = {}

    def add_link(self, link: DecodeLink, note: bytes) -> None:
        if link.hello.link in self.links:
            raise ProtocolError("the link id is in use")
        link.on("welcome")
        self.links[link.hello.link] = link
        limits, slot_bytes = self.limits, self.staging.slot_bytes
        packed_bytes = self.slots.chunk_slots(len(link.partners)) * slot_bytes
        if limits.ahead_tokens:
            link.plan = in_layer_order(link.plan, self.shard.layout)
        terms = slot_bytes, limits.checksum, packed_bytes, limits.ahead_tokens
        self.send(link, m.Welcome(*terms, note))

    def lose_link(self, link: DecodeLink, why: Failure) -> None:
        if link.closed:
            return
        if link.is_open:
            del self.links[link.hello.link]
        link.on("lose")
        self.unsent.pop(link, None)
        self.doubted.pop(link, None)
        self._writing.lose_link(link)
        for member in list(link.members.values()):
            self.fail_member(member, failure(why.cause, why.detail, link.hello.name))

    def open(self, outgoing: Outgoing) -> None:
        outgoing.deadline = self.now + self.limits.bootstrap_timeout
        outgoing.timeline.enter("wait_peer", self.now)
        self.rooms[outgoing] = None
        self.lobby.add_outgoing(outgoing, self.now)
        self._match(outgoing.room)

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        if outgoing.ended:
            return
        if outgoing.state == "waiting":
            self.lobby.fail(outgoing.room, why, self.now)
            return
        self._end(outgoing, why)
        for member in outgoing.members:
            self._end(member, why)

    def fail_member(self, member: DecodeMember, why: Failure) -> None:
        if member.outgoing is None:
            self.lobby.fail(member.room, why, self.now)
        else:
            self.fail(member.outgoing, why)

    def offer(
        self,
        outgoing: Outgoing,
        pages: ArrayLike,
        tokens: int,
        states: Sequence[ArrayLike | None] | None = None,
        aux: Mapping[str, bytes] | None = None,
        weights: Facts | None = None,
    ) -> None:
        """`pages` hold the next `tokens` tokens. The last call brings the other arguments."""
        if outgoing.ended:
            return
        try:
            self._offering.offer(outgoing, pages, tokens, states, aux, weights)
        except ProtocolError as error:
            self.fail(outgoing, failure("internal", error))
            return
        for member in outgoing.members:
            self._writing.use_early_grants(member)

    def offer_ahead(self, outgoing: Outgoing, forecast: Forecast, below: int) -> None:
        """The layers before `below` have finished their part of a forward pass."""
        if outgoing.state != "computing":
            return
        try:
            final = self._offering.offer_ahead(outgoing, forecast, below)
        except ProtocolError as error:
            self.fail(outgoing, failure("internal", error))
            return
        for member in outgoing.members:
            self._writing.use_early_grants(member, final)

    def distrust_forecasts(self, outgoing: Outgoing) -> None:
        """What was offered ahead may have been overwritten, even if its pages are the same."""
        outgoing.ahead = outgoing.ahead or AheadOffers()
        outgoing.ahead.void = True

    def handle(self, link: DecodeLink, message: m.Message) -> None:
        """Raises ProtocolError if the link can no longer be trusted."""
        match message:
            case m.Open(generation, room):
                if generation in link.members or len(link.members) >= MAX_ROOMS:
                    raise ProtocolError(f"generation {generation} cannot be opened")
                link.members[generation] = DecodeMember(link, generation, room)
                self.lobby.add_member(link.members[generation], self.now)
            case m.Grant():
                self._writing.hear(link, message)
            case m.Flush(earlier):
                if earlier in self.links:
                    self.lose_link(self.links[earlier], failure("peer_lost", "decode reconnected"))
                self._flushes[earlier, link] = None
                self._answer_flushes()
            case m.Request() | m.Go() | m.Done() | m.Fail():
                if (member := link.members.get(message.generation)) is not None:
                    self._hear(member, message)
            case m.Ping():
                pass
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of place on an open link")

    def next_write(self) -> Write | None:
        """The next write to start, taking the links in turn. Report its end to `wrote`."""
        return self._writing.next_write()

    def wrote(self, write: Write, succeeded: bool, digests: Sequence[bytes] = ()) -> None:
        """The wire has finished with `write`. It has a digest for each of `write.digested`."""
        link, size = write.link, write.size if succeeded else 0
        self.observer.carried(link.hello.address, size, max(0.0, self.now - link.busy_since))
        link.busy_since = self.now
        if size:
            write.outgoing.bytes += size
            self.observer.moved(write.direct, size)
        if link.is_open and not succeeded:
            self.doubted[link] = None
        self._conclude(write, "done" if succeeded else "failed", digests)

    def not_carried(self, write: Write) -> None:
        """The write was cancelled, or something raised."""
        # If the wire raised, nobody can say when the write ends. It is then never answered, and
        # after its deadline decode withholds its target until this process exits.
        if write.state != "on_wire":
            self._conclude(write, "skipped", ())

    def stalled_links(self) -> dict[DecodeLink, Failure]:
        """Links with a write past its deadline. The caller must refuse each of them.

        Decode then fails the link's requests, and withholds their targets until the writes end.
        """
        detail = (
            f"a write did not end within {self.limits.write_timeout:g} s "
            "(SGL_DISAGG_WRITE_TIMEOUT); the link between the two ranks is down or overloaded"
        )
        links = (write.link for write in self._writing.newly_overdue())
        return {link: failure("write_failed", detail) for link in links if not link.closed}

    def tick(self) -> None:
        self.lobby.expire(self.now)
        for outgoing in [room for room in self.rooms if room.deadline <= self.now]:
            detail = (
                f"decode did not ask for the request within {self.limits.bootstrap_timeout:g} s "
                "(SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT)"
            )
            self.fail(outgoing, failure("timeout", detail))

    def _hear(self, member: DecodeMember, message: m.Request | m.Go | m.Done | m.Fail) -> None:
        outgoing = member.outgoing
        if isinstance(message, m.Fail):
            self._forget(member, "fail")
            why = message.failure
            self.fail_member(member, failure(why.cause, why.detail, member.link.hello.name))
        elif isinstance(message, m.Request):
            member.on("request")
            member.prefix, member.facts = message.prefix, message.facts
            self._match(member.room)
        elif isinstance(message, m.Go) and outgoing is not None:
            member.on("go")
            if outgoing.state == "matched" and all(x.state == "cleared" for x in outgoing.members):
                self._start(outgoing)
        elif isinstance(message, m.Done) and outgoing is not None and outgoing.state == "offered":
            self._forget(member, "done")
            if all(other.state == "done" for other in outgoing.members):
                outgoing.succeed(self.now)
                self._retire(outgoing)
        else:
            raise ProtocolError(f"{type(message).__name__} is out of order")

    def _match(self, room: int) -> None:
        complete = self.lobby.take_if_complete(room)
        if complete is None:
            return
        outgoing, members = complete
        outgoing.on("match")
        outgoing.members = members
        outgoing.peer, outgoing.met_peer = members[0].link.hello.address, True
        for member in members:
            member.on("match")
            member.outgoing = outgoing
        for member in members:
            try:
                require_same_prompt(outgoing.facts, member.facts)
            except LayoutError as error:
                self.fail(outgoing, failure("mismatch", error))
                return
        prefixes = sorted({member.prefix or 0 for member in outgoing.members})
        if len(prefixes) > 1:
            detail = f"decode's ranks disagree on their cached prefix: {prefixes}"
            self.fail(outgoing, failure("protocol", detail))
            return
        outgoing.decode_prefix = prefixes[0]
        outgoing.prefix = prefixes[0] - prefixes[0] % self.shard.layout.page_size
        outgoing.tokens_sent = outgoing.prefix
        at = self.shard.position
        if at.pp_size > 1:
            for member in outgoing.members:
                self.send(member.link, m.Matched(member.generation))
        if at.pp_size == 1 or at.pp_rank > 0:
            self._start(outgoing)

    def _start(self, outgoing: Outgoing) -> None:
        # Prefill needs no deadline any more: decode has one, and a lost link fails the request.
        outgoing.deadline = float("inf")
        outgoing.on("start")
        outgoing.timeline.enter("compute", self.now)

    def _conclude(self, write: Write, outcome: m.Outcome, digests: Sequence[bytes]) -> None:
        self._writing.conclude(write, outcome, digests)
        self._answer_flushes()

    def _answer_flushes(self) -> None:
        if self._flushes:
            busy = {write.link.hello.link for write in self.writes}
            for earlier, asker in list(self._flushes):
                if earlier not in busy:
                    self.send(asker, m.Flushed(earlier))
                if earlier not in busy or asker.closed:
                    del self._flushes[earlier, asker]

    def _end(self, party: Outgoing | DecodeMember, why: Failure) -> None:
        if isinstance(party, Outgoing):
            party.fail(why)
            self._retire(party)
        elif party.state not in ("done", "failed"):
            self.send(party.link, m.Fail(party.generation, why))
            self._forget(party, "fail")

    def _forget(self, member: DecodeMember, event: str) -> None:
        member.on(event)
        del member.link.members[member.generation]
        self._writing.skip_early_grants(member)

    def _retire(self, outgoing: Outgoing) -> None:
        del self.rooms[outgoing]
        outgoing.readable = {}
        for member in outgoing.members:
            member.outgoing = None
        self.observer.ended(outgoing)
