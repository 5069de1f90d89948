"""Shares a few cores among many scheduler processes."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

_POLL_PAUSE_SECONDS = 0.002


def share_cores(**_: Any) -> None:
    """Replaces NUMA binding, which refuses more ranks than the host has nodes."""
    if "OMP_NUM_THREADS" not in os.environ:
        parallel = get_parallel()
        ranks = parallel.dp_size * parallel.tp_size * parallel.pp_size
        # Half the cores are left to the other server of the pair.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // (2 * ranks)))


def pause_while_waiting(on_idle: Callable[[Any], None]) -> Callable[[Any], None]:
    """`--sleep-on-idle` does not cover a scheduler that waits for a transfer: that one spins."""

    def on_idle_then_pause(scheduler: Any) -> None:
        on_idle(scheduler)
        if not scheduler.is_fully_idle():
            time.sleep(_POLL_PAUSE_SECONDS)

    return on_idle_then_pause
