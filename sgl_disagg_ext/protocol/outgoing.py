"""Prefill's records: a request, the decode ranks that take part in it, and their links."""

from collections import deque
from dataclasses import dataclass, field

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.compatibility import check_depth, check_pair, shared_aux
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.pairing import partner_seats, writes_aux
from sgl_disagg_ext.layout.plan import Indices, make_plan
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.layout.rows import RowMap
from sgl_disagg_ext.protocol.channel import Channel
from sgl_disagg_ext.protocol.messages import Grant, Hello
from sgl_disagg_ext.protocol.states import Room


class DecodeLink:
    """A connection from one decode rank, with the mapping that is made once for it."""

    def __init__(self, own: Shard, hello: Hello, channel: Channel) -> None:
        check_depth(own.position.pp_size, hello.shard.position.pp_size)
        check_pair(own.layout, hello.shard.layout)
        self.hello = hello
        self.channel = channel
        self.plan = make_plan(own, hello.shard)
        self.targets = AddressMap(hello.shard.layout, hello.regions)
        self.seats = partner_seats(own, hello.shard)
        if hello.shard.seat not in self.seats:
            raise ProtocolError(f"{hello.name} is not a partner of this rank")
        self.aux = (
            shared_aux(own.layout, hello.shard.layout) if writes_aux(own, hello.shard) else None
        )
        self.members: dict[int, Member] = {}
        self.grants: deque[Grant] = deque()
        self.writing = 0
        self.closed = False


class Outgoing(Room):
    def __init__(self, room: int) -> None:
        super().__init__(room)
        self.members: list[Member] = []
        # The tokens that decode already holds, and the same rounded down to a page of ours.
        self.decode_prefix = 0
        self.prefix = 0
        self.tokens_sent = 0
        self.readable: dict[str, list[RowMap]] = {}

    def rows(self, stream: str, start: int, stop: int) -> Indices:
        for known in self.readable.get(stream, ()):
            if known.start <= start < stop <= known.stop:
                return known.between(start, stop)
        raise ProtocolError(f"positions {start} to {stop} of {stream} were never offered")


@dataclass(eq=False)
class Member:
    """One decode rank's part in one generation of a room."""

    link: DecodeLink
    generation: int
    room: int
    prefix: int | None = None
    outgoing: Outgoing | None = field(default=None, repr=False)
    may_go: bool = False
    done: bool = False
