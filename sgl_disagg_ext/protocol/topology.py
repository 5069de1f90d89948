"""What prefill ranks tell the bootstrap service, and what it tells decode."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.compatibility import check_sources
from sgl_disagg_ext.layout.geometry import Layout, Name, Position, Shard
from sgl_disagg_ext.layout.pairing import are_partners

# In Python, `$` alone also matches before a final newline.
Identifier = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$(?!\n)")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Host = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:%-]{1,255}$(?!\n)")]


class Identity(Struct, frozen=True):
    """A prefill server's answer on its bootstrap port, whatever name it was reached by."""

    protocol: int
    instance: Identifier
    # Its ranks register with a daemon instead of here.
    uses_daemon: bool = False


class Serving(Struct, frozen=True, kw_only=True):
    """How a prefill server takes requests."""

    model: Name = ""
    # The DP rank that serves a room is `room % dp_size`.
    follows_room: bool = False
    # It takes a prompt's beginning from a decode that has it.
    pulls: bool = False


class RankRecord(Struct, frozen=True):
    """One process that can send KV. A restart gives it a new epoch."""

    position: Position
    epoch: Identifier
    host: Host
    port: Port

    @property
    def name(self) -> str:
        return self.name_as("prefill")

    def name_as(self, role: str) -> str:
        return f"{role} {self.position} at {join_address(self.host, self.port)}"


class Sending(NamedTuple):
    """A process that is asked to send KV."""

    server: str
    shard: Shard
    epoch: str
    name: str
    record: RankRecord


class Registration(Struct, frozen=True):
    protocol: int
    rank: RankRecord
    layout: Layout
    serving: Serving

    def __post_init__(self) -> None:
        Shard(self.layout, self.rank.position)


class Topology(Struct, frozen=True):
    """A prefill server's whole DP ranks. `layouts` has one entry for each pipeline stage."""

    instance: Identifier
    serving: Serving
    layouts: Annotated[tuple[Layout, ...], Meta(min_length=1)]
    ranks: Annotated[tuple[RankRecord, ...], Meta(min_length=1)]

    def __post_init__(self) -> None:
        dp_size, pp_size, tp_size = self.dp_size, len(self.layouts), self.layouts[0].tp_size
        valid = {
            at
            for at in (rank.position for rank in self.ranks)
            if at.dp_rank < at.dp_size == dp_size
            and at.pp_rank < at.pp_size == pp_size
            and at.tp_rank < tp_size == self.layouts[at.pp_rank].tp_size
        }
        if (
            not len(valid)
            == len(self.ranks)
            == len({at.dp_rank for at in valid}) * pp_size * tp_size
        ):
            raise ValueError("the topology is not whole")

    @property
    def dp_size(self) -> int:
        return self.ranks[0].position.dp_size

    def shard(self, rank: RankRecord) -> Shard:
        return Shard(self.layouts[rank.position.pp_rank], rank.position)

    def check(self, target: Shard) -> None:
        """Raises LayoutError if this server cannot feed `target`."""
        stages = {rank.position.pp_rank: self.shard(rank) for rank in self.ranks}
        check_sources([stages[stage] for stage in sorted(stages)], target)

    def partners(self, target: Shard, dp_rank: int) -> list[Sending]:
        """There are none while that DP rank is not whole."""
        if not 0 <= dp_rank < self.dp_size:
            raise LayoutError(
                f"the request names prefill DP rank {dp_rank}, but prefill has DP {self.dp_size}"
            )
        group = (rank for rank in self.ranks if rank.position.dp_rank == dp_rank)
        found = (Sending(self.instance, self.shard(x), x.epoch, x.name, x) for x in group)
        return [each for each in found if are_partners(each.shard, target)]
