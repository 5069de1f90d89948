"""Prefill's state machine. It offers what has been computed and writes what decode grants."""

from collections import Counter
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.layout.geometry import KV, Shard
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
from sgl_disagg_ext.protocol.limits import MAX_ROOMS, Limits
from sgl_disagg_ext.protocol.lobby import Lobby
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Member, Outgoing
from sgl_disagg_ext.protocol.slots import SlotPool
from sgl_disagg_ext.protocol.states import Failure, Status, failure
from sgl_disagg_ext.protocol.writes import Write, prepare_write


class Sender:
    """The caller sets `now`, feeds in events, runs `next_write` and seals the `unsent` links."""

    def __init__(
        self,
        shard: Shard,
        sources: AddressMap,
        staging: m.Staging,
        limits: Limits,
        observer: Observer,
    ) -> None:
        self.now = 0.0
        self.shard = shard
        self.slots = SlotPool(staging.slots)
        self.lobby = Lobby(limits.bootstrap_timeout, self._end)
        self.links: dict[str, DecodeLink] = {}
        self.unsent: dict[DecodeLink, None] = {}
        self.rooms: dict[Outgoing, None] = {}
        self.writes: dict[Write, None] = {}
        self._sources = sources
        self._staging = staging
        self._limits = limits
        self._observer = observer
        self._granted: dict[DecodeLink, None] = {}
        self._flushes: dict[str, DecodeLink] = {}
        # By decode's epoch: writes from a peer's lost links are still in Mooncake's queue for it.
        self._queued: Counter[str] = Counter()

    def send(self, link: DecodeLink, message: m.Message) -> None:
        if not link.closed:
            link.channel.put(message)
            self.unsent[link] = None

    def add_link(self, link: DecodeLink, connections: m.Connections = ()) -> None:
        if link.hello.link in self.links:
            raise ProtocolError("the link id is in use")
        self.links[link.hello.link] = link
        self.send(link, m.Welcome(self._staging.slot_bytes, self._limits.checksum, connections))

    def lose_link(self, link: DecodeLink, why: Failure) -> None:
        if link.closed:
            return
        link.closed = True
        if self.links.get(link.hello.link) is link:
            del self.links[link.hello.link]
        self.unsent.pop(link, None)
        self._granted.pop(link, None)
        for member in list(link.members.values()):
            self._fail_member(member, failure(why.cause, why.detail, link.hello.name))
        # Decode will never hear that these ended, so it will not use what they carry.
        for write in self.writes:
            if write.link is link:
                self._free_slot(write)

    def open(self, outgoing: Outgoing) -> None:
        outgoing.deadline = self.now + self._limits.bootstrap_timeout
        self.rooms[outgoing] = None
        self.lobby.add_outgoing(outgoing, self.now)
        self._match(outgoing.room)

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        if outgoing.ended:
            return
        if not outgoing.members:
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
    ) -> None:
        """`pages` hold the next `tokens` tokens. The last call brings `states` and `aux`."""
        if outgoing.ended:
            return
        try:
            fresh = self._locate(outgoing, pages, tokens, states)
        except ProtocolError as error:
            self.fail(outgoing, failure("internal", error))
            return
        for stream, rows in fresh.items():
            outgoing.readable.setdefault(stream, []).append(rows)
        total = None if states is None else outgoing.tokens_sent
        for member in outgoing.members:
            link = member.link
            streams = {band.stream for band in link.plan} & fresh.keys()
            spans = tuple(self._span(link, name, fresh[name]) for name in sorted(streams))
            row = None if aux is None or link.aux is None else b"".join(aux[n] for n in link.aux)
            if spans or total is not None:
                self.send(link, m.Ready(member.generation, spans, total, row))
        if total is not None:
            outgoing.advance(Status.TRANSFERRING)

    def handle(self, link: DecodeLink, message: m.Message) -> None:
        """Raises ProtocolError if the link can no longer be trusted."""
        match message:
            case m.Open(generation, room):
                if generation in link.members or len(link.members) >= MAX_ROOMS:
                    raise ProtocolError(f"generation {generation} cannot be opened")
                link.members[generation] = Member(link, generation, room)
                self.lobby.add_member(link.members[generation], self.now)
            case m.Grant():
                if len(link.grants) + link.writing >= CHUNKS_IN_FLIGHT:
                    raise ProtocolError(f"more than {CHUNKS_IN_FLIGHT} chunks were granted at once")
                link.grants.append(message)
                self._granted[link] = None
            case m.Flush(earlier):
                if earlier in self.links:
                    self.lose_link(self.links[earlier], failure("peer_lost", "decode reconnected"))
                self._flushes[earlier] = link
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
        for link in list(self._granted):
            while link.grants and self._can_start(link):
                write = self._accept(link, link.grants.popleft())
                del self._granted[link]
                self._granted[link] = None
                if write is not None:
                    return write
            if not link.grants:
                del self._granted[link]
        return None

    def wrote(self, write: Write, succeeded: bool, digests: bytes = b"") -> None:
        """Mooncake has finished with every descriptor of `write`."""
        if succeeded:
            size = sum(write.descriptors.lengths)
            write.outgoing.bytes += size
            self._observer.moved(write.grant.chunk.direct, size)
        self._conclude(
            write, m.Written(write.grant.write, "done" if succeeded else "failed", digests)
        )

    def skip(self, write: Write) -> None:
        """`write` was never handed to Mooncake, because its request or link has ended."""
        self._conclude(write, m.Written(write.grant.write, "skipped"))

    def tick(self) -> None:
        self.lobby.expire(self.now)
        for outgoing in [room for room in self.rooms if room.deadline <= self.now]:
            detail = (
                f"decode did not ask for the request within {self._limits.bootstrap_timeout:g} s "
                "(SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT)"
            )
            self.fail(outgoing, failure("timeout", detail))

    def _hear(self, member: Member, message: m.Request | m.Go | m.Done | m.Fail) -> None:
        outgoing = member.outgoing
        if isinstance(message, m.Fail):
            del member.link.members[member.generation]
            why = message.failure
            self._fail_member(member, failure(why.cause, why.detail, member.link.hello.name))
        elif isinstance(message, m.Request) and member.prefix is None:
            member.prefix = message.prefix
            self._match(member.room)
        elif isinstance(message, m.Go) and outgoing is not None:
            member.may_go = True
            if outgoing.status is Status.BOOTSTRAPPING and all(x.may_go for x in outgoing.members):
                self._start(outgoing)
        elif isinstance(message, m.Done) and outgoing and outgoing.status is Status.TRANSFERRING:
            member.done = True
            del member.link.members[member.generation]
            if all(other.done for other in outgoing.members):
                outgoing.succeed(self.now)
                self._retire(outgoing)
        else:
            raise ProtocolError(f"{type(message).__name__} is out of order")

    def _match(self, room: int) -> None:
        complete = self.lobby.take_if_complete(room)
        if complete is None:
            return
        outgoing, members = complete
        outgoing.members = members
        for member in outgoing.members:
            member.outgoing = outgoing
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
        # From here on decode keeps the time, and a lost link ends the wait.
        outgoing.deadline = float("inf")
        outgoing.advance(Status.WAITING_FOR_INPUT)

    def _locate(
        self,
        outgoing: Outgoing,
        pages: ArrayLike,
        tokens: int,
        states: Sequence[ArrayLike | None] | None,
    ) -> dict[str, RowMap]:
        layout, start, indices = self.shard.layout, outgoing.tokens_sent, as_indices(pages)
        if outgoing.status is not Status.WAITING_FOR_INPUT:
            raise ProtocolError(f"KV was sent in state {outgoing.status.name}")
        if start % layout.page_size or len(indices) != ceil_div(tokens, layout.page_size):
            raise ProtocolError(f"{len(indices)} pages cannot hold {tokens} tokens after {start}")
        outgoing.tokens_sent += tokens
        kv = layout.streams[0]
        rows = paged_rows(kv, layout.page_size, indices, start // layout.page_size)
        wanted = outgoing.decode_prefix // kv.row_tokens, ceil_div(start + tokens, kv.row_tokens)
        fresh = {KV: rows.clipped(*wanted)}
        if states is not None:
            fresh |= state_rows(layout, states, outgoing.tokens_sent)
        for stream, located in fresh.items():
            check_rows(stream, located.rows, self._sources.capacity[stream])
        return {name: rows for name, rows in fresh.items() if name != KV or len(rows.rows)}

    def _span(self, link: DecodeLink, stream: str, located: RowMap) -> m.Span:
        breaks = run_breaks(located.rows) + located.start
        worth_listing = any(
            self._limits.rule.prefers_direct(band, len(located.rows), len(breaks) + 1)
            for band in link.plan
            if band.stream == stream
        )
        listed = tuple(breaks.tolist()) if worth_listing else None
        return m.Span(stream, located.start, located.stop, listed)

    def _can_start(self, link: DecodeLink) -> bool:
        has_source = link.grants[0].chunk.direct or self.slots.free > 0
        return has_source and self._queued[link.hello.epoch] < CHUNKS_IN_FLIGHT

    def _accept(self, link: DecodeLink, grant: m.Grant) -> Write | None:
        member = link.members.get(grant.generation)
        if member is not None:
            slot = None if grant.chunk.direct else self.slots.take()
            try:
                if member.outgoing is None:
                    raise ProtocolError("a chunk was granted before it was offered")
                write = prepare_write(
                    link, grant, member.outgoing, self._sources, self._staging, slot
                )
            except ProtocolError as error:
                if slot is not None:
                    self.slots.give_back(slot)
                self._fail_member(member, failure("protocol", error, link.hello.name))
            else:
                self.writes[write] = None
                link.writing += 1
                self._queued[link.hello.epoch] += 1
                return write
        self.send(link, m.Written(grant.write, "skipped"))
        return None

    def _conclude(self, write: Write, outcome: m.Written) -> None:
        del self.writes[write]
        write.link.writing -= 1
        peer = write.link.hello.epoch
        self._queued[peer] -= 1
        if not self._queued[peer]:
            del self._queued[peer]
        self._free_slot(write)
        self.send(write.link, outcome)
        self._answer_flushes()

    def _free_slot(self, write: Write) -> None:
        if write.slot is not None:
            self.slots.give_back(write.slot)
            write.slot = None

    def _answer_flushes(self) -> None:
        if self._flushes:
            busy = {write.link.hello.link for write in self.writes}
            for earlier in [link_id for link_id in self._flushes if link_id not in busy]:
                self.send(self._flushes.pop(earlier), m.Flushed(earlier))

    def _fail_member(self, member: Member, why: Failure) -> None:
        if member.outgoing is None:
            self.lobby.fail(member.room, why, self.now)
        else:
            self.fail(member.outgoing, why)

    def _end(self, party: Outgoing | Member, why: Failure) -> None:
        if isinstance(party, Outgoing):
            party.fail(why)
            self._retire(party)
        elif party.link.members.pop(party.generation, None) is not None:
            self.send(party.link, m.Fail(party.generation, why))

    def _retire(self, outgoing: Outgoing) -> None:
        del self.rooms[outgoing]
        outgoing.readable = {}
        for member in outgoing.members:
            member.outgoing = None
        self._observer.ended(outgoing)
