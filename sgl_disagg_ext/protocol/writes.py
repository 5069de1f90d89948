"""One call of the wire: the parts that it carries, as addresses."""

from dataclasses import dataclass, field

from sgl_disagg_ext.layout.pieces import Copy, Selection
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.protocol.outgoing import DecodeLink, Granted, Outgoing, Part
from sgl_disagg_ext.protocol.transitions import WRITE, Stateful


@dataclass(eq=False)
class Write(Stateful, table=WRITE):
    """It has one gathered part, or any number of one request's parts that need no staging."""

    link: DecodeLink
    outgoing: Outgoing
    parts: list[tuple[Granted, Part]] = field(default_factory=list)
    # The work, in this order: gather at the address `staged_at`, digest, and copy to decode.
    gather: Selection | None = None
    staged_at: int = 0
    digested: list[Selection] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    # Our slots, from `slot` on.
    slot: int | None = None
    slots: int = 0
    size: int = 0
    descriptors: int = 0
    deadline: float = float("inf")
    began: float = 0.0

    @property
    def direct(self) -> bool:
        return self.parts[0][1].chunk.direct

    def add(self, granted: Granted, part: Part, pools: AddressMap) -> None:
        link, chunk = self.link, part.chunk
        band = link.plan[chunk.band]
        source = Selection(pools.locate(band, band.source).only(chunk.pieces), part.sources)
        self.parts.append((granted, part))
        if is_digested(granted, part):
            self.digested.append(source)
        if part.digest_only:
            return
        self.size += source.size
        self.descriptors += part.descriptors
        if part.gathered:
            self.gather = source
        if part.targets is not None:
            pieces = link.targets.locate(band, band.target).only(chunk.pieces)
            source = source.packed_at(self.staged_at) if part.gathered else source
            self.copies.append(Copy(source, Selection(pieces, part.targets)))
            return
        # The grant's earlier pieces go in other writes, and lie before these in decode's slots.
        earlier = chunk.first_piece - granted.grant.chunk.first_piece
        slots = link.hello.staging.address(granted.grant.slot or 0)
        target = slots + earlier * len(part.sources) * band.length
        self.copies.append(Copy.of_bytes(self.staged_at, target, source.size))

    def depart(self) -> bool:
        """Call this after the gather. It says whether the write should still go on the wire."""
        # The state changes first. A link that is lost meanwhile then either finds the write on
        # the wire and takes its slots back, or is found closed here.
        self.on("gathered")
        if self.link.closed or self.outgoing.ended:
            self.on("cancel")
        return self.state == "on_wire"


def is_digested(granted: Granted, part: Part) -> bool:
    return part.digest_only or (granted.grant.checksum and not part.chunk.direct)
