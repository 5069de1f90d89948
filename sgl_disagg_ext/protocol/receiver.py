"""The side that wants the KV. Nothing is written to this rank that it has not granted."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import DisaggError, ProtocolError
from sgl_disagg_ext.protocol import checks
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.facts import require_same
from sgl_disagg_ext.protocol.failures import Failure, failure, failure_from
from sgl_disagg_ext.protocol.granting import Granting
from sgl_disagg_ext.protocol.incoming import Downlink, Download, Incoming, IssuedGrant
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS, TRIES_PER_CHUNK
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.source import States
from sgl_disagg_ext.protocol.states import GrantState, Stage, Status
from sgl_disagg_ext.protocol.withheld import Fence, Withheld


class ReceiverIO(Protocol):
    def land(self, grant: IssuedGrant) -> None:
        """Scatter it if it has slots, digest the pool if the link asks, then call `landed`."""

    def store_aux(self, incoming: Incoming) -> None:
        """Write the first token's metadata, then call `stored_aux`."""


class Receiver:
    """After each event, the caller calls `granting.grant`."""

    def __init__(self, local: Local, fence: Fence, io: ReceiverIO) -> None:
        self.local, self._io = local, io
        self.withheld = Withheld(local, fence)
        self.granting = Granting(local, self.withheld)
        self.rooms: dict[Incoming, None] = {}
        self._generations = itertools.count()

    def open(self, incoming: Incoming, links: Sequence[Downlink]) -> None:
        incoming.generation, incoming.met_peer = next(self._generations), True
        incoming.downloads = [Download(incoming, link) for link in links]
        for download in incoming.downloads:
            download.link.downloads[incoming.generation] = download
            download.link.send(m.Open(incoming.generation, incoming.room))
        self.rooms[incoming] = None
        incoming.clear_deadline()
        incoming.become(Status.WAITING_FOR_INPUT)
        incoming.timeline.enter("wait_pages", self.local.now)

    def request(self, incoming: Incoming, pages: ArrayLike, states: States, prefix: int) -> None:
        """`pages` are to hold the tokens after the first `prefix`."""
        if incoming.ended:
            return
        try:
            tokens, incoming.rows = checks.own_rows(
                self.local, pages, states, prefix, incoming.length
            )
        except ProtocolError as error:
            self.end(incoming, failure("internal", error))
            return
        deadline = self.local.now + self.local.limits.waiting_timeout
        incoming.set_deadline(deadline, partial(self._too_slow, incoming))
        incoming.become(Status.TRANSFERRING)
        incoming.timeline.enter("compute", self.local.now)
        facts, wants = {**incoming.facts}, {**incoming.wants}
        for download in incoming.downloads:
            download.become(Stage.REQUESTED)
            download.begin_attempt(0)
            download.link.send(
                m.Request(incoming.generation, prefix, tokens, facts, wants, incoming.lends)
            )
            download.link.line[download] = None
            self.granting.wake(download.link)

    def end(self, incoming: Incoming, why: Failure | None, peer: str = "") -> None:
        """Every request ends here. Without `why`, it has succeeded."""
        if incoming.ended:
            return
        incoming.end(why, self.local.now, peer)
        self.rooms.pop(incoming, None)
        self.granting.forget(incoming)
        for download in incoming.downloads:
            download.become(Stage.ENDED)
            if download.link.downloads.pop(incoming.generation, None) is not None:
                download.link.send(m.Done(incoming.generation, why))
            _stop_fetching(download)
        incoming.downloads = []
        self.local.observer.ended(incoming)

    def hear(self, link: Downlink, message: m.Message) -> None:
        """Raises ProtocolError if the link can no longer be trusted."""
        match message:
            case m.Matched(generation) if download := link.downloads.get(generation):
                download.become(Stage.MATCHED)
                downloads = download.incoming.downloads
                if all(other.state is not Stage.REQUESTED for other in downloads):
                    for first in (x for x in downloads if x.link.peer.shard.position.pp_rank == 0):
                        first.link.send(m.Go(generation))
            case m.Offer() if download := link.downloads.get(message.generation):
                self._hear_offer(download, message)
            case m.Fetched(generation, part) if download := link.downloads.get(generation):
                self._hear_fetched(download, part)
            case m.Written():
                self._hear_written(link, message)
            case m.Fail(generation, why) if download := link.downloads.pop(generation, None):
                self.end(download.incoming, why, link.name)
            case m.Flushed(earlier):
                self.withheld.sender_drained(link.epoch, earlier)

    def landed(self, grant: IssuedGrant, digests: bytes = b"") -> None:
        incoming, link = grant.download.incoming, grant.download.link
        grant.become(GrantState.RELEASED)
        incoming.writers.discard(grant)
        if grant.run is not None:
            self.local.slots.give_back(grant.run)
        if grant.is_wanted and link.checksum and digests != grant.source_digests:
            self._retry(
                grant, failure("checksum", checks.describe_damage(self.local, grant, digests))
            )
        elif grant.is_wanted and (size := grant.target.size):
            incoming.bytes += size
            self.local.observer.moved(grant.chunk.direct, size)
        self._retire(grant)

    def stored_aux(self, incoming: Incoming) -> None:
        incoming.writers.discard(incoming)
        self.end(incoming, None)

    def lose_link(self, link: Downlink, why: Failure) -> None:
        if unanswered := [x for x in link.grants.values() if x.state is GrantState.ISSUED]:
            self.withheld.add(link, unanswered)
        for download in list(link.downloads.values()):
            self.end(download.incoming, why, link.name)
        for grant in unanswered:
            self._retire(grant)

    def tick(self) -> None:
        now, withheld = self.local.now, self.withheld
        self.local.slots.wake_all()
        for incoming in list(self.rooms):
            if incoming.state is Status.WAITING_FOR_INPUT and withheld.leaves_no_room_for(incoming):
                no_room = partial(failure, "no_slots", withheld.describe())
                incoming.shorten_deadline(now + GRACE_SECONDS, no_room)
            elif incoming.state is Status.WAITING_FOR_INPUT:
                incoming.clear_deadline()
            elif self.local.slots.withheld:
                self._end_if_starved(incoming)
            if why := incoming.overdue(now):
                self.end(incoming, why)

    def _hear_offer(self, download: Download, offer: m.Offer) -> None:
        incoming, link = download.incoming, download.link
        if download.state not in (Stage.REQUESTED, Stage.MATCHED):
            raise ProtocolError("an offer came before the request, or after the last one")
        try:
            checks.check_offer(self.local, download, offer)
            if offer.last:
                weights = self.local.limits.about.weights()
                require_same(*self.local.prefill_first(offer.facts, weights))
                incoming.aux |= checks.aux_of(self.local, link, offer.aux)
                incoming.weights = offer.facts
                _begin_reply(download, offer)
        except DisaggError as error:
            self.end(incoming, failure_from(error), link.name)
            return
        if offer.attempt != download.attempt.number:
            download.begin_attempt(offer.attempt)
        download.attempt.add_offer(offer)
        incoming.timeline.offered = self.local.now
        if incoming.started is None:
            incoming.started = self.local.now
        link.line.pop(download, None)
        self.granting.wake(link, download)
        if offer.last:
            download.become(Stage.OFFERED)
            if all(other.state is Stage.OFFERED for other in incoming.downloads):
                incoming.timeline.enter(None, self.local.now)
            self._finish_if_complete(incoming)

    def _hear_fetched(self, download: Download, part: bytes) -> None:
        if len(part) > download.reply_bytes_left:
            raise ProtocolError("more of a reply came than was offered")
        download.incoming.reply += part
        download.reply_bytes_left -= len(part)
        _stop_fetching(download)
        _fetch_rest(download)
        self._finish_if_complete(download.incoming)

    def _hear_written(self, link: Downlink, written: m.Written) -> None:
        grant, now = link.grants.get(written.number), self.local.now
        if grant is None or grant.state is not GrantState.ISSUED:
            raise ProtocolError(f"grant {written.number} does not await an answer")
        incoming = grant.download.incoming
        if written.outcome == "failed":
            self.withheld.start_fence(self.withheld.add(link, [grant]))
            why = failure(
                "write_failed", f"a write to this rank failed; see {self.local.sender}'s log"
            )
            if grant.chunk.direct:
                # The failed write may land on the pages later, over whatever a retry led to.
                self.end(incoming, why, link.name)
            elif grant.is_wanted:
                self._retry(grant, why)
            self._retire(grant)
            return
        if grant.is_wanted:
            try:
                grant.target = checks.target_of(self.local, grant, written)
            except DisaggError as error:
                self.end(incoming, failure_from(error), link.name)
        grant.become(GrantState.LANDING)
        if not (grant.is_wanted and grant.target.size):
            self.landed(grant)
            return
        grant.source_digests = written.digests
        incoming.started = min(now - written.seconds, incoming.started or now)
        # An early grant has waited for the model, so only the sender can time its writes.
        grant.note("wire", now - written.write_seconds if grant.early else grant.issued, now)
        incoming.writers.add(grant)
        self._io.land(grant)

    def _retry(self, grant: IssuedGrant, why: Failure) -> None:
        download = grant.download
        if grant.failures + 1 >= TRIES_PER_CHUNK:
            detail = f"{why.detail} ({TRIES_PER_CHUNK} tries)"
            self.end(download.incoming, failure(why.cause, detail), download.link.name)
        else:
            self.local.observer.retried(failure(why.cause, why.detail, download.link.name))
            grant.attempt.retries.append((grant.chunk, grant.failures + 1))

    def _retire(self, grant: IssuedGrant) -> None:
        """The grant has landed, or is withheld. Either way, its link may have another."""
        download, link = grant.download, grant.download.link
        del link.grants[grant.number], download.grants[grant]
        link.in_flight -= not grant.early
        self.granting.wake(link, download)
        self._finish_if_complete(download.incoming)

    def _finish_if_complete(self, incoming: Incoming) -> None:
        if not incoming.ended and all(download.is_complete for download in incoming.downloads):
            incoming.writers.add(incoming)
            self._io.store_aux(incoming)

    def _end_if_starved(self, incoming: Incoming) -> None:
        slots = self.local.slots
        for download in incoming.downloads:
            if slots.starves(download.link.holder) and self.granting.needs_slots(download):
                detail = (
                    f"{slots.withheld} of {slots.count} staging slots are withheld "
                    f"because a {self.local.sender}'s failed writes may still land in them"
                )
                self.end(incoming, failure("no_slots", detail), download.link.name)

    def _too_slow(self, incoming: Incoming) -> Failure:
        late = min(incoming.downloads, key=lambda download: download.is_complete)
        seconds = self.local.limits.waiting_timeout
        detail = (
            f"{self.local.sender} is alive, but {incoming.bytes} bytes of the request arrived "
            f"within {seconds:g} s (SGLANG_DISAGGREGATION_WAITING_TIMEOUT)"
        )
        return failure("timeout", detail, late.link.name)


def _begin_reply(download: Download, offer: m.Offer) -> None:
    incoming = download.incoming
    if offer.reply_bytes or offer.reply:
        if incoming.reply or not incoming.wants or not 0 < len(offer.reply) <= offer.reply_bytes:
            raise ProtocolError("a reply came that was not wanted, or that has a wrong size")
        incoming.reply += offer.reply
        download.reply_bytes_left = offer.reply_bytes - len(offer.reply)
        _fetch_rest(download)


def _fetch_rest(download: Download) -> None:
    if download.reply_bytes_left:
        download.link.fetching[download] = None
        if len(download.link.fetching) == 1:
            _fetch_next_part(download.link)


def _stop_fetching(download: Download) -> None:
    line = download.link.fetching
    was_first = next(iter(line), None) is download
    line.pop(download, None)
    if was_first and line:
        _fetch_next_part(download.link)


def _fetch_next_part(link: Downlink) -> None:
    incoming = next(iter(link.fetching)).incoming
    link.send(m.Fetch(incoming.generation, len(incoming.reply)))
