"""The bounds that both state machines keep to."""

from dataclasses import dataclass

from sgl_disagg_ext.layout.chunks import PathRule

MAX_ROOMS = 1 << 17
MAX_LINKS = 8192
WRITE_ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class Limits:
    # How long a peer may be silent before it counts as dead or frozen.
    peer_timeout: float = 10.0
    # How long prefill waits for decode's pages.
    bootstrap_timeout: float = 300.0
    # How long decode waits, from having pages to having everything in them.
    waiting_timeout: float = 300.0
    # The fraction of the KV pool that may be withheld before the direct path is given up.
    withhold_limit: float = 0.25
    checksum: bool = False
    rule: PathRule
