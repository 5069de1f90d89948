"""What the KV transfer cost during a step, from the servers' metrics before and after."""

import asyncio
from collections import defaultdict

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from sgl_disagg_ext.tools.workload import probe
from sgl_disagg_ext.tools.workload.bounds import MAX_COUNT, MAX_SECONDS, Count, Seconds
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.http import fetch
from sgl_disagg_ext.tools.workload.reply import RequestFailed

# For each server that answered, by role and URL: each sample's total over ranks and paths.
Scrape = dict[tuple[str, str], dict[str, float]]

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


async def scrape(client: Client) -> Scrape:
    sides = client.target.sides
    totals = await asyncio.gather(*(_scrape_server(client, url) for _, url in sides))
    return {side: found for side, found in zip(sides, totals, strict=True) if found is not None}


async def _scrape_server(client: Client, url: str) -> dict[str, float] | None:
    totals: dict[str, float] = defaultdict(float)
    try:
        page = await fetch(client.session, f"{url}/metrics", probe.PROBE_SECONDS)
        # The page has thousands of lines, and the parser is slow.
        lines = page.decode().split("\n")
        wanted = [line for line in lines if line.startswith(("sgl_disagg_", "sglang:kv_transfer"))]
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                totals[sample.name] += sample.value
    except (RequestFailed, ValueError):
        return None
    return totals


def transfer_between(before: Scrape, after: Scrape) -> Transfer | None:
    """Counts one role only, since both count the same bytes. None when nothing is reported."""
    for timer, to_seconds, size, to_bytes in _SOURCES:
        for role in ("prefill", "decode"):
            servers = [server for server in before if server[0] == role]
            count, seconds, moved = (
                _increase(name, servers, before, after)
                for name in (f"{timer}_count", f"{timer}_sum", size)
            )
            if not count or seconds is None or moved is None:
                continue
            seconds, moved = seconds * to_seconds, moved * to_bytes
            if seconds <= MAX_SECONDS and max(count, moved) <= MAX_COUNT:
                return Transfer(timer, role, round(count), seconds, round(moved))
    return None


def _increase(
    name: str, servers: list[tuple[str, str]], before: Scrape, after: Scrape
) -> float | None:
    """None if a server went away or restarted, which would leave a misleading part."""
    if any(server not in after for server in servers):
        return None
    changes = [after[server].get(name, 0.0) - before[server].get(name, 0.0) for server in servers]
    return sum(changes) if all(change >= 0 for change in changes) else None
