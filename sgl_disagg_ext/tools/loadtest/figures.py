"""The rows that the terminal and the HTML report both show for a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sgl_disagg_ext.tools.loadtest.summary import StepSummary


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
CACHED = Figure("Prompt tokens cached (%)", _cached_percent, None, _UNREPORTED)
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
    CACHED,
    Figure("Retractions", _retractions, None, _UNREPORTED),
    Figure("Send lag p99 (ms)", _field("send_lag_ms.p99")),
    Figure("Duration (s)", _field("seconds")),
)
