"""Sets runs side by side, and calls a change better or worse only if the servers made it."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sgl_disagg_ext.tools.loadtest.figures import CACHED, Figure, figures_of
from sgl_disagg_ext.tools.loadtest.results import Run, RunHeader, StepEnd, StepResults
from sgl_disagg_ext.tools.loadtest.summary import StepSummary, summarize_step

# A step is cut into parts, and how a change varies among them is its noise.
_PARTS = 8
_MIN_REQUESTS = 4 * _PARTS
# The parts of a run share whatever else its machines were doing, so they are not independent, and
# the whole run is taken to be as noisy as one part.
_DEVIATIONS = 3
# Two quiet runs can differ by a little that neither of them shows.
_MIN_CHANGE = 0.1
# Of the share that was computed, because 98% cached is twice the work of 99%.
_CACHE_TOLERANCE = 0.02
# A smaller figure is taken as zero, since dividing by it could overflow.
_NEGLIGIBLE = 1e-9

Verdict = Literal["better", "worse", ""]


@dataclass(frozen=True)
class Row:
    figure: Figure
    cells: list[str]
    change: str = ""
    """Of the second run against the first."""
    verdict: Verdict = ""


@dataclass(frozen=True)
class Level:
    """One level of load. Each list has an item for each run, or None if it lacks that level."""

    name: str
    results: list[StepResults | None]
    steps: list[StepSummary | None]
    rows: list[Row]
    note: str
    """Why some or all changes have no verdict."""


@dataclass(frozen=True)
class _Side:
    header: RunHeader
    results: StepResults
    whole: StepSummary


def compare_runs(runs: Sequence[Run]) -> list[Level]:
    """One run, or two with the first as the baseline."""
    return [_level(name, runs, steps) for name, steps in _align(runs).items()]


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Scenario settings on which the runs disagree, so that their figures may not compare."""
    first, last = runs[0].header.scenario, runs[-1].header.scenario
    return [n for n in first.__struct_fields__ if getattr(first, n) != getattr(last, n)]


def _align(runs: Sequence[Run]) -> dict[str, list[StepResults | None]]:
    """Steps pair up by their names. Runs of one step always pair up."""
    if all(len(run.steps) == 1 for run in runs):
        name = " / ".join(dict.fromkeys(run.steps[0].plan.name for run in runs))
        return {name: [run.steps[0] for run in runs]}
    aligned: dict[str, list[StepResults | None]] = {}
    for column, run in enumerate(runs):
        names = [step.plan.name for step in run.steps]
        for position, name in enumerate(names):
            repeats = names[:position].count(name)
            title = f"{name} (run {repeats + 1})" if repeats else name
            aligned.setdefault(title, [None] * len(runs))[column] = run.steps[position]
    return aligned


def _level(name: str, runs: Sequence[Run], results: list[StepResults | None]) -> Level:
    found = [
        _Side(run.header, step, summarize_step(step, run.header)) if step else None
        for run, step in zip(runs, results, strict=True)
    ]
    steps = [side.whole if side else None for side in found]
    sides = [side for side in found if side]
    note = _obstacle(*sides) if len(sides) == 2 else ""
    parts = []
    if len(sides) == 2 and not note:
        parts = list(zip(*map(_parts, sides), strict=True))
        note = "A change without a verdict is within the noise of these runs."
    rows = [_row(figure, steps, parts) for figure in figures_of(steps)]
    return Level(name, results, steps, rows, note)


def _obstacle(*sides: _Side) -> str:
    """Why no change between these steps can be put down to the servers, if that is so."""
    if any(side.whole.counts.done < side.whole.counts.planned for side in sides):
        return "No verdict: the figures leave out requests that are not done."
    if len({side.results.plan.turns for side in sides}) > 1:
        return "No verdict: the chats of the two runs have different numbers of turns."
    shares = [CACHED.value(_first_turns(side)) for side in sides]
    low, high = sorted(share or 0.0 for share in shares)
    if high - low > _CACHE_TOLERANCE * (100 - low):
        stated = " and ".join("unknown" if share is None else f"{share:.1f}%" for share in shares)
        return f"No verdict: the cached shares of the prompts differ ({stated})."
    # Where the shares are not stated, only runs that started alike are taken to have the same one.
    scenarios = [side.header.scenario for side in sides]
    cold = not any(scenario.warm_cache for scenario in scenarios)
    flushed = all(scenario.warm_cache and scenario.flush_cache for scenario in scenarios)
    if None in shares and not (cold or flushed):
        return (
            "No verdict: a run did not start cold, and the servers state the cached shares of "
            "chats and completions only under --enable-cache-report."
        )
    if any(side.whole.counts.done < _MIN_REQUESTS for side in sides):
        return f"No verdict: telling a change from noise takes {_MIN_REQUESTS} requests a step."
    if any(side.whole.chats and side.whole.chats.finished < _PARTS for side in sides):
        return f"No verdict: telling a change from noise takes {_PARTS} chats a step."
    return ""


def _first_turns(side: _Side) -> StepSummary:
    """Only these show how a run started. What a later turn finds cached is the servers' doing."""
    if not side.whole.chats:
        return side.whole
    first = [request for request in side.results.requests if not request.turn]
    return summarize_step(StepResults(side.results.plan, first), side.header)


def _parts(side: _Side) -> list[StepSummary]:
    """In the order of sending, so that a part has the same requests in both runs.

    The parts overlap in time. Each gets a share of the step's seconds, by how long its requests
    were in flight. A chat stays in one part.
    """
    requests = sorted(side.results.requests, key=lambda request: request.index)
    in_flight = sum(request.ended - request.sent for request in requests) or 1.0
    turns = side.results.plan.turns
    starts = [number * (len(requests) // turns) // _PARTS * turns for number in range(_PARTS + 1)]
    parts = []
    for start, stop in itertools.pairwise(starts):
        own = requests[start:stop]
        share = sum(request.ended - request.sent for request in own) / in_flight
        end = StepEnd(0, "completed", side.whole.seconds * share, 0)
        parts.append(summarize_step(StepResults(side.results.plan, own, end), side.header))
    return parts


def _row(
    figure: Figure, steps: list[StepSummary | None], parts: list[tuple[StepSummary, ...]]
) -> Row:
    cells = [figure.text(step) if step else "–" for step in steps]
    values = [figure.value(step) if step else None for step in steps]
    if len(values) != 2 or not values[0] or values[0] < _NEGLIGIBLE or values[1] is None:
        return Row(figure, cells)
    change = values[1] / values[0] - 1
    text = f"{change:+.0%}" if abs(change) >= 0.005 else "0%"
    if figure.better is None or not parts or not _exceeds_noise(figure, change, parts):
        return Row(figure, cells, text)
    improved = (change > 0) == (figure.better == "higher")
    return Row(figure, cells, text, "better" if improved else "worse")


def _exceeds_noise(figure: Figure, change: float, parts: list[tuple[StepSummary, ...]]) -> bool:
    differences = []
    for first, second in ((figure.value(one), figure.value(other)) for one, other in parts):
        if first is None or second is None:
            return False
        # Against the mean of the two, so that a rise and a fall count alike.
        differences.append(2 * (second - first) / (first + second or 1.0))
    typical = statistics.mean(differences) * (1 if change > 0 else -1)
    return min(abs(change), typical - _DEVIATIONS * statistics.stdev(differences)) >= _MIN_CHANGE
