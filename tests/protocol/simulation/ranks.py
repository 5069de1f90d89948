"""Simulated sockets, threads and kernels for the shipped `protocol/`, in place of `transfer/`.

Nothing here decides anything about a request, a link or withheld memory.
"""

import dataclasses

from msgspec.structs import replace

from sgl_disagg_ext.errors import Unavailable
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol._acceptor import Acceptor
from sgl_disagg_ext.protocol._connector import Connector
from sgl_disagg_ext.protocol._facts import About
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.topology import RankRecord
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

    def add_link(self, link, connections):
        link.hello = replace(link.hello, staging=link.route.decode.memory.staging)
        super().add_link(link, connections)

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

    def handle(self, link, message):
        if isinstance(message, m.Welcome):
            theirs = self.observer.connections[link].prefill.memory.staging
            message = replace(message, slot_bytes=theirs.slot_bytes)
        super().handle(link, message)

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
        self.adapters = (f"{server.address}:{shard.group_rank}@nic",) if self.world.rdma else ()
        self.limits = dataclasses.replace(server.limits, about=About(adapters=self.adapters))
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
        self.links = Acceptor(self.sender, self, self.epoch, "", ("tcp", "tcp"))
        self.record = RankRecord(shard.position, self.epoch, server.address, 1 + shard.group_rank)
        self.world.listeners[self.record.host, self.record.port] = self

    def at_rest(self):
        sender = self.sender
        dead = any(route.is_cut or link.closed for route, link in self.links.links.items())
        busy = (
            sender.rooms
            or len(sender.lobby)
            or sender.writes
            or sender.doubted
            or self.links.departed
        )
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
            facts = {
                "early grant": write.grant.early,
                "chunk ahead": write.grant.chunk.ahead,
                "chunk of several slots": write.slots > 1,
                "grant written in parts": write.grant.chunk != write.granted.grant.chunk,
            }
            self.world.seen.update(fact for fact, holds in facts.items() if holds)
            self.kernels.put(self.step, self._gather, write, write.slot is not None)

    def transmit(self, route, frame):
        return route.send(self, frame)

    def greet(self, link, then):
        def write():
            if self.world.strikes("failed greeting") or not decode.alive:
                then(ConnectionError("no route"))
                return
            if not self.lanes_to(decode):
                Lane(self, decode).accepted = True
            then(self.data_connections(link))

        decode = link.route.decode
        self.world.soon(self.step, write)

    def time_link(self, link, then):
        raise NotImplementedError("no schedule runs `doctor`")

    def lanes_to(self, decode):
        self.lanes = [lane for lane in self.lanes if lane.open_on_prefill]
        return [
            lane
            for lane in self.lanes
            if lane.decode is decode and not (lane.hung_up or lane.broken)
        ]

    def data_connections(self, link):
        ours = (lane for lane in self.lanes if lane.decode is link.route.decode)
        return tuple(lane.address for lane in ours if lane.open_on_prefill)

    def close_data_connections(self, departed):
        self.world.seen["closed data connections"] += 1
        for lane in self.lanes:
            lane.hung_up |= lane.decode.session == departed.session

    def abandon(self, link):
        """A write here is never retried, and no handshake hangs."""

    cut_slow_handshakes = abandon

    def _gather(self, write, packed):
        if packed:
            self.memory.gather(write.pieces, write.rows, write.descriptors.sources[0])
        digests = self.memory.digests(write.pieces, write.rows) if write.grant.checksum else b""
        if write.depart():
            Transfer(self, write.link.route.decode, write, digests)
        else:
            self.sender.not_carried([write])


class DecodeRank(Rank):
    def __init__(self, server, shard, memory):
        super().__init__(server, shard, memory)
        self.session = f"{self.epoch}:1"
        self.machine = self.receiver = WatchedReceiver(
            shard, self.addresses, memory.staging, self.limits, self, self
        )
        self.links = Connector(self.receiver, self)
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
        self.links.start_fence(hold)

    def data_sockets(self):
        """RDMA has none, so there a fence cannot see what is still in the network."""
        return [] if self.adapters else [found for lane in self.lanes if (found := lane.socket())]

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

    def knock(self, rank):
        if not self.world.listeners[rank.host, rank.port].alive:
            raise ConnectionRefusedError

    def connect(self, link, on_frame, on_end):
        listener = self.world.listeners[link.rank.host, link.rank.port]
        self.connections[link] = Connection(self.world, listener, self, on_frame, on_end)
        if not listener.alive:
            self.connections[link].cut()
        return m.Hello(
            link=link.id,
            token="",
            target=link.epoch,
            epoch=self.epoch,
            name="decode",
            shard=self.shard,
            regions=self.memory.regions,
            staging=m.Staging(Region(1, 2 * LEGAL_SLOT_BYTES), LEGAL_SLOT_BYTES, 1),
            session=self.session,
            transport="tcp",
            data_port=0 if self.adapters else 1,
            adapters=self.adapters,
            server=self.server.address,
            facts={},
            # A decode without this limit stands for release 0.1.0.
            takes_ahead=bool(self.limits.ahead_tokens),
        )

    def transmit(self, link, frame):
        return self.connections[link].send(self, frame)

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
