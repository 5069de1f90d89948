"""What the KV transfer cost during a step, from the servers' metrics before and after."""

import msgspec

from sgl_disagg_ext.tools.loadtest.metrics import Scrape, increase
from sgl_disagg_ext.tools.workload.bounds import MAX_COUNT, MAX_SECONDS, Count, Seconds

# A time histogram, its unit in seconds, a size total, its unit in bytes. Ours comes first,
# because SGLang fills its own under any backend.
_SOURCES = (
    ("sgl_disagg_transfer_seconds", 1.0, "sgl_disagg_transfer_bytes_total", 1),
    ("sglang:kv_transfer_latency_ms", 1e-3, "sglang:kv_transfer_total_mb_sum", 2**20),
)


class Transfer(msgspec.Struct):
    metric: str
    role: str
    count: Count
    """One for each request on each rank."""
    seconds: Seconds
    bytes: Count


def transfer_between(before: Scrape, after: Scrape) -> Transfer | None:
    """Counts one role only, since both count the same bytes. None when nothing is reported."""
    for timer, to_seconds, size, to_bytes in _SOURCES:
        for role in ("prefill", "decode"):
            servers = [server for server in before if server[0] == role]
            count, seconds, moved = (
                increase(name, servers, before, after)
                for name in (f"{timer}_count", f"{timer}_sum", size)
            )
            if not count or seconds is None or moved is None:
                continue
            seconds, moved = seconds * to_seconds, moved * to_bytes
            if seconds <= MAX_SECONDS and max(count, moved) <= MAX_COUNT:
                return Transfer(timer, role, round(count), seconds, round(moved))
    return None
