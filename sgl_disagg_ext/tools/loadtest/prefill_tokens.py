"""Where prefill got the KV of a step's prompts, by its own count.

A reply's `cached_tokens` includes what decode held, even if prefill computed that again.
"""

from collections.abc import Sequence

import msgspec

from sgl_disagg_ext.tools.loadtest.metrics import Scrape, increase
from sgl_disagg_ext.tools.workload.bounds import MAX_COUNT, MAX_SECONDS, Count, Seconds

_OURS = "sgl_disagg_prompt_tokens_total"
_PULL = "sgl_disagg_pull_seconds"
# SGLang counts these once for each request that ends, under any backend.
_ALL = "sglang:prompt_tokens_histogram_sum"
_UNCACHED = "sglang:uncached_prompt_tokens_histogram_sum"


class PrefillTokens(msgspec.Struct):
    """The first three add up to the prompts."""

    computed: Count
    cached: Count
    """Found in prefill's own cache."""
    pulled: Count
    """Taken from decode."""
    pulls: Count
    pull_seconds: Seconds

    @property
    def total(self) -> int:
        return self.computed + self.cached + self.pulled


def prefill_tokens_between(
    urls: Sequence[str], before: Scrape, after: Scrape
) -> PrefillTokens | None:
    """None unless every prefill server was read both times, and they counted something."""
    servers = [("prefill", url) for url in urls]
    if not all(server in before and server in after for server in servers):
        return None
    ours = [server for server in servers if _OURS in after[server]]
    others = [server for server in servers if server not in ours]
    names = [f"{_OURS}/{source}" for source in ("computed", "cached", "pulled")]
    changes = [increase(n, ours, before, after) for n in (*names, f"{_PULL}_count", f"{_PULL}_sum")]
    changes += [increase(name, others, before, after) for name in (_ALL, _UNCACHED)]
    known = [change for change in changes if change is not None and change <= MAX_COUNT / 2]
    if len(known) < len(changes):
        return None
    computed, cached, pulled, pulls, seconds, prompts, uncached = known
    if uncached > prompts or seconds > MAX_SECONDS:
        return None
    computed, cached = computed + uncached, cached + prompts - uncached
    found = PrefillTokens(round(computed), round(cached), round(pulled), round(pulls), seconds)
    return found if found.total else None
