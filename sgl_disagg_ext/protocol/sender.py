"""Prefill's state machine. It offers what has been computed and writes what decode grants."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace
from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.layout.geometry import KV, Shard
from sgl_disagg_ext.layout.pieces import Indices
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import (
    RowMap,
    as_indices,
    ceil_div,
    check_rows,
    paged_rows,
    run_breaks,
    state_rows,
)
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol._facts import Facts, require_same
from sgl_disagg_ext.protocol._machine import Machine
from sgl_disagg_ext.protocol._writing import Writing
from sgl_disagg_ext.protocol.limits import MAX_ROOMS, Limits
from sgl_disagg_ext.protocol.lobby import Lobby
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import DecodeLink, DecodeMember, Outgoing
from sgl_disagg_ext.protocol.states import Failure, failure
from sgl_disagg_ext.protocol.writes import Write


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
        self._writing = Writing(self, self._fail_member)
        self.writes = self._writing.writes
        self.lobby = Lobby(limits.bootstrap_timeout, self._end)
        self.links: dict[str, DecodeLink] = {}
        self.rooms: dict[Outgoing, None] = {}
        # Links on which a write has failed, until the acceptor has tested them.
        self.doubted: dict[DecodeLink, None] = {}
        # An earlier link's id, and a link that has asked about it. Several may ask, in any order.
        self._flushes: dict[tuple[str, DecodeLink], None] = {}

    def add_link(self, link: DecodeLink, connections: m.Connections = ()) -> None:
        if link.hello.link in self.links:
            raise ProtocolError("the link id is in use")
        link.on("welcome")
        self.links[link.hello.link] = link
        limits, slot_bytes = self.limits, self.staging.slot_bytes
        packed_bytes = self.slots.chunk_slots(len(link.partners)) * slot_bytes
        abilities = packed_bytes, limits.chunks.descriptors, limits.early_grants
        welcome = m.Welcome(slot_bytes, limits.checksum, connections, *abilities)
        self.send(link, replace(welcome, compares_facts=True, adapters=limits.about.adapters))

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
            self._fail_member(member, failure(why.cause, why.detail, link.hello.name))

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
            fresh = self._locate(outgoing, pages, tokens, states)
        except ProtocolError as error:
            self.fail(outgoing, failure("internal", error))
            return
        for stream, rows in fresh.items():
            outgoing.readable.setdefault(stream, []).append(rows)
        outgoing.timeline.offers.append(self.now)
        total = None if states is None else outgoing.tokens_sent
        breaks = cache(lambda stream: run_breaks(fresh[stream].rows))
        for member in outgoing.members:
            link = member.link
            streams = {band.stream for band in link.plan} & fresh.keys()
            spans = tuple(self._span(member, name, fresh[name], breaks) for name in sorted(streams))
            row = None if aux is None or link.aux is None else b"".join(aux[n] for n in link.aux)
            ready = m.Ready(
                member.generation, spans, total, row, dict(weights or {}), outgoing.rotation
            )
            if spans and self._needs_no_grant(member, fresh):
                # This is sent with the next message, so that decode wakes only once for both.
                link.channel.put(ready)
            elif spans or total is not None:
                self.send(link, ready)
        if total is not None:
            outgoing.on("last_offer")
            outgoing.timeline.enter(None, self.now)
        for member in outgoing.members:
            self._writing.use_early_grants(member)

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

    def wrote(self, write: Write, succeeded: bool, digests: bytes = b"") -> None:
        """Mooncake has finished with every descriptor of `write`."""
        link, size = write.link, sum(write.descriptors.lengths) if succeeded else 0
        self.observer.carried(link.peer, size, max(0.0, self.now - link.busy_since))
        link.busy_since = self.now
        if succeeded:
            write.outgoing.bytes += size
            self.observer.moved(write.grant.chunk.direct, size)
        elif link.is_open:
            self.doubted[link] = None
        self._conclude(write, "done" if succeeded else "failed", digests)

    def skip(self, write: Write) -> None:
        """`write` was never handed to Mooncake, because its request or link has ended."""
        self._conclude(write, "skipped")

    def not_carried(self, group: Sequence[Write]) -> None:
        """Writes that share a call were cancelled or raised. Only the first calls `depart`."""
        # If Mooncake raised, nobody can say when the writes end. They are then never answered,
        # and after their deadline decode withholds their targets until this process exits.
        if group[0].state != "on_wire":
            for write in group:
                self.skip(write)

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
            self._fail_member(member, failure(why.cause, why.detail, member.link.hello.name))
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
        outgoing.peer, outgoing.met_peer = members[0].link.peer, True
        for member in members:
            member.on("match")
            member.outgoing = outgoing
        for member in members:
            try:
                require_same(outgoing.facts, member.facts)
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

    def _locate(
        self,
        outgoing: Outgoing,
        pages: ArrayLike,
        tokens: int,
        states: Sequence[ArrayLike | None] | None,
    ) -> dict[str, RowMap]:
        layout, start, indices = self.shard.layout, outgoing.tokens_sent, as_indices(pages)
        if outgoing.state != "computing":
            raise ProtocolError(f"KV was sent in state {outgoing.status.name}")
        if start % layout.page_size or len(indices) != ceil_div(tokens, layout.page_size):
            raise ProtocolError(f"{len(indices)} pages cannot hold {tokens} tokens after {start}")
        if len(indices) and not outgoing.readable:
            first_block = int(indices[0]) - start // layout.page_size
            outgoing.rotation = first_block % layout.stripe_ranks()
        outgoing.tokens_sent += tokens
        kv = layout.streams[0]
        rows = paged_rows(kv, layout.page_size, indices, start // layout.page_size)
        wanted = outgoing.decode_prefix // kv.row_tokens, ceil_div(start + tokens, kv.row_tokens)
        fresh = {KV: rows.clipped(*wanted)}
        if states is not None:
            fresh |= state_rows(layout, states, outgoing.tokens_sent)
        for stream, located in fresh.items():
            check_rows(stream, located.rows, self.pools.capacity[stream])
        return {name: rows for name, rows in fresh.items() if name != KV or len(rows.rows)}

    def _needs_no_grant(self, member: DecodeMember, fresh: Mapping[str, RowMap]) -> bool:
        return all(
            member.has_granted_direct(index, fresh[band.stream].stop)
            for index, band in enumerate(member.link.plan)
            if band.stream in fresh
        )

    def _span(
        self, member: DecodeMember, stream: str, located: RowMap, breaks: Callable[[str], Indices]
    ) -> m.Span:
        """Lists where prefill's rows jump only if that can make decode choose a direct write."""
        granted = {each.grant.chunk.band for each in member.early}
        worth_listing = any(
            self.limits.rule.prefers_direct(band, len(located.rows), len(breaks(stream)) + 1)
            for index, band in enumerate(member.link.plan)
            if band.stream == stream and index not in granted and band.stripe.ranks == 1
        )
        listed = tuple((breaks(stream) + located.start).tolist()) if worth_listing else None
        return m.Span(stream, located.start, located.stop, listed)

    def _conclude(self, write: Write, outcome: m.Outcome, digests: bytes = b"") -> None:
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

    def _fail_member(self, member: DecodeMember, why: Failure) -> None:
        if member.outgoing is None:
            self.lobby.fail(member.room, why, self.now)
        else:
            self.fail(member.outgoing, why)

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
