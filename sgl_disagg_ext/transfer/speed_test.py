"""Times writes on an open link, for `doctor`.

They go from the spare end of prefill's staging to the spare end of decode's, which nothing reads.
So they need no grant, and cannot touch a request's bytes.
"""

import time
from collections.abc import Callable

import numpy as np

from sgl_disagg_ext.layout.pieces import Copy, Selection
from sgl_disagg_ext.protocol.messages import PROBE_BYTES, PROBE_CELLS, Hello, Speed, Staging

_TINY_BYTES = 256
_FIRST_BYTES, _GROWTH, _MOST_REPEATS = 64 << 10, 4, 128
# A write must be this long, and several round trips long, before its time shows the speed.
_SHORTEST_SECONDS, _ROUND_TRIPS = 0.02, 8
_LONGEST_SECONDS = 0.5
_MOST_BYTES = 256 << 20
_TRIES = 3


def measure(ours: Staging, hello: Hello, write: Callable[[list[Copy]], bool]) -> Speed:
    """Blocks. The writes start small and grow, so that a slow link is not flooded."""
    source, target = _scratch(ours), _scratch(hello.staging)
    room = min(len(source), len(target), _MOST_BYTES)

    def time_once(size: int) -> float:
        # A write that is larger than the room goes over the same bytes again and again.
        once = Copy.of_bytes(source.start, target.start, min(size, room))
        rows = np.zeros(max(1, size // room), dtype=np.int64)
        began = time.monotonic()
        if not write([Copy(*(Selection(side.pieces, rows) for side in once))]):
            raise ConnectionError(f"a write to {hello.name} failed")
        return time.monotonic() - began

    def fastest(size: int, good_enough: float = 0.0) -> float:
        """Live traffic and a busy scheduler only ever add time, so the best try counts."""
        times = [time_once(size)]
        while len(times) < _TRIES and min(times) >= good_enough:
            times.append(time_once(size))
        return min(times)

    latency = fastest(_TINY_BYTES)
    wanted = min(max(_SHORTEST_SECONDS, _ROUND_TRIPS * latency), _LONGEST_SECONDS)
    size, most = min(_FIRST_BYTES, room), min(room * _MOST_REPEATS, _MOST_BYTES // room * room)
    while (seconds := fastest(size, wanted if size < most else 0.0)) < wanted and size < most:
        size = min(size * _GROWTH, most)
        size -= size % room if size > room else 0
    return Speed(size, seconds, latency)


def _scratch(staging: Staging) -> range:
    region = staging.region
    return range(staging.spare + PROBE_CELLS * PROBE_BYTES, region.address + region.size)
