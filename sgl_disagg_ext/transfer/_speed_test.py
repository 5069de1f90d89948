"""Times writes on an open link, for `doctor`.

They go from the spare end of prefill's staging to the spare end of decode's, which nothing reads.
So they need no grant, and cannot touch a request's bytes.
"""

import time
from collections.abc import Callable

from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Speed, Staging
from sgl_disagg_ext.protocol.outgoing import DecodeLink
from sgl_disagg_ext.protocol.writes import Descriptors
from sgl_disagg_ext.transfer.node import Node

_FIRST_BYTES, _GROWTH, _MOST_DESCRIPTORS = 64 << 10, 4, 32
# A write must be this long, and several round trips long, before its time shows the speed.
_SHORTEST_SECONDS, _ROUND_TRIPS = 0.02, 8
_LONGEST_SECONDS = 0.5
_TRIES = 3


def measure(node: Node, link: DecodeLink, may_write: Callable[[], bool]) -> Speed:
    """Blocks. The writes start small and grow, so that a slow link is not flooded."""
    ours, theirs = node.staging, link.hello.staging
    room = min(_spare_bytes(ours), _spare_bytes(theirs))

    def time_once(size: int) -> float:
        count, length = max(1, size // room), min(size, room)
        columns = ([value] * count for value in (ours.spare, theirs.spare, length))
        began = time.monotonic()
        if not may_write() or not node.engine.deliver(link.session, Descriptors(*columns)):
            raise ConnectionError(f"a write to {link.hello.name} failed")
        return time.monotonic() - began

    def fastest(size: int, good_enough: float = 0.0) -> float:
        """Live traffic and a busy scheduler only ever add time, so the best try counts."""
        times = [time_once(size)]
        while len(times) < _TRIES and min(times) >= good_enough:
            times.append(time_once(size))
        return min(times)

    latency = fastest(SPARE_BYTES)
    wanted = min(max(_SHORTEST_SECONDS, _ROUND_TRIPS * latency), _LONGEST_SECONDS)
    size, most = min(_FIRST_BYTES, room), room * _MOST_DESCRIPTORS
    while (seconds := fastest(size, wanted if size < most else 0.0)) < wanted and size < most:
        size = min(size * _GROWTH, most)
        size -= size % room if size > room else 0
    return Speed(size, seconds, latency)


def _spare_bytes(staging: Staging) -> int:
    return staging.region.address + staging.region.size - staging.spare
