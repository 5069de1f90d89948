"""Carries the health of a server's other nodes to its first, whose `/health` the router reads.

It goes through the key-value store that torch's process group already keeps on that node.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed
from sglang.srt.runtime_context import get_parallel

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.plugin import health

_POLL_SECONDS = 1.0


def health_reporter() -> Callable[[str | None], object]:
    """What this rank calls when it has become unhealthy, or with None when it has recovered."""
    parallel = get_parallel()
    if parallel.nnodes == 1:
        return health.report
    # A connection of our own, so that a wait of SGLang's on the store cannot hold us up.
    shared = torch.distributed.distributed_c10d._get_default_store().clone()
    store, rank = torch.distributed.PrefixStore(BACKEND_NAME, shared), torch.distributed.get_rank()
    if rank == 0:
        threading.Thread(
            target=_relay, args=(store,), name="sgl-disagg-health", daemon=True
        ).start()
    if parallel.node_rank == 0:
        return health.report
    poster = ThreadPoolExecutor(1, thread_name_prefix="sgl-disagg-health")

    def post(reason: str | None) -> None:
        store.set(str(rank), (reason and f"On node {parallel.node_rank}: {reason}") or "")
        store.add("changes", 1)

    return lambda reason: poster.submit(post, reason)


def _relay(store: Any) -> None:
    ranks, seen = [str(rank) for rank in range(torch.distributed.get_world_size())], 0
    # The store closes when the server stops.
    with contextlib.suppress(RuntimeError):
        while True:
            time.sleep(_POLL_SECONDS)
            if (changes := store.add("changes", 0)) != seen:
                seen = changes
                reasons = (store.get(rank).decode() for rank in ranks if store.check([rank]))
                health.report(next(filter(None, reasons), None), source="followers")
