"""Senders and receivers joined by hand, for tests that choose each step. No bytes are moved."""

import itertools

from sgl_disagg_ext.layout.chunks import ChunkLimits, PathRule
from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_DECODE, Channel
from sgl_disagg_ext.protocol.incoming import Incoming, PrefillLink
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Outgoing
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import lost_peer
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.wire.mooncake.descriptors import descriptors_of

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


def shard(tp=1, tp_rank=0, pp=1, pp_rank=0, page_size=1):
    layers = (0, 1) if pp == 1 else (pp_rank,)
    parts = tuple(Part(name, layers, "bfloat16", (Section(4, HEAD_BYTES),)) for name in "kv")
    layout = Layout({}, tp, page_size, (Stream("kv", 1, parts),), {"first_token": 4})
    return Shard(layout, Position(tp_rank=tp_rank, pp_rank=pp_rank, pp_size=pp))


def descriptors(write):
    return descriptors_of(write.copies)


def rows_of(write):
    return [row for _, part in write.parts if not part.digest_only for row in part.sources.tolist()]


class Rank(Observer):
    def __init__(self, own=None, slots=8, rule=PACKED, **limits):
        self.shard = own or shard()
        self.epoch = f"epoch{next(_numbers)}"
        self.limits = Limits(rule=rule, **{"chunks": SMALL_CHUNKS} | limits)
        kv, tp_size = self.shard.layout.streams[0], self.shard.layout.tp_size
        self.regions = [
            Region(next(_numbers) << 32, ROWS * part.row_bytes(tp_size)) for part, _ in kv.buffers()
        ]
        self.addresses = AddressMap(self.shard.layout, {"kv": self.regions})
        self.staging = m.Staging(
            Region(next(_numbers) << 32, slots * MIB + m.SPARE_BYTES), MIB, slots
        )


class Prefill(Rank):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.sender = Sender(self.shard, self.addresses, self.staging, self.limits, self)

    def open(self, room, facts=None):
        outgoing = Outgoing(room)
        outgoing.facts = PROMPT if facts is None else facts
        self.sender.open(outgoing)
        return outgoing

    def offer_all(self, outgoing, pages, aux=AUX):
        self.sender.offer(outgoing, pages, len(pages) * self.shard.layout.page_size, [], aux)

    def start_writes(self):
        return list(iter(self.sender.next_write, None))


class Decode(Rank):
    """Without `early`, it grants as if every request had found the line for early grants full."""

    def __init__(self, *args, early=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.receiver = Receiver(self.shard, self.addresses, self.staging, self.limits, self, self)
        if not early:
            self.receiver._granting.grant_early = lambda rule: None
        self.landings, self.fences, self.stored_aux = [], [], []

    def open(self, room, *wires, pages=None, prefix=0, facts=None):
        incoming = Incoming(room)
        incoming.facts = PROMPT if facts is None else facts
        self.receiver.open(incoming, [wire.to_prefill for wire in wires])
        if pages is not None:
            self.receiver.request(incoming, pages, [], prefix)
        return incoming

    def hello(self, link_id, target):
        return m.Hello(
            link=link_id,
            target=target,
            epoch=self.epoch,
            name=f"decode {self.epoch}",
            shard=self.shard,
            regions=self.addresses.regions,
            staging=self.staging,
            transport="tcp",
            wire=b"",
            probe=0,
            server=self.limits.about.server or self.epoch,
            address="",
            facts={},
        )

    def land(self, arrival):
        self.landings.append(arrival)
        self.receiver.landed(arrival)

    def store_aux(self, incoming):
        self.stored_aux.append(incoming.aux)

    def start_fence(self, hold):
        self.fences.append(hold)


class Wire:
    """An open link. `heard` lists the messages that have crossed it, in either direction."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.heard = []
        record = RankRecord(prefill.shard.position, prefill.epoch, prefill.epoch, 1)
        self.to_prefill = PrefillLink(f"link{next(_numbers)}", record, prefill.shard, decode.shard)
        self.to_prefill.server = prefill.limits.about.server or prefill.epoch
        hello = decode.hello(self.to_prefill.id, prefill.epoch)
        self.to_decode = DecodeLink(prefill.shard, hello, Channel(FROM_DECODE))
        self.to_decode.on("approach")
        for end in (self.to_prefill, self.to_decode):
            end.on("admit")
        prefill.sender.add_link(self.to_decode, b"")
        self.talk()

    def talk(self):
        """Deliver messages until both ends are silent."""
        while not self.to_prefill.closed:
            self.decode.receiver.grant()
            before = len(self.heard)
            self._deliver(self.to_prefill, self.to_decode, self.prefill.sender)
            self._deliver(self.to_decode, self.to_prefill, self.decode.receiver)
            if len(self.heard) == before:
                return

    def requested(self, room, pages):
        """A request for which decode has named its pages, and prefill has computed nothing."""
        outgoing = self.prefill.open(room)
        incoming = self.decode.open(room, self, pages=pages)
        self.talk()
        return outgoing, incoming

    def offered(self, room, pages, decode_pages=None):
        """A request whose every page has been offered, and none written."""
        outgoing, incoming = self.requested(room, decode_pages or pages)
        self.prefill.offer_all(outgoing, pages)
        self.talk()
        return outgoing, incoming

    def write_once(self, succeeded=True):
        """Start and end the writes that have been granted so far."""
        self.talk()
        writes = self.prefill.start_writes()
        for write in writes:
            self.prefill.sender.wrote(write, succeeded)
        self.talk()
        return writes

    def write_all(self):
        return [write for writes in iter(self.write_once, []) for write in writes]

    def cut(self):
        self.prefill.sender.lose_link(self.to_decode, lost_peer(10))
        self.decode.receiver.lose_link(self.to_prefill, lost_peer(10))

    def _deliver(self, near, far, machine):
        for frame in near.channel.seal():
            for message in far.channel.open(frame):
                self.heard.append(message)
                if isinstance(message, m.Welcome):
                    far.on("welcome")
                    machine.open_link(far, message)
                else:
                    machine.handle(far, message)
