"""Simulated sockets, threads and kernels for the shipped `protocol/`, in place of `transfer/`.

Nothing here decides anything about a request, a link or withheld memory.
"""

import msgspec
from msgspec.structs import replace

from sgl_disagg_ext.errors import Unavailable
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.acceptor import Acceptor
from sgl_disagg_ext.protocol.connector import Connector
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.wire.base import SendersWord
from sgl_disagg_ext.wire.mooncake import fences
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.control import Connection
from tests.protocol.simulation.wire import Lane, Transfer
from tests.protocol.simulation.world import Queue

# Slots here are tiny, so that small requests need many chunks. A message cannot carry such a size,
# so `Hello` and `Welcome` travel with this one, and are corrected as they arrive.
LEGAL_SLOT_BYTES = 1 << 20


def require_a_fault_behind(why):
    """The only protocol error that the faults can cause is a gap in a link's frames."""
    gap = "was lost" in why.detail or "without an open link" in why.detail
    require(why.cause not in ("protocol", "mismatch") or gap, "needless failure", why)


class WatchedSender(Sender):
    """It also invites larger chunks than it has room for, as if its staging were fragmented."""

    def add_link(self, link, note):
        link.hello = replace(link.hello, staging=link.route.decode.memory.staging)
        super().add_link(link, note)

    def send(self, link, message):
        if isinstance(message, m.Welcome):
            message = replace(
                message, slot_bytes=LEGAL_SLOT_BYTES, packed_bytes=4 * message.packed_bytes
            )
        super().send(link, message)

    def lose_link(self, link, why):
        require_a_fault_behind(why)
        self.observer.world.seen["overdue write"] += "WRITE_TIMEOUT" in why.detail
        super().lose_link(link, why)


class WatchedReceiver(Receiver):
    """Notes who was last given each slot, from the grants that it sends."""

    def open_link(self, link, welcome):
        theirs = self.observer.connections[link].prefill.memory.staging
        super().open_link(link, replace(welcome, slot_bytes=theirs.slot_bytes))

    def send(self, link, message):
        if isinstance(message, m.Grant) and message.slot is not None:
            size = message.chunk.size(link.plan[message.chunk.band])
            slots = range(message.slot, message.slot - (-size // self.staging.slot_bytes))
            self.observer.slot_holders.update(dict.fromkeys(slots, message.write))
        super().send(link, message)

    def lose_link(self, link, why):
        require_a_fault_behind(why)
        super().lose_link(link, why)


class Rank(Observer):
    def __init__(self, server, shard, memory):
        self.server, self.world = server, server.world
        self.shard, self.memory = shard, memory
        self.addresses = AddressMap(shard.layout, memory.regions)
        self.epoch = f"{self.world.rng.getrandbits(64):x}"
        on_rdma = self.world.transport == "rdma"
        self.adapters = (f"{server.address}:{shard.group_rank}@nic",) if on_rdma else ()
        self.limits = server.limits
        self.alive = True
        self.requests = {}
        self.lanes = []
        self.commands = Queue(self.world)
        self.kernels = Queue(self.world)

    def step(self, action, *args):
        """One turn of the reactor."""
        if self.alive:
            self.machine.now = self.world.now
            action(*args)
            self.advance()
            self.links.send_unsent()
            self.server.poll(self)

    def post(self, action, *args):
        self.commands.put(self.step, action, *args)

    def moved(self, direct, size):
        self.world.seen["direct chunk" if direct else "packed chunk"] += 1

    def withdrew(self):
        self.world.seen["withdrawal"] += 1

    def retried(self, why):
        self.world.seen[f"retry after {why.cause}"] += 1


class PrefillRank(Rank):
    def __init__(self, server, shard, memory):
        super().__init__(server, shard, memory)
        self.machine = self.sender = WatchedSender(
            shard, self.addresses, memory.staging, self.limits, self
        )
        self.links = Acceptor(self.sender, self, self.epoch, self.world.transport)
        # The decode ranks to which a write has failed.
        self.failed = set()
        self.record = RankRecord(shard.position, self.epoch, server.address, 1 + shard.group_rank)
        self.world.listeners[self.record.host, self.record.port] = self

    def at_rest(self):
        sender = self.sender
        dead = any(route.is_cut or link.closed for route, link in self.links.links.items())
        busy = sender.rooms or len(sender.lobby) or sender.writes or sender.doubted
        return not (self.alive and (busy or dead))

    def check_baseline(self):
        sender = self.sender
        require(not sender.slots.in_use, "leak", "prefill holds a slot")
        require(
            not sender.writes and not self.memory.holds_pages(), "leak", "prefill holds a write"
        )
        for link in sender.links.values():
            require(not (link.members or link.grants), "leak", "prefill remembers a decode request")
            require(not (link.unanswered or link.slots_held), "leak", "prefill miscounts a link")
            require(not link.route.is_cut, "leak", "prefill keeps a dead link")

    def advance(self):
        while (write := self.sender.next_write()) is not None:
            granted, part = write.parts[0]
            facts = {
                "early grant": granted.grant.early,
                "chunk ahead": part.chunk.ahead,
                "early grant written ahead": granted.grant.early and part.chunk.ahead,
                "chunk of several slots": write.slots > 1,
                "grant written in parts": part.chunk != granted.grant.chunk,
                "grants in one write": len({granted for granted, _ in write.parts}) > 1,
                "gathered direct write": write.direct and write.gather is not None,
                "early window": granted.grant.early
                and write.link.plan[part.chunk.band].stream == "swa",
            }
            self.world.seen.update(fact for fact, holds in facts.items() if holds)
            self.kernels.put(self.step, self._gather, write)

    def transmit(self, route, frame):
        """A rejection comes on no simulated connection."""
        return route is None or route.send(self, frame)

    def attach(self, link):
        """A lane is opened with the first write."""

    def hang_up(self, route):
        """Decode learns of it from the refusal, or when its next frame is refused."""

    def approach(self, link, then):
        self.world.soon(self.step, then, b"")

    def probe(self, link, then):
        def write():
            if self.world.strikes("failed probe") or not decode.alive:
                then(ConnectionError("no route"))
                return
            if not self.lanes_to(decode):
                Lane(self, decode).accepted = True
            if link.is_open or not self.world.strikes("misplaced probe"):
                decode.probes[link.hello.link] = self.epoch.encode()
            then(self.answer(link, msgspec.msgpack.encode(0)))

        decode = link.route.decode
        self.world.soon(self.step, write)

    def answer(self, link, question):
        decode, census = link.route.decode, msgspec.msgpack.decode(question)
        live = [
            lane.address for lane in self.lanes if lane.decode is decode and lane.open_on_prefill
        ]
        return msgspec.msgpack.encode(
            fences.Note(census, live, self.adapters, decode in self.failed)
        )

    def detach(self, link):
        """Some time later, the connections to a rank that has not come back are closed."""

        def hang_up():
            if all(route.decode is not decode for route in self.links.links):
                self.world.seen["closed data connections"] += 1
                for lane in self.lanes:
                    lane.hung_up |= lane.decode is decode

        decode = link.route.decode
        self.world.at(self.world.now + self.limits.bootstrap_timeout, hang_up)

    def time_link(self, link, then):
        raise NotImplementedError("no schedule runs `doctor`")

    def lanes_to(self, decode):
        self.lanes = [lane for lane in self.lanes if lane.open_on_prefill]
        return [
            lane
            for lane in self.lanes
            if lane.decode is decode and not (lane.hung_up or lane.broken)
        ]

    def _gather(self, write):
        if write.gather is not None:
            self.memory.gather(*write.gather, write.staged_at)
        digests = [self.memory.digests(*selection) for selection in write.digested]
        if not write.depart():
            self.sender.not_carried(write)
        elif write.copies:
            Transfer(self, write.link.route.decode, write, digests)
        else:
            self.sender.wrote(write, True, digests)


class DecodeRank(Rank):
    def __init__(self, server, shard, memory):
        super().__init__(server, shard, memory)
        self.machine = self.receiver = WatchedReceiver(
            shard, self.addresses, memory.staging, self.limits, self, self
        )
        self.fence = {
            "tcp": lambda: fences.ConnectionFence(self.data_sockets),
            "rdma": lambda: fences.QueuePairFence(self.disconnect_adapters, self.in_background),
            "efa": fences.CleanRecordFence,
            "mapped": SendersWord,
        }[self.world.transport]()
        self.links = Connector(self.receiver, self, self.fence)
        self.probes = {}
        self.slot_holders = {}
        self.connections = {}
        self.aux = {}

    def at_rest(self):
        routing = any(prefill.waiting for prefill in self.links.routes.prefills.values())
        return not (self.alive and (self.receiver.rooms or routing or self.receiver.withheld.holds))

    def check_baseline(self):
        require(not self.receiver.slots.in_use, "leak", "decode holds a slot")
        require(not self.receiver.withheld.slots, "leak", "decode counts a slot as withheld")
        require(not self.memory.holds_pages(), "leak", "a request's pages never settled")
        for link in self.links.links.values():
            require(not (link.members or link.arrivals), "leak", "decode remembers a request")

    def has_open(self, connection):
        return any(link.is_open for link, own in self.connections.items() if own is connection)

    def advance(self):
        self.receiver.grant()

    def land(self, arrival):
        self.kernels.put(self.step, self._scatter, arrival)

    def store_aux(self, incoming):
        """On a GPU it takes a while, and the request's row must stay its own until then."""
        if self.world.rng.random() < 0.7:
            self.aux[incoming] = dict(incoming.aux)
            return False
        self.kernels.put(self.step, self._copy_aux, incoming)
        return True

    def start_fence(self, hold):
        self.world.seen["withheld pages" if hold.arrivals[0].slot is None else "withheld slot"] += 1
        self.fence.start(hold)

    def read_probe(self, link, then):
        self.kernels.put(self.step, then, self.probes.get(link.id, b""))

    def data_sockets(self):
        return [found for lane in self.lanes if (found := lane.socket())]

    def disconnect_adapters(self, peer_adapters):
        if self.world.strikes("failed disconnect"):
            raise ConnectionError("the port is down")
        for lane in self.lanes:
            lane.broken |= lane.prefill.adapters == peer_adapters

    def in_background(self, work, then):
        def run():
            try:
                result = work()
            except (OSError, Unavailable) as error:
                result = error
            self.world.soon(self.step, then, result)

        self.world.soon(run)

    def topology(self, address):
        if not self.world.listeners[address].alive:
            raise Unavailable("connection refused", cause="closed")
        return self.world.listeners[address].topology()

    def dial(self, rank):
        if not self.world.listeners[rank.host, rank.port].alive:
            raise ConnectionRefusedError

    def connect(self, link, dialed, on_frame, on_end):
        listener = self.world.listeners[link.rank.host, link.rank.port]
        self.connections[link] = Connection(self.world, listener, self, on_frame, on_end)
        if not listener.alive:
            self.connections[link].cut()
        return m.Hello(
            link=link.id,
            target=link.epoch,
            epoch=self.epoch,
            name="decode",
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

    def transmit(self, link, frame):
        return self.connections[link].send(self, frame)

    def admit(self, link, note):
        """No stranger is simulated."""

    def disconnect(self, link):
        if connection := self.connections.pop(link, None):
            connection.closed_at.add(self)
            connection.cut()

    def _copy_aux(self, incoming):
        require(not incoming.settled, "late write", "the metadata row has a new owner")
        self.aux[incoming] = dict(incoming.aux)
        self.receiver.stored_aux(incoming)

    def _scatter(self, arrival):
        pieces, rows, member = arrival.pieces, arrival.rows, arrival.member
        if arrival.slot is not None:
            slot = self.memory.staging.address(arrival.slot)
            self.memory.scatter(pieces, rows, slot, self.requests[member.incoming])
        self.receiver.landed(
            arrival, self.memory.digests(pieces, rows) if member.link.checksum else b""
        )
