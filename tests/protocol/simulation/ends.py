"""A rank's ends of the KV that flows each way, each with its own staging, wire and fence.

They stand in for `transfer/outbound.py` and `transfer/inbound.py`.
"""

import msgspec

from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.timeline import seconds_covered
from sgl_disagg_ext.protocol.uplinks import Uplinks
from sgl_disagg_ext.wire.base import SendersWord
from sgl_disagg_ext.wire.mooncake import fences
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.control import Connection
from tests.protocol.simulation.links import LEGAL_SLOT_BYTES, peer_of
from tests.protocol.simulation.wire import Lane, Transfer
from tests.protocol.simulation.world import of_pulls


class End(Observer):
    def __init__(self, rank, shard, staging, limits, is_for_pulls):
        self.rank, self.world, self.memory = rank, rank.world, rank.memory
        self.staging, self.is_for_pulls = staging, is_for_pulls
        roles = ("decode", "prefill") if is_for_pulls else ("prefill", "decode")
        self.local = Local(shard, rank.pools, staging, limits, self, rank.epoch, *roles)
        # Its data connections.
        self.lanes = []

    def named(self, event):
        return of_pulls(event) if self.is_for_pulls else event

    def strikes(self, fault):
        return self.world.strikes(self.named(fault))

    def note(self, *events):
        self.world.seen.update(map(self.named, events))

    def moved(self, direct, size):
        require(not (direct and self.is_for_pulls), "exposed pool", "a pull was not packed")
        self.note("direct chunk" if direct else "packed chunk")

    def ended(self, room):
        now = self.world.now
        steps = room.timeline.close(now, room.failure is None, isinstance(room, Outgoing))
        require(all(step.start <= step.end <= now for step in steps), "wrong time", steps)
        longest = max((step.end - step.start for step in steps), default=0)
        require(longest <= seconds_covered(steps) + 1e-9, "wrong time", steps)

    def withdrew(self):
        self.note("second attempt")

    def retried(self, why):
        self.note(f"retry after {why.cause}")


class Outbound(End):
    """What `Uplinks` and the writes need of a rank."""

    def __init__(self, rank, *arguments):
        super().__init__(rank, *arguments)
        self.sender = Sender(self.local)
        self.uplinks = Uplinks(rank.links, self.sender, self, self.world.transport)
        name = f"{rank.record.host}:{rank.record.port}@nic"
        self.adapters = (name,) if self.world.transport == "rdma" else ()
        # The ends to which a write has failed.
        self.failed = set()

    def advance(self):
        for write in iter(self.sender.writing.next_write, None):
            held, part = write.parts[0]
            chunk, is_early = held.grant.chunk, not held.grant.is_awaited
            facts = {
                "early direct grant": is_early,
                "written during its pass": part.forecast is not None,
                "early grant written during its pass": is_early and part.forecast is not None,
                "chunk of several slots": write.run is not None and write.run.count > 1,
                "grant written in parts": len(part.pieces) < chunk.stop_piece - chunk.first_piece,
                "grants in one write": len({held for held, _ in write.parts}) > 1,
                "gathered direct write": write.direct and write.gather is not None,
                "early window": is_early and part.band.stream == "swa",
                "window that begins later": held.start > chunk.start,
                "striped source": part.band.stripe.on_source,
                "striped target": part.band.stripe.on_target,
            }
            self.note(*(fact for fact, holds in facts.items() if holds))
            self.rank.kernels.put(self.rank.step, self._gather, write)

    def at_rest(self):
        sender = self.sender
        return not (sender.rooms or len(sender.lobby) or sender.writing.writes or sender.doubted)

    def check_baseline(self):
        for link in self.uplinks.all.values():
            require(not (link.uploads or link.turns or link.writes), "leak", "an upload is left")

    def attach(self, link):
        """A lane is opened with the first write."""

    def approach(self, link, then):
        is_kept_out = self.strikes("failed approach")
        self.world.soon(self.rank.step, then, ConnectionError("no claim") if is_kept_out else b"")

    def probe(self, link, then):
        def write():
            if self.strikes("failed probe") or not peer.rank.alive:
                then(ConnectionError("no route"))
                return
            if not self.lanes_to(peer):
                Lane(self, peer).accepted = True
            if link.is_open or not self.strikes("misplaced probe"):
                peer.probes[link.hello.link] = self.rank.epoch.encode()
            then(self.answer(link, msgspec.msgpack.encode(0)))

        peer = peer_of(link).inbound
        self.world.soon(self.rank.step, write)

    def answer(self, link, question):
        peer, census = peer_of(link).inbound, msgspec.msgpack.decode(question)
        live = [x.address for x in self.lanes if x.receiver is peer and x.open_on_sender]
        return msgspec.msgpack.encode(fences.Note(census, live, self.adapters, peer in self.failed))

    def detach(self, link):
        """Some time later, the connections to a rank that has not come back are closed."""

        def hang_up():
            if all(peer_of(other) is not peer for other in self.uplinks.all.values()):
                self.note("closed data connections")
                for lane in self.lanes:
                    lane.hung_up |= lane.receiver.rank is peer

        peer = peer_of(link)
        when = self.world.now + self.local.limits.bootstrap_timeout
        self.world.at(when, self.rank.when_awake, hang_up)

    def lanes_to(self, peer):
        self.lanes = [lane for lane in self.lanes if lane.open_on_sender]
        return [x for x in self.lanes if x.receiver is peer and not (x.hung_up or x.broken)]

    def report_done(self, write, digests):
        """A loan's pages are reused before its recall is heard, and reports queue behind that."""
        if self.is_for_pulls:
            self.rank.post(self.sender.wrote, write, "done", digests)
        else:
            self.world.soon(self.rank.step, self.sender.wrote, write, "done", digests)

    def _gather(self, write):
        if write.gather is not None:
            self.memory.gather(*write.gather, write.staged_at)
        digests = [self.memory.digests(*selection) for selection in write.digested]
        if not write.is_wanted:
            self.sender.wrote(write, "skipped")
        elif write.copies:
            self.sender.writing.left_staging(write)
            Transfer(self, peer_of(write.link).inbound, write, digests)
        else:
            self.sender.wrote(write, "done", digests)


class Inbound(End):
    """What `Receiver` and `Downlinks` need of a rank."""

    def __init__(self, rank, *arguments):
        super().__init__(rank, *arguments)
        self.receiver = Receiver(self.local, self._make_fence(), self)
        self.downlinks = Downlinks(rank.links, self.receiver, self)
        self.probes, self.slot_holders, self.aux, self.lenders = {}, {}, {}, ()

    def advance(self):
        self.receiver.granting.grant()

    def at_rest(self):
        return not (self.receiver.rooms or self.receiver.withheld.holds)

    def check_baseline(self):
        withheld, granting = self.receiver.withheld, self.receiver.granting
        require(not (withheld.rows or granting._pinned_rows), "leak", "rows are miscounted")
        for link in self.downlinks.all.values():
            left = link.downloads, link.grants, link.in_flight, link.line, link.granted_early
            require(not any(left), "leak", "a download is left")

    def land(self, grant):
        self.rank.kernels.put(self.rank.step, self._scatter, grant)

    def store_aux(self, incoming):
        """On a GPU it takes a while, and the request's row must stay its own until then."""
        if self.is_for_pulls or self.world.rng.random() < 0.7:
            self._copy_aux(incoming)
        else:
            self.rank.kernels.put(self.rank.step, self._copy_aux, incoming)

    def read_probe(self, link, then):
        self.rank.kernels.put(self.rank.step, then, self.probes.get(link.id, b""))

    def dial(self, rank, then):
        def connect():
            if not (listener := self.world.listeners[rank.host, rank.port]).alive:
                raise ConnectionRefusedError
            if listener.is_frozen:
                raise TimeoutError
            return Connection(self.rank, listener)

        def adopt(result):
            if isinstance(result, Connection):
                result = ConnectionResetError() if result.is_cut else result.ends[0]
            then(result)

        self.rank.in_background(connect, adopt)

    def hello(self, link):
        rank = self.rank
        return m.Hello(
            link=link.id,
            target=link.epoch,
            epoch=rank.epoch,
            name=rank.record.name_as(rank.server.role),
            shard=self.local.shard,
            regions=self.memory.regions,
            staging=m.Staging(Region(1, 2 * LEGAL_SLOT_BYTES), LEGAL_SLOT_BYTES, 1),
            transport=self.world.transport,
            wire=b"",
            probe=0,
            server=rank.server.address,
            address=rank.server.address,
            facts={},
            lenders=self.lenders,
        )

    def admit(self, link, note=b""):
        """No stranger is simulated."""

    dismiss = admit

    def _make_fence(self):
        def start(hold):
            self.note("withheld slot" if hold.grants[0].run else "withheld pages")
            shipped(hold)

        in_background = self.rank.in_background
        fence = {
            "tcp": lambda: fences.ConnectionFence(self._data_sockets),
            "rdma": lambda: fences.QueuePairFence(self._disconnect_adapters, in_background),
            "efa": fences.CleanRecordFence,
            "mapped": SendersWord,
        }[self.world.transport]()
        shipped, fence.start = fence.start, start
        return fence

    def _data_sockets(self):
        return [found for lane in self.lanes if (found := lane.socket())]

    def _disconnect_adapters(self, peer_adapters):
        if self.strikes("failed disconnect"):
            raise ConnectionError("the port is down")
        for lane in self.lanes:
            lane.broken |= lane.sender.adapters == peer_adapters

    def _copy_aux(self, incoming):
        require(not incoming.settled, "late write", "the metadata row has a new owner")
        self.aux[incoming] = dict(incoming.aux)
        self.receiver.stored_aux(incoming)

    def _scatter(self, grant):
        download = grant.download
        if grant.run is not None:
            slot = self.staging.address(grant.run.start)
            self.memory.scatter(*grant.target, slot, self.rank.requests[download.incoming])
        digests = self.memory.digests(*grant.target) if download.link.checksum else b""
        grant.note("scatter", self.world.now, self.world.now)
        self.receiver.landed(grant, digests)
