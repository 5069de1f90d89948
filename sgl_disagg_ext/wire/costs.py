"""What each transport's steps cost, and the path and chunk sizes that follow from that."""

from dataclasses import dataclass, replace

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT, ChunkLimits, PathRule
from sgl_disagg_ext.settings import MIB

MICROSECOND = 1e-6
# Every request in decode's batch loses the time that its scheduler loses. This is a typical batch.
_DECODE_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A direct write costs its descriptors. A packed one costs a fixed step, and then its bytes."""

    descriptor_seconds: float = 0.0
    # The wait for the first gather and the last scatter, which nothing overlaps.
    step_seconds: float = 0.0
    # Gather and scatter, plus the time on the wire behind which descriptors are set up for free.
    seconds_per_mib: float = 0.0
    # How long scattering keeps the GIL from decode's scheduler.
    decode_seconds_per_mib: float = 0.0
    chunks: ChunkLimits
    # The usual speed, and how often to look for a write's end in the time that this implies.
    bytes_per_second: float
    wait_precision: int = 1
    # What one step of layerwise sending costs. Its bytes should keep the wire busy for as long.
    layer_step_seconds: float = 0.001

    @property
    def needs_staging(self) -> bool:
        """Packing saves only descriptors, so a wire that has none packs only pulls."""
        return self.chunks.descriptors is not None

    def layer_step_bytes(self, chosen_kb: int | None = None) -> int:
        """The least that a group of layers should send. `chosen_kb` is SGL_DISAGG_LAYER_STEP_KB."""
        return (
            chosen_kb << 10 if chosen_kb else int(self.bytes_per_second * self.layer_step_seconds)
        )

    def rule(self, path: str = "auto") -> PathRule:
        """`path` is the setting SGL_DISAGG_PATH."""
        if path == "direct" or not self.needs_staging:
            return PathRule(0)
        if path == "packed":
            return PathRule(float("inf"))
        per_mib = self.seconds_per_mib + _DECODE_BATCH * self.decode_seconds_per_mib
        return PathRule(
            min_run_bytes=MIB * self.descriptor_seconds / per_mib,
            free_descriptors=self.step_seconds / self.descriptor_seconds,
        )


# docs/performance.md says which of these are measured, and how.
TCP_COSTS = Costs(
    descriptor_seconds=100 * MICROSECOND,
    step_seconds=100 * MICROSECOND,
    seconds_per_mib=100 * MICROSECOND,
    # The writes in flight to one peer stay within Mooncake's queue of 1,024 descriptors.
    chunks=ChunkLimits(0, direct_bytes=32 * MIB, descriptors=1024 // CHUNKS_IN_FLIGHT),
    bytes_per_second=1e9,
    wait_precision=8,
    layer_step_seconds=0.004,
)
NIXL_HOST_COSTS = replace(
    TCP_COSTS,
    descriptor_seconds=10 * MICROSECOND,
    seconds_per_mib=300 * MICROSECOND,
    chunks=ChunkLimits(0, direct_bytes=32 * MIB, descriptors=2048),
)
RDMA_COSTS = Costs(
    descriptor_seconds=1 * MICROSECOND,
    step_seconds=2000 * MICROSECOND,
    seconds_per_mib=23 * MICROSECOND,
    decode_seconds_per_mib=7 * MICROSECOND,
    chunks=ChunkLimits(packed_bytes=256 * MIB, direct_bytes=256 * MIB, descriptors=2048),
    bytes_per_second=50e9,
    wait_precision=128,
)
NVLINK_COSTS = replace(
    RDMA_COSTS,
    descriptor_seconds=10 * MICROSECOND,
    seconds_per_mib=4 * MICROSECOND,
    bytes_per_second=400e9,
)
# One launch may take a few milliseconds, for which other requests wait.
MAPPED_CUDA_COSTS = Costs(chunks=ChunkLimits(256 * MIB, 1024 * MIB, None), bytes_per_second=400e9)
# Smaller writes let a few threads share one request.
MAPPED_HOST_COSTS = Costs(chunks=ChunkLimits(32 * MIB, 32 * MIB, None), bytes_per_second=5e9)

_BY_TRANSPORT = {
    "tcp": TCP_COSTS,
    "nvlink": NVLINK_COSTS,
    "nvlink_intra": NVLINK_COSTS,
    "mapped": MAPPED_CUDA_COSTS,
    "mapped_host": MAPPED_HOST_COSTS,
}


def costs_of(transport: str) -> Costs:
    return _BY_TRANSPORT.get(transport, RDMA_COSTS)
