"""What a request did when, on one rank. The log, the metrics and the spans all read this."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

# The phases in which a request waits for the transfer itself, and not for a scheduler or a model.
TRANSFER_PHASES = ("wait_grant", "pack", "wire", "scatter", "confirm")


class Step(NamedTuple):
    phase: str
    start: float
    end: float
    # A step that moves bytes names the other side's rank, and the path.
    link: str = ""
    path: str = ""
    bytes: int = 0


def path_name(direct: bool) -> str:
    return "direct" if direct else "packed"


class Timeline:
    """A request is in one phase at a time until its KV is offered. Its steps may overlap."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        # When the sender last offered KV, or when the receiver heard of that.
        self.offered: float | None = None
        self._phase: tuple[str, float] | None = None

    def enter(self, phase: str | None, now: float) -> None:
        """End the current phase, and begin `phase` unless that is None."""
        if self._phase is not None:
            self.steps.append(Step(*self._phase, max(now, self._phase[1])))
        self._phase = None if phase is None else (phase, now)

    def close(self, now: float, succeeded: bool, confirmed: bool) -> list[Step]:
        """Every step, and the waits between them. A `confirmed` request awaits decode's word."""
        self.enter(None, now)
        moves = sorted((step for step in self.steps if step.link), key=lambda step: step.start)
        waits: list[Step] = []
        if self.offered is not None:
            waits += _waits_for_grants(moves, self.offered)
            idle_since = max([self.offered, *(step.end for step in moves)])
            if idle_since < now and (confirmed or not succeeded):
                waits.append(Step("confirm" if succeeded else "unfinished", idle_since, now))
        return [*self.steps, *waits]


def _waits_for_grants(moves: list[Step], offered: float) -> Iterator[Step]:
    """A wait counts from the last offer, because the model's work hid the time before it."""
    busy_until: dict[str, float] = {}
    for step in moves:
        if step.phase != "scatter":
            since = busy_until.get(step.link, offered)
            if since < step.start:
                yield Step("wait_grant", since, step.start, step.link)
            busy_until[step.link] = max(since, step.end)


def seconds_covered(steps: Iterable[Step]) -> float:
    """The time during which at least one of the steps ran."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted((step.start, step.end) for step in steps):
        if end > reached:
            total, reached = total + end - max(start, reached), end
    return total
