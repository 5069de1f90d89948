"""Which charts a report shows, and their data. Their size does not grow with the run."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from sgl_disagg_ext.tools.loadtest.chart import Chart, Point, lay_out
from sgl_disagg_ext.tools.loadtest.figures import (
    FIRST_TTFT_P50,
    GOODPUT,
    LATER_TTFT_P50,
    THROUGHPUT,
    TPOT_P50,
    TTFT_P99,
)
from sgl_disagg_ext.tools.loadtest.results import RequestRecord
from sgl_disagg_ext.tools.loadtest.summary import StepSummary

_MAX_DOTS = 600
_TIME_BINS = 60


def step_charts(runs: Sequence[Sequence[RequestRecord]]) -> list[Chart]:
    """Charts of one level of load, given each run's requests at that level."""
    done = [[request for request in run if request.status == "done"] for run in runs]
    elapsed = "seconds into the step"
    charts = [
        lay_out("TTFT (ms)", "percentile", [_percentiles(r.ttft_ms for r in run) for run in done]),
        lay_out(
            "Time per token (ms)",
            "percentile",
            [_percentiles(r.tpot_ms for r in run) for run in done],
        ),
        lay_out("Output tokens/s", elapsed, [_token_rate(run) for run in runs]),
        lay_out("Requests in flight", elapsed, [_in_flight(run) for run in runs]),
        lay_out(
            "TTFT (ms) by prompt length",
            "prompt tokens",
            [_thin([(r.prompt_tokens, r.ttft_ms or 0.0) for r in run]) for run in done],
            line=False,
            dots=True,
        ),
        lay_out(
            "TTFT (ms) by time sent",
            elapsed,
            [_thin([(r.sent, r.ttft_ms or 0.0) for r in run]) for run in done],
            line=False,
            dots=True,
        ),
    ]
    return [chart for chart in charts if chart]


def turn_charts(steps: Sequence[StepSummary | None]) -> list[Chart]:
    """Charts of one level of load, if it has chats."""
    runs = [step.chats.ttft_ms_by_turn if step and step.chats else [] for step in steps]
    names = [str(turn + 1) for turn in range(max(map(len, runs)))]
    charts = []
    for percentile in ("p50", "p99"):
        series = [
            [(at, getattr(ttft, percentile)) for at, ttft in enumerate(run) if ttft] for run in runs
        ]
        title = f"TTFT {percentile} (ms) by turn"
        charts.append(lay_out(title, "turn", series, dots=True, categories=names))
    return [chart for chart in charts if chart]


def sweep_charts(levels: dict[str, list[StepSummary | None]]) -> list[Chart]:
    if len(levels) < 2:
        return []
    names = [name.removeprefix("concurrency ").partition(", at most")[0] for name in levels]
    if len(set(names)) < len(names):
        names = [name.rpartition(" ")[2] for name in levels]
    charts = []
    for figure in (THROUGHPUT, GOODPUT, TTFT_P99, TPOT_P50, FIRST_TTFT_P50, LATER_TTFT_P50):
        series = [
            [
                (position, value)
                for position, step in enumerate(steps)
                if step and step.counts.done and (value := figure.value(step)) is not None
            ]
            for steps in zip(*levels.values(), strict=True)
        ]
        x_label = "arrival rate" if names[0].endswith("/s") else "concurrency"
        charts.append(lay_out(figure.label, x_label, series, dots=True, categories=names))
    return [chart for chart in charts if chart]


def _percentiles(values: Iterable[float | None]) -> list[Point]:
    known = [value for value in values if value is not None]
    return list(enumerate(np.percentile(known, range(101)).tolist())) if known else []


def _thin(points: list[Point]) -> list[Point]:
    """Keeps an even sample by height that starts at the highest, so the worst case shows."""
    ordered = sorted(points, key=lambda point: -point[1])
    return ordered[:: max(1, math.ceil(len(points) / _MAX_DOTS))]


def _bins(requests: Sequence[RequestRecord]) -> tuple[np.ndarray, list[float]]:
    edges = np.linspace(0, max(1e-6, *(request.ended for request in requests)), _TIME_BINS + 1)
    return edges, ((edges[:-1] + edges[1:]) / 2).tolist()


def _token_rate(requests: Sequence[RequestRecord]) -> list[Point]:
    """A request's tokens are spread evenly between its first and its last."""
    if not requests:
        return []
    edges, middles = _bins(requests)
    produced = np.zeros(len(edges))
    for request in requests:
        if request.first_token is not None and request.last_token is not None:
            span = max(request.last_token - request.first_token, 1e-9)
            produced += request.output_tokens * np.clip((edges - request.first_token) / span, 0, 1)
    return list(zip(middles, (np.diff(produced) / edges[1]).tolist(), strict=True))


def _in_flight(requests: Sequence[RequestRecord]) -> list[Point]:
    if not requests:
        return []
    _, middles = _bins(requests)
    sent = np.searchsorted(sorted(request.sent for request in requests), middles)
    ended = np.searchsorted(sorted(request.ended for request in requests), middles)
    return list(zip(middles, (sent - ended).tolist(), strict=True))
