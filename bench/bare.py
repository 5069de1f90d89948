"""Ranks of our backend on a real wire without SGLang, which start in a second.

The soak and the fault tests run on them.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.bootstrap.lease import Lease
from sgl_disagg_ext.bootstrap.server import BootstrapServer
from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.kernels.host_copier import HostCopier
from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.proofs import new_instance_id
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.routing import FIND_DP_RANK, Route
from sgl_disagg_ext.protocol.states import Room, Status
from sgl_disagg_ext.protocol.topology import Identity, Registration, Serving
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.transfer.decode import DecodeRank
from sgl_disagg_ext.transfer.node import AuxRows, Memory, Node
from sgl_disagg_ext.transfer.prefill import Computed, PrefillRank
from sgl_disagg_ext.transfer.recompute import OwnServer
from sgl_disagg_ext.wire.base import Wire
from sgl_disagg_ext.wire.mapped import host_memory
from sgl_disagg_ext.wire.registry import Site, start_wire

AUX_ROWS = 2048
# All bare ranks know it, so any of them can join any server.
SERVER_KEY = "bare"


@dataclass(frozen=True, kw_only=True)
class Spec:
    tp_rank: int = 0
    tp_size: int = 1
    layers: int = 2
    heads: int = 4
    head_bytes: int = 256
    page_size: int = 1
    pages: int = 4096
    dtype: str = "bfloat16"
    model: str = "test"
    host: str = "127.0.0.1"
    settings: Settings = field(default_factory=lambda: Settings(staging_mb=16))
    limits: dict[str, Any] = field(default_factory=dict)


class BareRank:
    """A request's words follow from its room, so no two requests have the same bytes."""

    def __init__(self, role: str, spec: Spec) -> None:
        exports = (role == "decode" or spec.settings.reuse) and spec.settings.is_mapped
        self.spec, self.copier = spec, self.make_copier(host_memory.allocate if exports else None)
        held = max(1, spec.heads // spec.tp_size)
        words = held * spec.head_bytes // 8
        first_word = spec.tp_rank * spec.heads // spec.tp_size * spec.head_bytes // 8
        self._columns = np.arange(first_word, first_word + words, dtype=np.uint64)
        size = spec.pages * spec.page_size * words * 8
        regions = [self.copier.allocate(size) for _ in range(spec.layers)]
        self.pools = [
            np.frombuffer((ctypes.c_char * size).from_address(region.address), np.uint64).reshape(
                spec.pages, spec.page_size, words
            )
            for region in regions
        ]
        self.first_tokens = np.zeros((AUX_ROWS, 1), dtype=np.int64)
        part = Part(
            "k", (*range(spec.layers),), spec.dtype, (Section(spec.heads, spec.head_bytes),)
        )
        streams = (Stream(KV, 1, (part,)),)
        layout = Layout({"name": spec.model}, spec.tp_size, spec.page_size, streams, {"token": 8})
        aux = AuxRows({"token": self.first_tokens.view(np.uint8)})
        memory = Memory(
            Shard(layout, Position(tp_rank=spec.tp_rank)), {KV: regions}, aux, self.copier
        )
        wire = self.start_wire(spec)
        pull_wire = self.start_wire(spec) if spec.settings.reuse else None
        self.node = Node(role, spec.host, memory, wire, spec.settings, pull_wire, **spec.limits)

    def make_copier(self, allocator: Callable[[int], Region] | None) -> Copier:
        return HostCopier(allocator)

    def start_wire(self, spec: Spec) -> Wire:
        settings = spec.settings
        if settings.uses_mooncake:
            settings = replace(settings, transport="tcp")
        return start_wire(Site(host=spec.host, copier=self.copier, settings=settings))

    def metric(self, name: str, **labels: str) -> float:
        return metric_of(self.node, name, **labels)

    def fill(self, room: int, pages: Sequence[int]) -> None:
        for layer, pool in enumerate(self.pools):
            pool[pages] = self._words(room, layer, len(pages))

    def holds(self, room: int, pages: Sequence[int]) -> bool:
        return all(
            np.array_equal(pool[pages], self._words(room, layer, len(pages)))
            for layer, pool in enumerate(self.pools)
        )

    def _words(self, room: int, layer: int, pages: int) -> Any:
        positions = np.arange(pages * self.spec.page_size, dtype=np.uint64) << np.uint64(16)
        rows = positions.reshape(pages, -1, 1) + np.uint64(room << 40 | layer << 34)
        return rows + self._columns


class BarePrefill(BareRank):
    """Without the `address` of another rank's bootstrap service, it starts its own."""

    def __init__(self, spec: Spec, address: str | None = None, port: int = 0) -> None:
        super().__init__("prefill", spec)
        self.complaint: str | None = None
        self.rank = PrefillRank(self.node, lambda reason: setattr(self, "complaint", reason))
        self.service = None
        if address is None:
            identity = Identity(PROTOCOL_VERSION, new_instance_id(SERVER_KEY))
            self.service = BootstrapServer(spec.host, port, spec.settings.token, identity).start()
            address = join_address(spec.host, self.service.port)
        self.address = address
        record = Registration(PROTOCOL_VERSION, self.rank.record, self.node.shard.layout, Serving())
        client = BootstrapClient(spec.settings, 5, key=SERVER_KEY)
        self.rank.join(OwnServer(client, address))
        self.lease = Lease(client, address, record)
        self.lease.registered.wait(30)

    def open(self, room: int) -> Outgoing:
        return self.rank.open(room, prompt_of(room))

    def computed(self, room: int, pages: Sequence[int], event: Any = None) -> Computed:
        """SGLang's page indices are int32."""
        self.first_tokens[room % AUX_ROWS] = room
        tokens = len(pages) * self.spec.page_size
        return Computed(np.array(pages, dtype=np.int32), tokens, event, [], room % AUX_ROWS)

    def close(self) -> None:
        self.lease.stop()
        self.rank.close()
        if self.service is not None:
            self.service.stop()


class BareDecode(BareRank):
    def __init__(self, spec: Spec) -> None:
        super().__init__("decode", spec)
        self.complaint: str | None = None
        self.rank = DecodeRank(self.node, lambda reason: setattr(self, "complaint", reason))

    def connect(self, room: int, address: str) -> Incoming:
        incoming = Incoming(room)
        incoming.facts = prompt_of(room)
        self.rank.connect(Route(incoming, address, FIND_DP_RANK))
        return incoming

    def request(self, incoming: Incoming, pages: Sequence[int]) -> None:
        self.rank.request(
            incoming, np.array(pages, dtype=np.int32), [], 0, incoming.room % AUX_ROWS
        )

    def close(self) -> None:
        self.rank.close()


def prompt_of(room: int) -> dict[str, str]:
    return {"tokens": str(room)}


def metric_of(node: Node, name: str, **labels: str) -> float:
    samples = [sample for family in node.metrics.registry.collect() for sample in family.samples]
    return Metrics(samples).total(f"sgl_disagg_{name}", **labels)


def await_status(room: Room, wanted: Status, timeout: float = 60) -> Status:
    """Returns early if the room fails."""
    deadline = time.monotonic() + timeout
    while Status.FAILED < (status := room.status) < wanted:
        if time.monotonic() > deadline:
            raise TimeoutError(f"room {room.room} is still {status.name} after {timeout} s")
        time.sleep(0.001)
    return status
