"""The rows that the terminal and the HTML report both show for a step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from sgl_disagg_ext.tools.loadtest.summary import StepSummary


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Figure:
    label: str
    value: Callable[[StepSummary], float | None]
    better: Literal["lower", "higher"] | None = None
    missing: str = "–"
    is_optional: bool = False
    """Whether its row is left out when no step has a value."""

    def text(self, step: StepSummary) -> str:
        value = self.value(step)
        return self.missing if value is None else format_number(value)


def _field(path: str, factor: float = 1.0) -> Callable[[StepSummary], float | None]:
    def read(step: StepSummary) -> float | None:
        value: Any = step
        for name in path.split("."):
            value = None if value is None else getattr(value, name)
        return None if value is None else value * factor

    return read


def _cached_percent(step: StepSummary) -> float | None:
    if not step.input_tokens or "cached_tokens" in step.unreported:
        return None
    return 100 * step.cached_tokens / step.input_tokens


def _retractions(step: StepSummary) -> float | None:
    return None if "retractions" in step.unreported else step.retractions


def _prefill_percent(source: str) -> Callable[[StepSummary], float | None]:
    def read(step: StepSummary) -> float | None:
        tokens = step.prefill_tokens
        return 100 * getattr(tokens, source) / tokens.total if tokens and tokens.total else None

    return read


def _pull_ms(step: StepSummary) -> float | None:
    tokens = step.prefill_tokens
    return 1000 * tokens.pull_seconds / tokens.pulls if tokens and tokens.pulls else None


def _turn_ttft(turns: str, percentile: str) -> Figure:
    label = f"{turns.capitalize()} turns' TTFT {percentile} (ms)"
    return Figure(label, _field(f"chats.{turns}_ttft_ms.{percentile}"), "lower", is_optional=True)


def figures_of(steps: Iterable[StepSummary | None]) -> list[Figure]:
    known = [step for step in steps if step]
    return [
        figure
        for figure in FIGURES
        if not figure.is_optional or any(figure.value(step) is not None for step in known)
    ]


_UNREPORTED = "not reported"
_UNKNOWN = "not known"
FIRST_TTFT_P50 = _turn_ttft("first", "p50")
LATER_TTFT_P50 = _turn_ttft("later", "p50")
TTFT_P50 = Figure("TTFT p50 (ms)", _field("ttft_ms.p50"), "lower")
TTFT_P99 = Figure("TTFT p99 (ms)", _field("ttft_ms.p99"), "lower")
TPOT_P50 = Figure("Time per token p50 (ms)", _field("tpot_ms.p50"), "lower")
THROUGHPUT = Figure("Output tokens/s", _field("output_tokens_per_second"), "higher")
GOODPUT = Figure("Goodput (requests/s)", _field("goodput_per_second"), "higher")
CACHED = Figure("Prompt tokens cached (%)", _cached_percent, None, _UNREPORTED)
FIGURES = (
    TTFT_P50,
    Figure("TTFT p90 (ms)", _field("ttft_ms.p90"), "lower"),
    TTFT_P99,
    FIRST_TTFT_P50,
    _turn_ttft("first", "p99"),
    LATER_TTFT_P50,
    _turn_ttft("later", "p99"),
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
    CACHED,
    Figure("Prefill computed (tokens)", _field("prefill_tokens.computed"), None, _UNKNOWN),
    Figure("Prefill computed (%)", _prefill_percent("computed"), is_optional=True),
    Figure("Prefill had cached (%)", _prefill_percent("cached"), is_optional=True),
    Figure("Prefill pulled from decode (%)", _prefill_percent("pulled"), is_optional=True),
    Figure("Pull, mean (ms)", _pull_ms, is_optional=True),
    Figure("Chats finished", _field("chats.finished"), is_optional=True),
    Figure("Retractions", _retractions, None, _UNREPORTED),
    Figure("Send lag p99 (ms)", _field("send_lag_ms.p99")),
    Figure("Duration (s)", _field("seconds")),
)
