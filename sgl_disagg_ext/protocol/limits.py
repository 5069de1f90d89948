"""The bounds that the sender and the receiver keep to, and what their rank says of itself."""

from dataclasses import dataclass, field

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT, ChunkLimits, PathRule
from sgl_disagg_ext.protocol.facts import About

MAX_ROOMS = 1 << 17
MAX_LINKS = 8192
TRIES_PER_CHUNK = 3
# Unanswered grants of one request between two ranks.
MAX_GRANTS = 128
# This counts for one peer. Each such write keeps a thread until the wire has finished with it.
MAX_OVERDUE_WRITES = 16
# How long a request still waits once there is evidence against it, however patient the timeouts.
GRACE_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Limits:
    # How long a peer may be silent before it counts as dead or frozen.
    peer_timeout: float = 10.0
    # How long a sender waits for the receiver's pages.
    bootstrap_timeout: float = 300.0
    # How long a receiver waits, from having pages to having everything in them.
    waiting_timeout: float = 300.0
    # The fraction of the KV pool that may be withheld before a receiver stops exposing more.
    withhold_limit: float = 0.25
    checksum: bool = False
    rule: PathRule
    chunks: ChunkLimits
    # This many requests of a link have early grants, however large they are.
    early_requests: int = CHUNKS_IN_FLIGHT
    # During a forward pass, fewer final bytes of a chunk than this wait for more layers.
    least_step_bytes: int = 0
    # How long one write may take, its gather included.
    write_timeout: float = 30.0
    # How many requests SGLang's decode can hold at once.
    most_requests: float = float("inf")
    about: About = field(default_factory=About)

    @property
    def probe_timeout(self) -> float:
        return min(self.peer_timeout / 2, self.write_timeout)
