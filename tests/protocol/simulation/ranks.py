"""Drives the shipped state machines as transfer/prefill.py and transfer/decode.py do."""

from msgspec.structs import replace

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel, lone_frame
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import DecodeLink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import failure, lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.wire import Connection, Queue, Transfer

# Slots here are tiny, so that small requests need many chunks. A message cannot carry such a size,
# so `Hello` and `Welcome` travel with this one, and are corrected as they arrive.
LEGAL_SLOT_BYTES = 1 << 20


class WelcomingSender(Sender):
    """It also invites larger chunks than it has room for, as if its staging were fragmented."""

    def send(self, link, message):
        if isinstance(message, m.Welcome):
            message = replace(
                message, slot_bytes=LEGAL_SLOT_BYTES, packed_bytes=4 * message.packed_bytes
            )
        super().send(link, message)


class Rank(Observer):
    def __init__(self, server, shard, memory):
        self.server, self.world = server, server.world
        self.shard, self.memory = shard, memory
        self.addresses = AddressMap(shard.layout, memory.regions)
        self.epoch = f"{self.world.rng.getrandbits(64):x}"
        self.alive = True
        self.requests = {}
        self.commands = Queue(self.world)
        self.kernels = Queue(self.world)

    def step(self, action, *args):
        """One turn of the reactor."""
        if self.alive:
            self.machine.now = self.world.now
            action(*args)
            self.advance()
            self.server.poll(self)

    def post(self, action, *args):
        self.commands.put(self.step, action, *args)

    def open_frame(self, channel, frame):
        """The only fault that may break a link here is a gap in its frames."""
        try:
            return channel.open(frame)
        except ProtocolError as error:
            require("was lost" in str(error), "needless failure", error)
            return None

    def moved(self, direct, size):
        self.world.seen["direct chunk" if direct else "packed chunk"] += 1

    def retried(self, why):
        self.world.seen[f"retry after {why.cause}"] += 1


class PrefillRank(Rank):
    def __init__(self, server, shard, memory):
        super().__init__(server, shard, memory)
        self.machine = self.sender = WelcomingSender(
            shard, self.addresses, memory.staging, server.limits, self
        )
        self.record = RankRecord(shard.position, self.epoch, "prefill", 1)
        self._links = {}
        self._connections = {}

    def tick(self):
        self.sender.tick()
        for link, why in self.sender.stalled_links().items():
            self.world.seen["overdue write"] += 1
            self._refuse(self._connections[link], m.Refuse(why))

    def at_rest(self):
        return not (self.sender.rooms or len(self.sender.lobby) or self.sender.writes)

    def check_baseline(self):
        sender = self.sender
        require(not sender.slots.in_use, "leak", "prefill holds a slot")
        require(
            not sender.writes and not self.memory.holds_pages(), "leak", "prefill holds a write"
        )
        for link in sender.links.values():
            require(not (link.members or link.grants), "leak", "prefill remembers a decode request")
            require(not (link.unanswered or link.slots_held), "leak", "prefill miscounts a link")
            require(not self._connections[link].is_cut, "leak", "prefill keeps a dead link")

    def read(self, connection, frame):
        link = self._links.get(connection)
        channel = Channel(FROM_DECODE) if link is None else link.channel
        messages = None if link is not None and link.closed else self.open_frame(channel, frame)
        if messages is None:
            self._refuse(connection, m.Refuse(failure("protocol", "the link is broken")))
        elif link is None:
            self._greet(connection, channel, *messages)
        else:
            for message in messages:
                self.sender.handle(link, message)

    def ping(self, connection):
        if connection in self._links:
            self.sender.send(self._links[connection], m.Ping())
        else:
            connection.cut()

    def hang_up(self, connection):
        if connection in self._links:
            self.sender.lose_link(self._links[connection], lost_peer(1))

    def advance(self):
        while (write := self.sender.next_write()) is not None:
            facts = {
                "early grant": write.grant.early,
                "chunk of several slots": write.slots > 1,
                "grant written in parts": write.grant.chunk != write.granted.grant.chunk,
            }
            self.world.seen.update(fact for fact, holds in facts.items() if holds)
            self.kernels.put(self.step, self._gather, write, write.slot is not None)
        while self.sender.unsent:
            link, _ = self.sender.unsent.popitem()
            connection = self._connections[link]
            for frame in link.channel.seal():
                connection.send(connection.decode, frame)

    def _greet(self, connection, channel, hello):
        if hello.target != self.epoch:
            self._refuse(connection, m.Refuse(failure("peer_lost", "prefill has restarted"), True))
        elif not connection.is_cut:
            hello = replace(hello, staging=connection.decode.memory.staging)
            link = self._links[connection] = DecodeLink(self.shard, hello, channel)
            self._connections[link] = connection
            self.sender.add_link(link)

    def _refuse(self, connection, refusal):
        self.hang_up(connection)
        connection.send(connection.decode, lone_frame(refusal))
        self.world.at(self.world.now + 2, connection.cut)

    def _gather(self, write, packed):
        if packed:
            self.memory.gather(write.pieces, write.rows, write.descriptors.sources[0])
        digests = self.memory.digests(write.pieces, write.rows) if write.grant.checksum else b""
        write.gathered = True
        if write.link.closed or write.outgoing.ended:
            self.sender.skip(write)
        else:
            Transfer(self.world, self, self._connections[write.link].decode, write, digests)


class WatchedReceiver(Receiver):
    """Notes who was last given each slot, from the grants that it sends."""

    def send(self, link, message):
        if isinstance(message, m.Grant) and message.slot is not None:
            size = message.chunk.size(link.plan[message.chunk.band])
            slots = range(message.slot, message.slot - (-size // self._slot_bytes))
            self.slot_holders.update(dict.fromkeys(slots, message.write))
        super().send(link, message)


class DecodeRank(Rank):
    def __init__(self, server, shard, memory):
        super().__init__(server, shard, memory)
        self.machine = self.receiver = WatchedReceiver(
            shard, self.addresses, memory.staging, server.limits, self, self
        )
        self.slot_holders = self.receiver.slot_holders = {}
        self.inbound = []
        self.aux = {}
        self._fences = []
        self._routes = {}
        self._partners = {}
        self._servers = {}
        self._links = {}
        self._connections = {}

    def route(self, incoming, prefill):
        self._routes[incoming] = prefill, self.world.now + self.server.limits.peer_timeout
        self._proceed()

    def tick(self):
        self.receiver.tick()
        for incoming, (_, patience) in self._routes.items():
            if patience <= self.world.now:
                self.receiver.fail(incoming, failure("unreachable", "no answer"))
        self._proceed()
        self._ask_silent_senders()

    def at_rest(self):
        return not (self.receiver.rooms or self._routes or self.receiver.withheld.holds)

    def check_baseline(self):
        require(not self.receiver.slots.in_use, "leak", "decode holds a slot")
        require(not self.receiver.withheld.slots, "leak", "decode counts a slot as withheld")
        require(not self.memory.holds_pages(), "leak", "a request's pages never settled")
        for link in self._links.values():
            require(not (link.legs or link.arrivals), "leak", "decode remembers a request")

    def land(self, arrival):
        self.kernels.put(self.step, self._scatter, arrival)

    def store_aux(self, incoming):
        """On a GPU it takes a while, and the request's row must stay its own until then."""
        if self.world.rng.random() < 0.7:
            self.aux[incoming] = dict(incoming.aux)
            return False
        self.kernels.put(self.step, self._copy_aux, incoming)
        return True

    def _copy_aux(self, incoming):
        require(not incoming.settled, "late write", "the metadata row has a new owner")
        self.aux[incoming] = dict(incoming.aux)
        self.receiver.stored_aux(incoming)

    def start_fence(self, hold):
        self._fences.append(hold)
        self.world.soon(self.step, self.pass_fences)

    def pass_fences(self):
        """A fence sees what is left in a socket, but not what a live sender has yet to send."""
        if self._fences:
            lingering = {t.prefill.epoch for t in self.inbound if t.orphaned}
            for hold in [hold for hold in self._fences if hold.link.epoch not in lingering]:
                self._fences.remove(hold)
                direct = hold.arrivals[0].slot is None
                self.world.seen["withheld pages" if direct else "withheld slot"] += 1
                self.receiver.withheld.release(hold)

    def read(self, connection, frame):
        link = connection.link
        if link.closed:
            return
        messages = self.open_frame(link.channel, frame)
        if messages is None:
            self._drop(link, failure("protocol", "a frame was lost"))
        for message in messages or ():
            if isinstance(message, m.Welcome):
                message = replace(message, slot_bytes=connection.prefill.memory.staging.slot_bytes)
            self.receiver.handle(link, message)
            if isinstance(message, m.Refuse):
                self._drop(link, message.failure)
            elif isinstance(message, m.Welcome):
                self._proceed()

    def ping(self, connection):
        if connection.link.is_open:
            self.receiver.send(connection.link, m.Ping())
        else:
            connection.cut()

    def hang_up(self, connection):
        if not connection.link.closed:
            self._drop(connection.link, lost_peer(1))

    def advance(self):
        self.receiver.grant()
        while self.receiver.unsent:
            link, _ = self.receiver.unsent.popitem()
            connection = self._connections[link]
            for frame in link.channel.seal():
                connection.send(connection.prefill, frame)

    def _scatter(self, arrival):
        pieces, rows, leg = arrival.pieces, arrival.rows, arrival.leg
        if arrival.slot is not None:
            slot = self.memory.staging.address(arrival.slot)
            self.memory.scatter(pieces, rows, slot, self.requests[leg.incoming])
        self.receiver.landed(
            arrival, self.memory.digests(pieces, rows) if leg.link.checksum else b""
        )

    def _proceed(self):
        for incoming, (prefill, _) in list(self._routes.items()):
            if incoming.ended:
                del self._routes[incoming]
                continue
            if prefill not in self._partners:
                topology = prefill.topology()
                partners = topology.partners(self.shard, 0)
                self._partners[prefill] = [(rank, topology.shard(rank)) for rank in partners]
                self._servers.update({rank.epoch: prefill for rank in partners})
            links = [self._link_to(*partner) for partner in self._partners[prefill]]
            if all(link.is_open for link in links):
                del self._routes[incoming]
                self.receiver.open(incoming, links)

    def _ask_silent_senders(self):
        for hold in self.receiver.withheld.awaiting_sender():
            self._link_to(hold.link.rank, hold.link.source)

    def _link_to(self, rank, source):
        if rank.epoch not in self._links:
            link_id = f"{self.world.rng.getrandbits(64):x}"
            link = self._links[rank.epoch] = PrefillLink(link_id, rank, source, self.shard)
            self.world.soon(self.step, self._connect, link)
        return self._links[rank.epoch]

    def _connect(self, link):
        listener = self._servers[link.epoch].rank_at(link.rank.position)
        if not listener.alive:
            self._drop(link, failure("unreachable", "connection refused"))
            self.receiver.withheld.sender_drained(link.epoch)
            return
        connection = self._connections[link] = Connection(self.world, listener, self)
        connection.link = link
        hello = m.Hello(
            link=link.id,
            token="",
            target=link.epoch,
            epoch=self.epoch,
            name="decode",
            shard=self.shard,
            regions=self.memory.regions,
            staging=m.Staging(Region(1, 2 * LEGAL_SLOT_BYTES), LEGAL_SLOT_BYTES, 1),
            session=self.epoch,
            transport="tcp",
            data_port=0,
        )
        self.receiver.send(link, hello)

    def _drop(self, link, why):
        del self._links[link.epoch]
        if link in self._connections:
            self._connections.pop(link).cut()
        self.receiver.lose_link(link, why)
        self._partners.pop(self._servers[link.epoch], None)
        if link.slot_bytes:
            self._ask_silent_senders()
