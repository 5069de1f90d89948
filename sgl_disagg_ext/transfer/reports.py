"""Says where each ended request spent its time: to the metrics, the log and the request's trace."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from sgl_disagg_ext.protocol.failures import Failure
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.states import Room
from sgl_disagg_ext.protocol.timeline import TRANSFER_PHASES, Step, seconds_covered
from sgl_disagg_ext.transfer.metrics import Metrics

logger = logging.getLogger(__name__)

# These count for each peer and outcome, so that one noisy peer hides no other.
LINES_A_WINDOW = 10
WINDOW_SECONDS = 60
_CLIENTS_DOING = ("aborted", "rejected")
_LONGEST_NAME = 128
_PHASES = ("wait_peer", "wait_pages", "compute", *TRANSFER_PHASES, "unfinished")


class Reports(Observer):
    """`ended` only takes note. `publish` does the work, once the last messages have left."""

    def __init__(
        self,
        role: str,
        metrics: Metrics,
        slow_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._role, self._metrics, self._peers = role, metrics, metrics.peers
        self._slow_seconds, self._clock = slow_seconds, clock
        self._ended: list[tuple[Room, float]] = []
        self._lines: Counter[tuple[str, str]] = Counter()
        self._window_ends = 0.0

    def moved(self, direct: bool, size: int) -> None:
        self._metrics.moved(direct, size)

    def worked(self, stage: str, seconds: float) -> None:
        self._metrics.count("stage_seconds", stage, seconds)

    def withdrew(self) -> None:
        self._metrics.withdrew()

    def retried(self, why: Failure) -> None:
        self._metrics.retried(why)

    def carried(self, peer: str, size: int, seconds: float) -> None:
        self._peers.carried(peer, size, seconds)

    def ended(self, room: Room) -> None:
        self._metrics.ended(room)
        self._ended.append((room, self._clock()))

    def publish(self) -> None:
        while self._ended:
            self._report(*self._ended.pop(0))

    def tick(self) -> None:
        if (now := self._clock()) < self._window_ends:
            return
        for (peer, outcome), count in self._lines.items():
            if (more := count - LINES_A_WINDOW) > 0:
                logger.warning("%d more %s transfers with %s were not logged.", more, outcome, peer)
        self._lines.clear()
        self._window_ends = now + WINDOW_SECONDS

    def _report(self, room: Room, now: float) -> None:
        steps = room.timeline.close(now, room.failure is None, self._role == "prefill")
        seconds = seconds_covered(step for step in steps if step.phase in TRANSFER_PHASES)
        if room.failure is None:
            outcome = "slow" if seconds > self._slow_seconds else "ok"
        else:
            outcome = "cancelled" if room.failure.cause in _CLIENTS_DOING else "failed"
        label = self._peers.ended(room.peer, room.met_peer, outcome, seconds)
        if outcome != "ok":
            self._lines[label, outcome] += 1
            if self._lines[label, outcome] <= LINES_A_WINDOW:
                level = logging.INFO if outcome == "cancelled" else logging.WARNING
                logger.log(
                    level, "%s transfer: %s", outcome.title(), _describe(room, steps, seconds)
                )
        if room.trace is not None:
            room.trace(room, steps, now)


def _describe(room: Room, steps: list[Step], seconds: float) -> str:
    """Pairs of a name and a value. Text from a client or a peer is quoted."""
    fields = {"rid": _quoted(room.rid), "room": room.room, "peer": _quoted(room.peer or "unknown")}
    if link := (room.failure and room.failure.peer) or _slowest_link(steps):
        fields["link"] = _quoted(link)
    if room.failure is not None:
        fields["cause"] = room.failure.cause
    if paths := sorted({step.path for step in steps if step.path}):
        fields["path"] = "+".join(paths)
    fields |= {"bytes": room.bytes, "transfer": f"{seconds:.3f}s"}
    for phase in _PHASES:
        if own := [step for step in steps if step.phase == phase]:
            fields[phase] = f"{seconds_covered(own):.3f}s"
    return " ".join(f"{name}={value}" for name, value in fields.items())


def _slowest_link(steps: list[Step]) -> str:
    links = {step.link for step in steps if step.link}
    return max(links, key=lambda x: seconds_covered(s for s in steps if s.link == x), default="")


def _quoted(text: str) -> str:
    return repr(text[:_LONGEST_NAME])
