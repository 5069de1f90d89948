"""Ranks' leases, grouped by prefill instance, and which DP rank took which room."""

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.bootstrap.schema import LEASE_SECONDS, InstanceStatus, RankStatus, Renewal
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.geometry import MAX_RANKS, Layout, Position
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import RankRecord, Registration, Serving, Topology

# A stale instance stays in `status` for this long.
FORGET_SECONDS = 600.0
MAX_TOTAL_RANKS = 65536
# As JSON. A real layout has a few KiB; in memory, a crafted one can take several times its size.
MAX_LAYOUT_BYTES = 32 << 20
MAX_DP_ROOMS = 1 << 18
DP_ROOM_SECONDS = 600.0


class Refusal(DisaggError):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass
class Instance:
    serving: Serving
    # DP, PP and TP.
    sizes: tuple[int, int, int]
    layouts: dict[int, Layout] = field(default_factory=dict)
    ranks: dict[Position, RankRecord] = field(default_factory=dict)
    renewed: dict[Position, float] = field(default_factory=dict)
    # The topology as JSON, with the DP ranks that it has.
    encoded: tuple[set[int], bytes] | None = None
    layout_bytes: int = 0

    @property
    def size(self) -> int:
        return self.sizes[0] * self.sizes[1] * self.sizes[2]

    def positions(self) -> list[Position]:
        dp_size, pp_size, _ = self.sizes
        return [
            Position(dp_rank=dp, pp_rank=pp, tp_rank=tp, dp_size=dp_size, pp_size=pp_size)
            for dp, pp, tp in itertools.product(*map(range, self.sizes))
        ]


class Registry:
    """Used from one thread. Nothing is stored: after a restart, the ranks' renewals refill it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._instances: dict[str, Instance] = {}
        self._dp_rooms: OrderedDict[int, tuple[int, float]] = OrderedDict()
        self._next_sweep = 0.0
        self._total_ranks = self._layout_bytes = 0

    def register(self, instance_id: str, registration: Registration) -> None:
        self._sweep()
        if registration.protocol != PROTOCOL_VERSION:
            raise Refusal(
                409,
                f"the rank speaks protocol version {registration.protocol}, "
                f"and this service version {PROTOCOL_VERSION}",
            )
        at, layout = registration.rank.position, registration.layout
        sizes = at.dp_size, at.pp_size, layout.tp_size
        known = self._instances.get(instance_id)
        added = 0 if known and at.pp_rank in known.layouts else len(msgspec.json.encode(layout))
        if self._layout_bytes + added > MAX_LAYOUT_BYTES:
            raise Refusal(429, f"this service holds at most {MAX_LAYOUT_BYTES} bytes of layouts")
        instance = known or self._add(instance_id, Instance(registration.serving, sizes))
        if sizes != instance.sizes:
            raise Refusal(
                409, f"DP, PP and TP are {sizes} here but {instance.sizes} on other ranks"
            )
        if instance.layouts.setdefault(at.pp_rank, layout) != layout:
            raise Refusal(409, f"the layout of {at} differs from the other ranks of its stage")
        instance.layout_bytes += added
        self._layout_bytes += added
        instance.ranks[at] = registration.rank
        instance.renewed[at] = self._clock()
        instance.encoded = None

    def renew(self, instance_id: str, renewal: Renewal) -> None:
        instance = self._find(instance_id)
        rank = instance.ranks.get(renewal.position)
        if rank is None or rank.epoch != renewal.epoch:
            raise Refusal(404, f"{renewal.position} of instance {instance_id} is not registered")
        instance.renewed[renewal.position] = self._clock()

    def encoded_topology(self, instance_id: str) -> bytes:
        instance = self._find(instance_id)
        whole = self._whole_dp_ranks(instance)
        if not whole:
            absent = [
                f"{r.position} is {r.state}" for r in self._ranks(instance) if r.state != "live"
            ]
            more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
            raise Refusal(409, f"the topology is not whole: {', '.join(absent[:8])}{more}")
        if instance.encoded is None or instance.encoded[0] != whole:
            layouts = tuple(instance.layouts[stage] for stage in range(instance.sizes[1]))
            ranks = tuple(
                instance.ranks[position]
                for position in instance.positions()
                if position.dp_rank in whole
            )
            topology = Topology(instance_id, instance.serving, layouts, ranks)
            instance.encoded = whole, msgspec.json.encode(topology)
        return instance.encoded[1]

    def status(self) -> list[InstanceStatus]:
        self._sweep()
        return [
            InstanceStatus(name, i.serving.model, i.sizes[2], self._is_whole(i), self._ranks(i))
            for name, i in self._instances.items()
        ]

    def claim_room(self, room: int, dp_rank: int) -> None:
        self._sweep()
        self._dp_rooms.pop(room, None)
        if len(self._dp_rooms) >= MAX_DP_ROOMS:
            self._dp_rooms.popitem(last=False)
        self._dp_rooms[room] = dp_rank, self._clock()

    def dp_ranks(self, rooms: list[int]) -> dict[str, int]:
        self._sweep()
        return {str(room): self._dp_rooms[room][0] for room in rooms if room in self._dp_rooms}

    def _add(self, instance_id: str, instance: Instance) -> Instance:
        if instance.size > MAX_RANKS:
            raise Refusal(422, f"an instance may have {MAX_RANKS} ranks, not {instance.size}")
        if self._total_ranks + instance.size > MAX_TOTAL_RANKS:
            raise Refusal(429, f"this service holds at most {MAX_TOTAL_RANKS} ranks")
        self._total_ranks += instance.size
        self._instances[instance_id] = instance
        return instance

    def _find(self, instance_id: str) -> Instance:
        if instance_id not in self._instances:
            raise Refusal(404, f"no rank of instance {instance_id} has registered")
        return self._instances[instance_id]

    def _is_whole(self, instance: Instance) -> bool:
        return len(self._whole_dp_ranks(instance)) == instance.sizes[0]

    def _whole_dp_ranks(self, instance: Instance) -> set[int]:
        oldest, (_, pp_size, tp_size) = self._clock() - LEASE_SECONDS, instance.sizes
        live = Counter(at.dp_rank for at, renewed in instance.renewed.items() if renewed >= oldest)
        return {dp_rank for dp_rank, count in live.items() if count == pp_size * tp_size}

    def _ranks(self, instance: Instance) -> list[RankStatus]:
        def describe(position: Position) -> RankStatus:
            rank = instance.ranks.get(position)
            if rank is None:
                return RankStatus(position, "missing")
            age = self._clock() - instance.renewed[position]
            address = join_address(rank.host, rank.port)
            return RankStatus(position, "live" if age <= LEASE_SECONDS else "stale", address, age)

        return [describe(position) for position in instance.positions()]

    def _sweep(self) -> None:
        now = self._clock()
        if now < self._next_sweep:
            return
        self._next_sweep = now + LEASE_SECONDS
        for name, instance in list(self._instances.items()):
            if now - max(instance.renewed.values()) > FORGET_SECONDS:
                self._total_ranks -= self._instances.pop(name).size
                self._layout_bytes -= instance.layout_bytes
        while self._dp_rooms and now - next(iter(self._dp_rooms.values()))[1] > DP_ROOM_SECONDS:
            self._dp_rooms.popitem(last=False)
