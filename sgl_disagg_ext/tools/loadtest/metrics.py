"""Reads the servers' metrics, and how much they grew during a step."""

import asyncio
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from sgl_disagg_ext.tools.workload import probe
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.http import fetch
from sgl_disagg_ext.tools.workload.reply import RequestFailed

# For each server that answered, by role and URL: each sample's total over ranks and paths.
# A sample with a `source` label is also totalled by that, as NAME/SOURCE.
Scrape = dict[tuple[str, str], dict[str, float]]

_WANTED = (
    "sgl_disagg_",
    "sglang:kv_transfer",
    "sglang:prompt_tokens_histogram_sum",
    "sglang:uncached_prompt_tokens_histogram_sum",
)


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
        wanted = [line for line in lines if line.startswith(_WANTED)]
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                totals[sample.name] += sample.value
                if source := sample.labels.get("source"):
                    totals[f"{sample.name}/{source}"] += sample.value
    except (RequestFailed, ValueError):
        return None
    return totals


def increase(
    name: str, servers: list[tuple[str, str]], before: Scrape, after: Scrape
) -> float | None:
    """None if a server went away or restarted, which would leave a misleading part."""
    if any(server not in after for server in servers):
        return None
    changes = [after[server].get(name, 0.0) - before[server].get(name, 0.0) for server in servers]
    return sum(changes) if all(change >= 0 for change in changes) else None
