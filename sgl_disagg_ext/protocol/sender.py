"""The side that has the KV. It offers what is final, and writes what the receiver grants."""

from collections.abc import Mapping, Sequence
from functools import partial

from numpy.typing import ArrayLike

from sgl_disagg_ext.errors import DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.layout.rows import as_indices
from sgl_disagg_ext.layout.staircase import ALL_LAYERS
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.facts import Facts, require_same_prompt
from sgl_disagg_ext.protocol.failures import Failure, failure, failure_from
from sgl_disagg_ext.protocol.limits import MAX_ROOMS
from sgl_disagg_ext.protocol.lobby import Lobby
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.outgoing import Meeting, Outgoing, Uplink, Upload
from sgl_disagg_ext.protocol.source import Forecast, Source, States
from sgl_disagg_ext.protocol.states import Stage, Status
from sgl_disagg_ext.protocol.writes import Write
from sgl_disagg_ext.protocol.writing import Writing


class Sender:
    """After each event, the caller carries out what `writing.next_write` returns."""

    def __init__(self, local: Local) -> None:
        self.local, self.lobby, self.writing = local, Lobby(), Writing(local, self.end)
        self.rooms: dict[Outgoing, None] = {}
        # Links on which a write has failed, until they have been tested.
        self.doubted: dict[Uplink, None] = {}
        # An earlier link's id, and a link that has asked about it. Several may ask, in any order.
        self._flushes: dict[tuple[str, Uplink], None] = {}
        detail = (
            f"{local.receiver} did not ask for the request within "
            f"{local.limits.bootstrap_timeout:g} s (SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT)"
        )
        self._never_asked = partial(failure, "timeout", detail)

    def open(self, outgoing: Outgoing) -> None:
        if outgoing.ended:
            return
        now = self.local.now
        outgoing.set_deadline(now + self.local.limits.bootstrap_timeout, self._never_asked)
        outgoing.timeline.enter("wait_peer", now)
        self.rooms[outgoing] = None
        self._join(outgoing.room, outgoing)

    def offer(
        self,
        outgoing: Outgoing,
        pages: ArrayLike,
        tokens: int,
        states: States | None = None,
        aux: Mapping[str, bytes] | None = None,
        weights: Facts | None = None,
    ) -> None:
        """`pages` hold the next `tokens` tokens. The last call brings the other arguments."""
        if outgoing.ended:
            return
        try:
            if outgoing.state is not Status.WAITING_FOR_INPUT:
                raise ProtocolError(f"KV was sent in state {outgoing.state.name}")
            attempt = outgoing.source.attempt
            stops = outgoing.source.add(pages, tokens, states)
        except DisaggError as error:
            self._fail_for(outgoing, error)
            return
        if outgoing.source.attempt != attempt:
            self.local.observer.withdrew()
        if states is not None:
            outgoing.become(Status.TRANSFERRING)
            outgoing.timeline.enter(None, self.local.now)
        self._announce(outgoing, stops, ALL_LAYERS, aux, weights)

    def offer_layers(self, outgoing: Outgoing, forecast: Forecast, below: int) -> None:
        """The layers before `below` have finished their part of a forward pass."""
        if outgoing.state is not Status.WAITING_FOR_INPUT:
            return
        try:
            stops = outgoing.source.add_forecast(forecast, below)
        except DisaggError as error:
            self._fail_for(outgoing, error)
            return
        if stops:
            self._announce(outgoing, stops, below)

    def distrust_forecasts(self, outgoing: Outgoing) -> None:
        """What was sent during a pass may have been overwritten, even if its pages are the same."""
        if outgoing.state is Status.WAITING_FOR_INPUT:
            outgoing.source.trusts_forecasts = False

    def fail(self, outgoing: Outgoing, why: Failure) -> None:
        if outgoing in self.rooms:
            is_unused_loan = outgoing.held is not None and not outgoing.meeting.uploads
            self.end(outgoing.meeting, why)
            if is_unused_loan:
                # Most loans are never asked for, so the lobby must not wait for a latecomer.
                self.lobby.stop_awaiting(outgoing.room, sender=False)
        elif not outgoing.ended:
            # It has yet to be opened, and now never will be.
            outgoing.end(why, self.local.now)

    def end(self, meeting: Meeting, why: Failure | None) -> None:
        """Every request and upload ends here. Without `why`, they have succeeded."""
        if why is not None:
            self.lobby.note_failure(meeting, why, self.local.now)
        requests, uploads = meeting.requests, meeting.uploads
        meeting.requests, meeting.uploads = [], []
        for outgoing in requests:
            outgoing.end(why, self.local.now)
            del self.rooms[outgoing]
            self.local.observer.ended(outgoing)
        for upload in uploads:
            if why is not None and upload.state is not Stage.ENDED:
                upload.link.send(m.Fail(upload.generation, why))
                self._forget(upload)

    def hear(self, link: Uplink, message: m.Message) -> None:
        """Raises ProtocolError if the link can no longer be trusted."""
        match message:
            case m.Open(generation, room):
                if generation <= link.last_generation or len(link.uploads) >= MAX_ROOMS:
                    raise ProtocolError(f"generation {generation} cannot be opened")
                link.uploads[generation], link.last_generation = (
                    Upload(link, generation),
                    generation,
                )
                self._join(room, link.uploads[generation])
            case m.Request() if upload := link.uploads.get(message.generation):
                upload.become(Stage.REQUESTED)
                upload.request, upload.requested_at = message, self.local.now
                self._match_if_complete(upload.meeting)
            case m.Go() if upload := link.uploads.get(message.generation):
                upload.become(Stage.CLEARED)
                if all(other.state is Stage.CLEARED for other in upload.meeting.uploads):
                    self._start(upload.meeting.requests[0])
            case m.Grant():
                self.writing.hear(link, message)
            case m.Fetch(generation, start) if upload := link.uploads.get(generation):
                reply = upload.outgoing.reply if upload.outgoing and upload.request.wants else b""
                if start >= len(reply):
                    raise ProtocolError(f"the reply has no byte {start}")
                link.send(m.Fetched(generation, reply[start : start + m.FETCHED_REPLY_BYTES]))
            case m.Done(generation, why) if upload := link.uploads.get(generation):
                self._hear_done(upload, why)
            case m.Flush(earlier):
                self._flushes[earlier, link] = None
                self._answer_flushes()

    def wrote(self, write: Write, outcome: m.Outcome, digests: Sequence[bytes] = ()) -> None:
        """The wire has finished with `write`, or never got it. See `Write.digested`."""
        link, now, size = write.link, self.local.now, write.size if outcome == "done" else 0
        self.local.observer.carried(link.hello.address, size, max(0.0, now - link.busy_since))
        link.busy_since = now
        if size:
            write.outgoing.bytes += size
            self.local.observer.moved(write.direct, size)
        if link.is_open and outcome == "failed":
            self.doubted[link] = None
        self.writing.conclude(write, outcome, digests)
        self._answer_flushes()

    def lose_link(self, link: Uplink, why: Failure) -> None:
        self.doubted.pop(link, None)
        self.writing.lose_link(link)
        for upload in list(link.uploads.values()):
            self.end(upload.meeting, failure(why.cause, why.detail, link.name))

    def tick(self) -> None:
        now = self.local.now
        self.lobby.forget_failures(before=now - self.local.limits.bootstrap_timeout)
        self.local.slots.wake_all()
        for outgoing in list(self.rooms):
            if why := outgoing.overdue(now):
                self.fail(outgoing, why)

    def _join(self, room: int, party: Outgoing | Upload) -> None:
        if why := self.lobby.join(room, party, self.local.now):
            self.end(party.meeting, why)
        else:
            self._match_if_complete(party.meeting)

    def _match_if_complete(self, meeting: Meeting) -> None:
        if not self.lobby.take_if_complete(meeting):
            return
        (outgoing,), uploads, shard = meeting.requests, meeting.uploads, self.local.shard
        outgoing.peer, outgoing.met_peer = uploads[0].link.hello.address, True
        extents = sorted({(upload.request.prefix, upload.request.tokens) for upload in uploads})
        (prefix, tokens), *others = extents
        try:
            for upload in uploads:
                require_same_prompt(*self.local.prefill_first(outgoing.facts, upload.request.facts))
            if others or prefix > tokens:
                raise ProtocolError(
                    f"{self.local.receiver}'s ranks disagree on the tokens to send: {extents}"
                )
        except DisaggError as error:
            self.end(meeting, failure_from(error))
            return
        outgoing.source = Source(self.local, prefix, tokens)
        outgoing.prefix = prefix - prefix % shard.layout.page_size
        if len({upload.request.lends for upload in uploads}) == 1:
            outgoing.lent, outgoing.lender = uploads[0].request.lends, uploads[0].link
        for upload in uploads:
            upload.become(Stage.MATCHED)
            upload.outgoing, outgoing.wants = outgoing, upload.request.wants or outgoing.wants
            if shard.position.pp_size > 1:
                upload.link.send(m.Matched(upload.generation))
        if shard.position.pp_size == 1 or shard.position.pp_rank > 0:
            self._start(outgoing)

    def _start(self, outgoing: Outgoing) -> None:
        # The receiver has a deadline from here on, and a lost link fails the request.
        outgoing.clear_deadline()
        outgoing.become(Status.WAITING_FOR_INPUT)
        outgoing.timeline.enter("compute", self.local.now)
        if (held := outgoing.held) is not None:
            pages = as_indices(held.pages)[outgoing.prefix // self.local.shard.layout.page_size :]
            tokens = held.tokens - outgoing.prefix
            self.offer(outgoing, pages, tokens, held.states, {}, held.weights)

    def _announce(
        self,
        outgoing: Outgoing,
        stops: dict[str, int],
        layers: int,
        aux: Mapping[str, bytes] | None = None,
        weights: Facts | None = None,
    ) -> None:
        attempt, last = outgoing.source.attempt, outgoing.state is Status.TRANSFERRING
        outgoing.timeline.offered = self.local.now
        if outgoing.started is None:
            outgoing.started = self.local.now
        for upload in outgoing.meeting.uploads:
            link, is_all_granted = upload.link, upload.granted_attempt == attempt
            if last or not is_all_granted:
                row = (
                    None if aux is None or link.aux is None else b"".join(aux[n] for n in link.aux)
                )
                own = {name: stop for name, stop in stops.items() if name in link.streams}
                reply = outgoing.reply if last and upload.request.wants else b""
                ending = {**(weights or {})}, row, len(reply), reply[: m.OFFERED_REPLY_BYTES]
                offer = m.Offer(upload.generation, attempt, own, layers, last, *ending)
                # If answers are still to come, the last offer goes with one of them.
                link.send(offer, urgent=not (is_all_granted and upload.grants))
            self.writing.advance(upload)

    def _hear_done(self, upload: Upload, why: Failure | None) -> None:
        meeting, outgoing = upload.meeting, upload.outgoing
        if why is None and not (outgoing and outgoing.state is Status.TRANSFERRING):
            raise ProtocolError("Done came before the last offer")
        self._forget(upload)
        if why is not None:
            self.end(meeting, failure(why.cause, why.detail, upload.link.name))
        elif all(other.state is Stage.ENDED for other in meeting.uploads):
            self.end(meeting, None)

    def _forget(self, upload: Upload) -> None:
        """The receiver holds memory for each grant, so all of them are answered, and soon."""
        upload.become(Stage.ENDED)
        upload.outgoing = None
        del upload.link.uploads[upload.generation]
        self.writing.advance(upload)
        upload.link.control.send_waiting()

    def _fail_for(self, outgoing: Outgoing, error: DisaggError) -> None:
        """The error is about what this rank's own scheduler has handed over."""
        is_mismatch = isinstance(error, LayoutError)
        self.fail(outgoing, failure("mismatch" if is_mismatch else "internal", error))

    def _answer_flushes(self) -> None:
        if self._flushes:
            busy = {write.link.hello.link for write in self.writing.writes}
            for earlier, asker in list(self._flushes):
                if earlier not in busy:
                    asker.send(m.Flushed(earlier))
                if earlier not in busy or asker.closed:
                    del self._flushes[earlier, asker]
