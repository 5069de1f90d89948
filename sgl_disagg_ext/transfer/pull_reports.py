"""Says how each pull went: to the metrics, the log and the request's trace."""

import logging
import time
from collections.abc import Callable

from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.pulls import Pull
from sgl_disagg_ext.protocol.states import Room
from sgl_disagg_ext.protocol.timeline import TRANSFER_PHASES
from sgl_disagg_ext.transfer.metrics import Metrics

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 6.0


class PullReports(Observer):
    """Decode counts only its bytes, because most of what it lends is never asked for."""

    def __init__(self, metrics: Metrics, clock: Callable[[], float] = time.monotonic) -> None:
        self._metrics, self._clock = metrics, clock
        self._next_line = 0.0

    def moved(self, direct: bool, size: int) -> None:
        self._metrics.pull_bytes.inc(size)

    def ended(self, room: Room) -> None:
        if not isinstance(room, Pull):
            return
        now, why = self._clock(), room.failure
        if why is None:
            self._metrics.pull_seconds.observe(room.took)
        elif why.cause != "aborted" and now >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            logger.warning("Room %d is computed, because its pull failed: %s", room.room, why)
        if room.trace is not None:
            steps = room.timeline.close(now, why is None, confirmed=False)
            room.trace(room, [step for step in steps if step.phase in TRANSFER_PHASES], now)
