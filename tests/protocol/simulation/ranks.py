"""Simulated sockets, threads and kernels for the shipped `protocol/`, in place of `transfer/`.

Nothing here decides anything about a request, a link or withheld memory. Every rank has a sender
and a receiver.
"""

import sys

import msgspec
from msgspec.structs import replace

from sgl_disagg_ext.errors import DisaggError, Unavailable
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.doors import LobbyWatch
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.links import Links
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.routing import Routes
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.timeline import seconds_covered
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.protocol.uplinks import Uplinks
from sgl_disagg_ext.wire.base import SendersWord
from sgl_disagg_ext.wire.mooncake import fences
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.control import Connection
from tests.protocol.simulation.lies import lies_for
from tests.protocol.simulation.wire import Lane, Transfer
from tests.protocol.simulation.world import Queue

# Slots here are tiny, so that small requests need many chunks. A message cannot carry such a size,
# so `Hello` and `Welcome` travel with this one, and are corrected as they arrive.
LEGAL_SLOT_BYTES = 1 << 20


def peer_of(link):
    return link.control.connection.other.rank


class WatchedLinks(Links):
    def __init__(self, rank):
        super().__init__(rank.limits.peer_timeout)
        self._rank = rank

    def refuse(self, link, why, replaced=False):
        """`Links.read` turns any exception into a refusal, which must not hide a crash."""
        error = sys.exc_info()[1]
        require(error is None or isinstance(error, DisaggError), "crash", repr(error))
        super().refuse(link, why, replaced)

    def send_unsent(self):
        for link in self.unsent:
            true, link.outbox = [self._leaving(link, message) for message in link.outbox], []
            for message in true:
                world, lies = (
                    self._rank.world,
                    "lie" in self._rank.world.faults and lies_for(message),
                )
                link.outbox += (
                    world.rng.choice(lies) if lies and world.strikes("lie") else [message]
                )
        super().send_unsent()

    def drop(self, link, why=None, replaced=False):
        is_blamed = why is not None and why.cause in ("protocol", "mismatch")
        require(not is_blamed or self._rank.world.seen["lie"], "needless failure", why)
        self._rank.world.seen["overdue write"] += "WRITE_TIMEOUT" in str(why)
        super().drop(link, why, replaced)

    def _leaving(self, link, message):
        """It invites larger chunks than it has room for, as if its staging were fragmented."""
        if isinstance(message, m.Welcome):
            return replace(
                message, slot_bytes=LEGAL_SLOT_BYTES, packed_bytes=4 * message.packed_bytes
            )
        if isinstance(message, m.Grant) and message.slot is not None:
            size = message.chunk.size(self._rank.downlinks.all[link].plan[message.chunk.band])
            slots = range(
                message.slot, message.slot - (-size // self._rank.memory.staging.slot_bytes)
            )
            self._rank.slot_holders.update(dict.fromkeys(slots, message.number))
        return message

    def _hear(self, link, message):
        theirs = link.connection.other.rank.memory.staging
        if isinstance(message, m.Hello):
            message = replace(message, staging=theirs)
        elif isinstance(message, m.Welcome):
            message = replace(message, slot_bytes=theirs.slot_bytes)
        super()._hear(link, message)


class Sending:
    """What `Uplinks` and the writes need of a rank."""

    def start_writes(self):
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
            self.world.seen.update(fact for fact, holds in facts.items() if holds)
            self.kernels.put(self.step, self._gather, write)

    def attach(self, link):
        """A lane is opened with the first write."""

    def approach(self, link, then):
        is_kept_out = self.world.strikes("failed approach")
        self.world.soon(self.step, then, ConnectionError("no claim") if is_kept_out else b"")

    def probe(self, link, then):
        def write():
            if self.world.strikes("failed probe") or not peer.alive:
                then(ConnectionError("no route"))
                return
            if not self.lanes_to(peer):
                Lane(self, peer).accepted = True
            if link.is_open or not self.world.strikes("misplaced probe"):
                peer.probes[link.hello.link] = self.epoch.encode()
            then(self.answer(link, msgspec.msgpack.encode(0)))

        peer = peer_of(link)
        self.world.soon(self.step, write)

    def answer(self, link, question):
        peer, census = peer_of(link), msgspec.msgpack.decode(question)
        live = [x.address for x in self.lanes_out if x.receiver is peer and x.open_on_sender]
        return msgspec.msgpack.encode(fences.Note(census, live, self.adapters, peer in self.failed))

    def detach(self, link):
        """Some time later, the connections to a rank that has not come back are closed."""

        def hang_up():
            if all(peer_of(other) is not peer for other in self.uplinks.all.values()):
                self.world.seen["closed data connections"] += 1
                for lane in self.lanes_out:
                    lane.hung_up |= lane.receiver is peer

        peer = peer_of(link)
        self.world.at(self.world.now + self.limits.bootstrap_timeout, hang_up)

    def lanes_to(self, peer):
        self.lanes_out = [lane for lane in self.lanes_out if lane.open_on_sender]
        return [x for x in self.lanes_out if x.receiver is peer and not (x.hung_up or x.broken)]

    def _gather(self, write):
        if write.gather is not None:
            self.memory.gather(*write.gather, write.staged_at)
        digests = [self.memory.digests(*selection) for selection in write.digested]
        if not write.is_wanted:
            self.sender.wrote(write, "skipped")
        elif write.copies:
            self.sender.writing.left_staging(write)
            Transfer(self, peer_of(write.link), write, digests)
        else:
            self.sender.wrote(write, "done", digests)


class Receiving:
    """What `Receiver`, `Downlinks` and `Routes` need of a rank."""

    def make_fence(self):
        def start(hold):
            self.world.seen["withheld slot" if hold.grants[0].run else "withheld pages"] += 1
            shipped(hold)

        fence = {
            "tcp": lambda: fences.ConnectionFence(self._data_sockets),
            "rdma": lambda: fences.QueuePairFence(self._disconnect_adapters, self.in_background),
            "efa": fences.CleanRecordFence,
            "mapped": SendersWord,
        }[self.world.transport]()
        shipped, fence.start = fence.start, start
        return fence

    def land(self, grant):
        self.kernels.put(self.step, self._scatter, grant)

    def store_aux(self, incoming):
        """On a GPU it takes a while, and the request's row must stay its own until then."""
        if self.world.rng.random() < 0.7:
            self._copy_aux(incoming)
        else:
            self.kernels.put(self.step, self._copy_aux, incoming)

    def read_probe(self, link, then):
        self.kernels.put(self.step, then, self.probes.get(link.id, b""))

    def topology(self, address):
        return self._service(address).topology()

    def query_dp_ranks(self, address, rooms):
        taken = self._service(address).dp_ranks
        return {room: taken[room] for room in rooms if room in taken}

    def ask_doors(self, address, question):
        return self._service(address).doors.judge(question, self.world.now)

    def dial(self, rank, then):
        def connect():
            if not (listener := self.world.listeners[rank.host, rank.port]).alive:
                raise ConnectionRefusedError
            return Connection(self, listener)

        def adopt(result):
            if isinstance(result, Connection):
                result = ConnectionResetError() if result.is_cut else result.ends[0]
            then(result)

        self.in_background(connect, adopt)

    def hello(self, link):
        return m.Hello(
            link=link.id,
            target=link.epoch,
            epoch=self.epoch,
            name=self.record.name,
            shard=self.shard,
            regions=self.memory.regions,
            staging=m.Staging(Region(1, 2 * LEGAL_SLOT_BYTES), LEGAL_SLOT_BYTES, 1),
            transport=self.world.transport,
            wire=b"",
            probe=0,
            server=self.server.address,
            address=self.server.address,
            facts={},
        )

    def admit(self, link, note=b""):
        """No stranger is simulated."""

    dismiss = admit

    def _service(self, address):
        if self.world.strikes("failed look-up"):
            raise Unavailable("no answer")
        if not self.world.listeners[address].alive:
            raise Unavailable("connection refused", cause="closed")
        return self.world.listeners[address]

    def _data_sockets(self):
        return [found for lane in self.lanes_in if (found := lane.socket())]

    def _disconnect_adapters(self, peer_adapters):
        if self.world.strikes("failed disconnect"):
            raise ConnectionError("the port is down")
        for lane in self.lanes_in:
            lane.broken |= lane.sender.adapters == peer_adapters

    def _copy_aux(self, incoming):
        require(not incoming.settled, "late write", "the metadata row has a new owner")
        self.aux[incoming] = dict(incoming.aux)
        self.receiver.stored_aux(incoming)

    def _scatter(self, grant):
        download = grant.download
        if grant.run is not None:
            slot = self.memory.staging.address(grant.run.start)
            self.memory.scatter(*grant.target, slot, self.requests[download.incoming])
        digests = self.memory.digests(*grant.target) if download.link.checksum else b""
        grant.note("scatter", self.world.now, self.world.now)
        self.receiver.landed(grant, digests)


class Rank(Sending, Receiving, Observer):
    def __init__(self, server, shard, memory):
        self.server, self.world, self.limits = server, server.world, server.limits
        self.shard, self.memory, self.alive = shard, memory, True
        self.epoch, port = f"{self.world.rng.getrandbits(64):x}", 1 + len(server.ranks)
        self.record = RankRecord(shard.position, self.epoch, server.address, port)
        self.world.listeners[server.address, port] = self
        self.adapters = (f"{server.address}:{port}@nic",) if self.world.transport == "rdma" else ()
        self.commands, self.kernels = Queue(self.world), Queue(self.world)
        self.requests, self.probes, self.slot_holders, self.aux = {}, {}, {}, {}
        # Its data connections, and the ranks to which a write has failed.
        self.lanes_in, self.lanes_out, self.failed = [], [], set()
        pools = AddressMap(shard.layout, memory.regions)
        self.locals = [
            Local(shard, pools, staging, self.limits, self, self.epoch)
            for staging in (memory.staging_out, memory.staging)
        ]
        self.links, self.sender = WatchedLinks(self), Sender(self.locals[0])
        self.receiver = Receiver(self.locals[1], self.make_fence(), self)
        self.uplinks = Uplinks(self.links, self.sender, self, self.world.transport)
        self.downlinks = Downlinks(self.links, self.receiver, self)
        self.routes = Routes(self.receiver, self.downlinks, self)
        self.lobby_watch = LobbyWatch(self.sender, self._ask_own_service)

    def step(self, action, *args):
        """One turn of the reactor."""
        if self.alive:
            self.sender.local.now = self.receiver.local.now = self.world.now
            action(*args)
            self.receiver.granting.grant()
            self.start_writes()
            self.links.send_unsent()
            self.server.poll(self)

    def post(self, action, *args):
        self.commands.put(self.step, action, *args)

    def in_background(self, work, then):
        def run():
            try:
                result = work()
            except (OSError, DisaggError) as error:
                result = error
            self.world.soon(self.step, then, result)

        self.world.soon(run)

    def tick(self):
        self.uplinks.tick()
        self.downlinks.tick(True)
        self.routes.tick()
        if self.server.doors is not None:
            self.lobby_watch.tick()
        self.world.seen["unhealthy"] += any(
            x.unhealthy_reason() for x in (self.uplinks, self.downlinks)
        )

    def wind_down(self):
        self.uplinks.wind_down()
        self.downlinks.wind_down()

    def at_rest(self):
        sender, receiver = self.sender, self.receiver
        sends = sender.rooms or len(sender.lobby) or sender.writing.writes or sender.doubted
        routes = any(prefill.waiting for prefill in self.routes.prefills.values())
        return not (self.alive and (sends or routes or receiver.rooms or receiver.withheld.holds))

    def check_baseline(self):
        require(not any(each.slots.in_use for each in self.locals), "leak", "a slot is held")
        require(not self.memory.holds_pages(), "leak", "a request's pages never settled")
        withheld, granting = self.receiver.withheld, self.receiver.granting
        require(not (withheld.rows or granting._pinned_rows), "leak", "rows are miscounted")
        for link in self.uplinks.all.values():
            require(not (link.uploads or link.turns or link.writes), "leak", "an upload is left")
        for link in self.downlinks.all.values():
            left = link.downloads, link.grants, link.in_flight, link.line, link.granted_early
            require(not any(left), "leak", "a download is left")
        for end in self.links.by_connection:
            require(not end.connection.is_cut, "leak", "a dead link is kept")

    def moved(self, direct, size):
        self.world.seen["direct chunk" if direct else "packed chunk"] += 1

    def ended(self, room):
        now = self.world.now
        steps = room.timeline.close(now, room.failure is None, isinstance(room, Outgoing))
        require(all(step.start <= step.end <= now for step in steps), "wrong time", steps)
        longest = max((step.end - step.start for step in steps), default=0)
        require(longest <= seconds_covered(steps) + 1e-9, "wrong time", steps)

    def withdrew(self):
        self.world.seen["second attempt"] += 1

    def retried(self, why):
        self.world.seen[f"retry after {why.cause}"] += 1

    def _ask_own_service(self, question, then):
        self.in_background(lambda: self.ask_doors(self.server.address, question), then)
