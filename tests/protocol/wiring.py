"""Senders and receivers joined by hand, for tests that choose each step. No bytes are moved."""

import itertools
from collections import deque

from sgl_disagg_ext.layout.chunks import ChunkLimits, PathRule
from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.frames import lone_frame, messages_in
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.links import Links
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.topology import RankRecord, Sending
from sgl_disagg_ext.protocol.uplinks import Uplinks
from sgl_disagg_ext.wire.base import SendersWord
from sgl_disagg_ext.wire.descriptors import descriptors_of

MIB = 1 << 20
ROWS = 4096
HEAD_BYTES = 1024
# Two layers of K and V with four heads: a slot holds 64 tokens.
TOKEN_BYTES = 2 * 2 * 4 * HEAD_BYTES
TOKENS_PER_SLOT = MIB // TOKEN_BYTES
AUX = {"first_token": b"abcd"}
PROMPT = {"tokens": "aa"}
PACKED, DIRECT = PathRule(float("inf")), PathRule(0)
SMALL_CHUNKS = ChunkLimits(0, 32 * MIB, 256)
# What a rank on a fast wire has.
LARGE = {"chunks": ChunkLimits(256 * MIB, 256 * MIB, 2048)}
MAPPED = {"slots": 0, "rule": DIRECT, "chunks": ChunkLimits(0, 1024 * MIB, None)}

_numbers = itertools.count(1)


def shard(tp=1, tp_rank=0, pp=1, pp_rank=0, page_size=1, **dp):
    layers = (0, 1) if pp == 1 else (pp_rank,)
    parts = tuple(Part(name, layers, "bfloat16", (Section(4, HEAD_BYTES),)) for name in "kv")
    layout = Layout({}, tp, page_size, (Stream("kv", 1, parts),), {"first_token": 4})
    return Shard(layout, Position(tp_rank=tp_rank, pp_rank=pp_rank, pp_size=pp, **dp))


def descriptors(write):
    return descriptors_of(write.copies)


def rows_of(write):
    return [row for _, part in write.parts if not part.digest_only for row in part.sources.tolist()]


class Rank(Observer):
    def __init__(self, own=None, slots=8, rule=PACKED, rows=ROWS, **limits):
        self.shard = own or shard()
        self.epoch = f"epoch{next(_numbers)}"
        self.limits = Limits(rule=rule, **{"chunks": SMALL_CHUNKS} | limits)
        kv, tp_size = self.shard.layout.streams[0], self.shard.layout.tp_size
        self.regions = [
            Region(next(_numbers) << 32, rows * part.row_bytes(tp_size)) for part, _ in kv.buffers()
        ]
        self.addresses = AddressMap(self.shard.layout, {"kv": self.regions})
        self.staging = m.Staging(
            Region(next(_numbers) << 32, slots * MIB + m.SPARE_BYTES), MIB, slots
        )
        self.local = Local(self.shard, self.addresses, self.staging, self.limits, self, self.epoch)
        self.slots, self.links = self.local.slots, Links(self.limits.peer_timeout)
        self.server = self.limits.about.server or self.epoch


class Prefill(Rank):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.sender = Sender(self.local)
        self.uplinks = Uplinks(self.links, self.sender, self, "tcp")
        self.record = RankRecord(self.shard.position, self.epoch, self.epoch, 1)
        self.writes = self.sender.writing.writes

    def open(self, room, facts=None):
        outgoing = Outgoing(room)
        outgoing.facts = PROMPT if facts is None else facts
        self.sender.open(outgoing)
        return outgoing

    def offer_all(self, outgoing, pages, aux=AUX):
        self.sender.offer(outgoing, pages, len(pages) * self.shard.layout.page_size, [], aux)

    def start_writes(self):
        return list(iter(self.sender.writing.next_write, None))

    def tick(self, now):
        self.local.now = now
        self.uplinks.tick()

    def attach(self, link):
        pass

    detach = attach

    def approach(self, link, then):
        then(b"")

    probe = approach


class Decode(Rank):
    """`fences` lists the holds that have reached its fence, for a test to release."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.landings, self.fences, self.stored_aux, self.dials = [], [], [], {}
        self.lenders = ()
        fence = SendersWord()
        fence.start = self.fences.append
        self.receiver = Receiver(self.local, fence, self)
        self.downlinks = Downlinks(self.links, self.receiver, self)
        self.withheld = self.receiver.withheld

    def open(self, room, *wires, pages=None, prefix=0, facts=None, length=None):
        incoming = Incoming(room)
        incoming.facts, incoming.length = PROMPT if facts is None else facts, length
        self.receiver.open(incoming, [wire.downlink for wire in wires])
        if pages is not None:
            self.receiver.request(incoming, pages, [], prefix)
        return incoming

    def tick(self, now=None):
        self.local.now = self.local.now if now is None else now
        self.receiver.tick()

    def dial(self, rank, then):
        """A `Wire` answers it."""
        self.dials[rank.epoch] = then

    def hello(self, link):
        return m.Hello(
            link=link.id,
            target=link.epoch,
            epoch=self.epoch,
            name=f"decode {self.epoch}",
            shard=self.shard,
            regions=self.addresses.regions,
            staging=self.staging,
            transport="tcp",
            wire=b"",
            probe=0,
            server=self.server,
            address="",
            facts={},
            lenders=self.lenders,
        )

    def admit(self, link, note=b""):
        pass

    dismiss = admit

    def read_probe(self, link, then):
        then(link.epoch.encode())

    def land(self, grant):
        self.landings.append(grant)
        self.receiver.landed(grant)

    def store_aux(self, incoming):
        self.stored_aux.append(incoming.aux)
        self.receiver.stored_aux(incoming)


class End:
    """One end of a connection. What it sends waits in `frames`."""

    def __init__(self, rank):
        self.rank, self.frames, self.closed = rank, deque(), False

    def send(self, frame):
        self.frames.append(frame)
        return True

    def close(self):
        self.closed = True


class Wire:
    """An open link. `heard` lists the messages that have crossed it since, in either direction."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode, self.heard = prefill, decode, []
        self._ends = End(prefill), End(decode)
        record = prefill.record
        peer = Sending(prefill.server, prefill.shard, prefill.epoch, record.name, record)
        self.downlink = decode.downlinks.link_to(peer)
        decode.dials.pop(prefill.epoch)(self._ends[1])
        self.talk()
        self.uplink, self.handshake, self.heard = (
            prefill.uplinks.open[self.downlink.id],
            self.heard,
            [],
        )

    def talk(self):
        """Deliver messages until both ends are silent."""
        while True:
            self.decode.receiver.granting.grant()
            if not sum([self._deliver(*reversed(self._ends)), self._deliver(*self._ends)]):
                return

    def tell(self, rank, message):
        """As if the other rank had sent it. Returns whether the link has survived."""
        (end,) = (end for end in self._ends if end.rank is rank)
        if not end.closed:
            rank.links.read(end, lone_frame(message))
        return not end.closed

    def requested(self, room, pages, **request):
        """A request for which decode has named its pages, and prefill has computed nothing."""
        outgoing = self.prefill.open(room)
        incoming = self.decode.open(room, self, pages=pages, **request)
        self.talk()
        return outgoing, incoming

    def offered(self, room, pages, decode_pages=None):
        """A request whose every page has been offered, and none written."""
        outgoing, incoming = self.requested(room, decode_pages or pages)
        self.prefill.offer_all(outgoing, pages)
        self.talk()
        return outgoing, incoming

    def write_once(self, outcome="done"):
        """Start and end the writes that have been granted so far."""
        self.talk()
        writes = self.prefill.start_writes()
        for write in writes:
            self.prefill.sender.wrote(write, outcome)
        self.talk()
        return writes

    def write_all(self):
        return [write for writes in iter(self.write_once, []) for write in writes]

    def cut(self, *ranks):
        """Without `ranks`, both ends notice."""
        for end in self._ends:
            if end.rank in ranks or not ranks:
                end.rank.links.ended(end)

    def _deliver(self, near, far):
        near.rank.links.send_unsent()
        count = len(near.frames)
        while near.frames:
            frame = near.frames.popleft()
            if not far.closed:
                self.heard += messages_in(frame)
                far.rank.links.read(far, frame)
        return count
