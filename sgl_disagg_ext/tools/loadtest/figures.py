"""The rows that the terminal and the HTML report both show for a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from sgl_disagg_ext.tools.loadtest.summary import RunSummary, StepSummary


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Figure:
    label: str
    value: Callable[[StepSummary], float | None]
    better: Literal["lower", "higher"] | None = None
    missing: str = "–"

    def text(self, step: StepSummary) -> str:
        value = self.value(step)
        return self.missing if value is None else format_number(value)


def _field(path: str, factor: float = 1.0) -> Callable[[StepSummary], float | None]:
    def read(step: StepSummary) -> float | None:
        group, _, name = path.partition(".")
        value = getattr(step, group)
        if name and value is not None:
            value = getattr(value, name)
        return None if value is None else value * factor

    return read


def _cached_percent(step: StepSummary) -> float | None:
    if not step.input_tokens or "cached_tokens" in step.unreported:
        return None
    return 100 * step.cached_tokens / step.input_tokens


def _retractions(step: StepSummary) -> float | None:
    return None if "retractions" in step.unreported else step.retractions


_UNREPORTED = "not reported"
TTFT_P50 = Figure("TTFT p50 (ms)", _field("ttft_ms.p50"), "lower")
TTFT_P99 = Figure("TTFT p99 (ms)", _field("ttft_ms.p99"), "lower")
TPOT_P50 = Figure("Time per token p50 (ms)", _field("tpot_ms.p50"), "lower")
THROUGHPUT = Figure("Output tokens/s", _field("output_tokens_per_second"), "higher")
GOODPUT = Figure("Goodput (requests/s)", _field("goodput_per_second"), "higher")
FIGURES = (
    TTFT_P50,
    Figure("TTFT p90 (ms)", _field("ttft_ms.p90"), "lower"),
    TTFT_P99,
    TPOT_P50,
    Figure("Time per token p99 (ms)", _field("tpot_ms.p99"), "lower"),
    Figure("Longest pause p99 (ms)", _field("longest_pause_ms.p99"), "lower"),
    Figure("Latency p50 (ms)", _field("latency_ms.p50"), "lower"),
    Figure("Latency p99 (ms)", _field("latency_ms.p99"), "lower"),
    Figure("Requests/s", _field("requests_per_second"), "higher"),
    GOODPUT,
    Figure("Input tokens/s", _field("input_tokens_per_second"), "higher"),
    THROUGHPUT,
    # Never called better or worse: the two backends start this clock at different points.
    Figure("Transfer, mean (ms)", _field("transfer.mean_ms"), None, _UNREPORTED),
    Figure("Transfer, % of TTFT", _field("transfer.share_of_ttft", 100), None, _UNREPORTED),
    Figure("Transferred (MiB)", _field("transfer.bytes", 2**-20), None, _UNREPORTED),
    Figure("Prompt tokens cached (%)", _cached_percent, None, _UNREPORTED),
    Figure("Retractions", _retractions, None, _UNREPORTED),
    Figure("Send lag p99 (ms)", _field("send_lag_ms.p99")),
    Figure("Duration (s)", _field("seconds")),
)


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[str]
    change: str = ""
    """Of the second step against the first."""
    verdict: Literal["better", "worse", ""] = ""


# A smaller change than this is shown, but not called better or worse.
_NOTABLE_CHANGE = 0.05


def compare(figure: Figure, steps: Sequence[StepSummary | None]) -> Row:
    cells = [figure.text(step) if step else "–" for step in steps]
    values = [figure.value(step) if step else None for step in steps]
    if len(values) != 2 or not values[0] or values[1] is None:
        return Row(figure.label, cells)
    change = values[1] / values[0] - 1
    text = f"{change:+.0%}" if abs(change) >= 0.005 else "0%"
    if figure.better is None or abs(change) < _NOTABLE_CHANGE:
        return Row(figure.label, cells, text)
    improved = (change > 0) == (figure.better == "higher")
    return Row(figure.label, cells, text, "better" if improved else "worse")


def align_steps(runs: Sequence[RunSummary]) -> dict[str, list[int | None]]:
    """For each level of load, its position in each run. Runs of one step always pair up."""
    if all(len(run.steps) == 1 for run in runs):
        return {" / ".join(dict.fromkeys(run.steps[0].name for run in runs)): [0] * len(runs)}
    aligned: dict[str, list[int | None]] = {}
    for column, run in enumerate(runs):
        names = [step.name for step in run.steps]
        for position, name in enumerate(names):
            repeats = names[:position].count(name)
            title = f"{name} (run {repeats + 1})" if repeats else name
            aligned.setdefault(title, [None] * len(runs))[column] = position
    return aligned


def pick_steps(runs: Sequence[RunSummary], positions: list[int | None]) -> list[StepSummary | None]:
    return [None if at is None else run.steps[at] for run, at in zip(runs, positions, strict=True)]


def differing_settings(runs: Sequence[RunSummary]) -> list[str]:
    """Scenario settings on which the runs disagree, so that their figures may not compare."""
    first = runs[0].scenario
    return [
        name
        for name in first.__struct_fields__
        if any(getattr(run.scenario, name) != getattr(first, name) for run in runs)
    ]
