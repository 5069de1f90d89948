"""One call of the wire: the parts that it carries, as addresses."""

from dataclasses import dataclass, field

from sgl_disagg_ext.layout.pieces import Copy, Selection
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.outgoing import HeldGrant, Outgoing, Uplink
from sgl_disagg_ext.protocol.parts import Part
from sgl_disagg_ext.protocol.slots import Run


@dataclass(eq=False)
class Write:
    """It has one gathered part, or any number of one request's parts that need no staging."""

    link: Uplink
    outgoing: Outgoing
    began: float
    # The sender's slots, for a gathered part.
    run: Run | None = None
    parts: list[tuple[HeldGrant, Part]] = field(default_factory=list)
    # The work, in this order: gather at the address `staged_at`, digest, and copy to the peer.
    gather: Selection | None = None
    staged_at: int = 0
    digested: list[Selection] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    size: int = 0
    descriptors: int = 0
    # Its gather has ended.
    is_on_wire: bool = False

    @property
    def direct(self) -> bool:
        return self.parts[0][0].grant.chunk.direct

    @property
    def is_wanted(self) -> bool:
        """A writer thread may ask this after the gather, in order to spare the wire."""
        return not (self.link.closed or self.outgoing.ended)

    def add(self, held: HeldGrant, part: Part, local: Local) -> None:
        link, band, pieces = self.link, part.band, slice(part.pieces.start, part.pieces.stop)
        source = Selection(local.pools.locate(band, band.source).only(pieces), part.sources)
        self.parts.append((held, part))
        if is_digested(held, part):
            self.digested.append(source)
        if part.digest_only:
            return
        self.size += source.size
        self.descriptors += part.descriptors
        if self.run is not None:
            self.gather, self.staged_at = source, local.staging.address(self.run.start)
        if part.targets is not None:
            targets = link.targets.locate(band, band.target).only(pieces)
            source = source.packed_at(self.staged_at) if part.gathered else source
            self.copies.append(Copy(source, Selection(targets, part.targets)))
            return
        # The grant's earlier pieces go in other writes, and lie before these in the peer's slots.
        earlier = pieces.start - held.grant.chunk.first_piece
        slots = link.hello.staging.address(held.grant.slot or 0)
        target = slots + earlier * len(part.sources) * band.length
        self.copies.append(Copy.of_bytes(self.staged_at, target, source.size))


def is_digested(held: HeldGrant, part: Part) -> bool:
    return part.digest_only or (held.grant.checksum and not held.grant.chunk.direct)
