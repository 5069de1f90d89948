"""The model's constants. docs/performance.md says which were fitted to an H200, and how."""

from dataclasses import dataclass

MICROSECOND = 1e-6
# Tells a rank which profile to model.
PROFILE_VARIABLE = "BENCH_WIRE_PROFILE"


@dataclass(frozen=True, kw_only=True)
class Profile:
    title: str
    # Mooncake's name for the transport, and the variables that would choose it.
    protocol: str
    env: dict[str, str]
    # Each rank sends and receives at this rate, however many peers share it.
    bytes_per_second: float
    # An engine sets up one descriptor at a time, while earlier ones are already on the wire.
    descriptor_seconds: float
    # From the last byte until the caller can see that the write has ended.
    latency_seconds: float


PROFILES = {
    "nvlink": Profile(
        title="NVLink",
        protocol="nvlink_intra",
        env={"MC_INTRANODE_NVLINK": "1", "SGL_DISAGG_TRANSPORT": "mooncake"},
        bytes_per_second=900e9,
        descriptor_seconds=9.5 * MICROSECOND,
        latency_seconds=300 * MICROSECOND,
    ),
    "400g": Profile(
        title="400G RDMA",
        protocol="rdma",
        env={},
        bytes_per_second=50e9,
        descriptor_seconds=1 * MICROSECOND,
        latency_seconds=300 * MICROSECOND,
    ),
}

# An H200's memory, from which the default staging follows.
GPU_BYTES = 141 * 10**9

# A call into Mooncake, apart from its descriptors.
ENGINE_CALL_SECONDS = 5 * MICROSECOND

# The host's time in each CUDA call: first with the GIL, then without it.
CUDA_CALLS = {
    name: (held * MICROSECOND, released * MICROSECOND)
    for name, (held, released) in {
        "switch stream": (8, 0),
        "allocate": (2, 4),
        "launch": (22, 8),
        "driver copy": (8, 0),
        "driver event": (3, 0),
    }.items()
}
KERNEL_BYTES_PER_SECOND = 1640e9
# From a launch to the kernel's start, on a GPU that other processes use too.
KERNEL_LATENCY_SECONDS = 700 * MICROSECOND
# The scheduler's time, with the GIL, to launch one layer of a forward pass. This is assumed.
LAYER_LAUNCH_SECONDS = 100 * MICROSECOND
# From an event's firing to the return of a thread that sleeps on it.
WAKE_SECONDS = 50 * MICROSECOND
