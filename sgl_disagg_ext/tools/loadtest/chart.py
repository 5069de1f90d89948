"""Lays out a chart as coordinates. The report's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_disagg_ext.tools.loadtest.figures import format_number

WIDTH, HEIGHT = 480, 290
LEFT, RIGHT, TOP, BOTTOM = 74, 452, 12, 238

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[list[Point]]
    """One for each run, in pixels."""
    line: bool
    dots: bool


def lay_out(
    title: str,
    x_label: str,
    series: Sequence[Sequence[Point]],
    *,
    line: bool = True,
    dots: bool = False,
    categories: Sequence[str] = (),
) -> Chart | None:
    """Both axes start at zero. With `categories`, x is a position among them."""
    points = [point for points in series for point in points]
    if not points:
        return None
    y_ticks = _round_ticks(max(y for _, y in points))
    if categories:
        x_ticks = [(float(position), name) for position, name in enumerate(categories)]
        x_ticks = x_ticks[:: math.ceil(len(categories) / 10)]
        x_low, x_high = -0.5, len(categories) - 0.5
    else:
        x_ticks = _round_ticks(max(x for x, _ in points))
        x_low, x_high = 0.0, x_ticks[-1][0]

    def across(x: float) -> float:
        return round(LEFT + (x - x_low) / (x_high - x_low) * (RIGHT - LEFT), 1)

    def down(y: float) -> float:
        return round(BOTTOM - y / y_ticks[-1][0] * (BOTTOM - TOP), 1)

    return Chart(
        title,
        x_label,
        [(across(x), text) for x, text in x_ticks],
        [(down(y), text) for y, text in y_ticks],
        [[(across(x), down(y)) for x, y in points] for points in series],
        line,
        dots,
    )


def _round_ticks(highest: float) -> list[tuple[float, str]]:
    highest = highest if highest > 1e-9 else 1.0
    magnitude = 10.0 ** math.floor(math.log10(highest / 5))
    gap = next(size * magnitude for size in (1, 2, 5, 10, 20) if size * magnitude * 5 >= highest)
    return [(n * gap, format_number(n * gap)) for n in range(math.ceil(highest / gap) + 1)]
