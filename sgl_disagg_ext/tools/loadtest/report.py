"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2

from sgl_disagg_ext.tools.loadtest import chart, figures
from sgl_disagg_ext.tools.loadtest.comparison import Level, Row, compare_runs, differing_settings
from sgl_disagg_ext.tools.loadtest.plots import step_charts, sweep_charts, turn_charts
from sgl_disagg_ext.tools.loadtest.results import Run
from sgl_disagg_ext.tools.loadtest.slowest_table import slowest_table
from sgl_disagg_ext.tools.loadtest.summary import summarize

_HEADLINE = (figures.TTFT_P50, figures.TPOT_P50, figures.THROUGHPUT, figures.GOODPUT)
_CHAT_HEADLINE = (figures.FIRST_TTFT_P50, figures.LATER_TTFT_P50, *_HEADLINE[1:3])


def render_report(runs: Sequence[Run]) -> str:
    """One run, or two side by side with the first as the baseline."""
    summaries = [summarize(run) for run in runs]
    levels = compare_runs(runs)
    sections = [
        {
            "level": level,
            "headline": _headline(level),
            "charts": step_charts([step.requests if step else [] for step in level.results])
            + turn_charts(level.steps),
            "slowest": {
                index: slowest_table(step.slowest)
                for index, step in enumerate(level.steps)
                if step and step.slowest
            },
        }
        for level in levels
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = (
        files("sgl_disagg_ext.tools.loadtest").joinpath("report.html").read_text(encoding="utf-8")
    )
    return environment.from_string(source).render(
        runs=summaries,
        sections=sections,
        sweep=sweep_charts({level.name: level.steps for level in levels}),
        differing=differing_settings(runs),
        metrics={step.transfer.metric for run in summaries for step in run.steps if step.transfer},
        frame=chart,
    )


def _headline(level: Level) -> list[Row]:
    heads = _CHAT_HEADLINE if any(step and step.chats for step in level.steps) else _HEADLINE
    return [row for head in heads for row in level.rows if row.figure is head]
