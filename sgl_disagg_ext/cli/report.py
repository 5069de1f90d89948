"""`sgl-disagg report`: tables and an HTML page from load-test results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sgl_disagg_ext.cli.output import JsonFlag, print_json, print_table, printable, stderr, stdout
from sgl_disagg_ext.tools.workload.options import Overwrite, option

if TYPE_CHECKING:
    from sgl_disagg_ext.tools.loadtest.results import Run
    from sgl_disagg_ext.tools.loadtest.summary import RunSummary
    from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis

_MAX_CAUSES = 10
_STEPS_PER_TABLE = 4


def report(
    results: Annotated[Path, typer.Argument(help="A results file that loadtest wrote.")],
    other: Annotated[
        Path | None, typer.Argument(help="A second one, to compare with the first.")
    ] = None,
    html: Annotated[Path | None, option("Output", "Write the HTML report.", metavar="FILE")] = None,
    overwrite: Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Show a load test's results again, or set two runs side by side.

    Example: sgl-disagg report builtin.jsonl ext.jsonl --html comparison.html
    """
    from sgl_disagg_ext.tools.loadtest.report import render_report
    from sgl_disagg_ext.tools.loadtest.results import read_run
    from sgl_disagg_ext.tools.loadtest.summary import summarize
    from sgl_disagg_ext.tools.workload.store import check_distinct, write_text

    paths = [results, other] if other else [results]
    runs = [read_run(path) for path in paths]
    if html:
        check_distinct([html], paths)
        write_text(html, render_report(runs), overwrite)
        stderr.print(printable(f"Report: {html}"), soft_wrap=True)
    if json:
        print_json({"runs": [summarize(run) for run in runs]})
    else:
        print_runs(runs)


def print_runs(runs: "list[Run]") -> None:
    from sgl_disagg_ext.tools.loadtest.summary import summarize

    summaries = [summarize(run) for run in runs]
    if len(runs) == 1:
        _print_figures(summaries[0])
    else:
        _print_comparison(runs)
    for summary in summaries:
        for note in summary.notes:
            stdout.print(printable(f"{summary.label}: {note}\n"), soft_wrap=True)
    for summary in summaries:
        _print_slowest(summary)
    for summary in summaries:
        _print_accounts(summary)


def print_causes(title: str, causes: dict[str, int]) -> None:
    rows = [(count, cause) for cause, count in causes.items()]
    if rest := rows[_MAX_CAUSES:]:
        rows[_MAX_CAUSES:] = [(sum(count for count, _ in rest), f"{len(rest)} other causes")]
    if rows:
        print_table(title, ("Requests", "Cause"), rows)


def print_diagnosis(diagnosis: "Diagnosis") -> None:
    rows = [(server.role, server.url, server) for server in diagnosis.servers]
    print_table("What the servers report", ("Role", "URL", "Report"), rows)
    stdout.print(f"Requests at that moment: {diagnosis.requests}.", soft_wrap=True)
    verdict = f"Stuck side: {diagnosis.side}: {diagnosis.reason}."
    stdout.print(printable(verdict), style="bold red", soft_wrap=True)


def _print_figures(run: "RunSummary") -> None:
    from sgl_disagg_ext.tools.loadtest.figures import figures_of

    measured = [step for step in run.steps if step.counts.done]
    for start in range(0, len(measured), _STEPS_PER_TABLE):
        steps = measured[start : start + _STEPS_PER_TABLE]
        rows = [(figure.label, *map(figure.text, steps)) for figure in figures_of(steps)]
        print_table(run.label, ("", *(step.name for step in steps)), rows)


def _print_comparison(runs: "list[Run]") -> None:
    from sgl_disagg_ext.tools.loadtest.comparison import compare_runs, differing_settings

    for level in compare_runs(runs):
        print_table(
            level.name,
            ("", *(run.header.label for run in runs), "Change"),
            [(row.figure.label, *row.cells, f"{row.change} {row.verdict}") for row in level.rows],
        )
        if level.note:
            stdout.print(f"{level.note}\n", soft_wrap=True)
    if differing := differing_settings(runs):
        stdout.print(f"The runs had different settings: {', '.join(differing)}.\n", soft_wrap=True)


def _print_slowest(run: "RunSummary") -> None:
    """The phases go down and the ids have their own table, so that both fit in 80 columns."""
    from sgl_disagg_ext.tools.loadtest.slowest_table import slowest_table

    modes = [server.disaggregation_mode for server in run.servers]
    several_pairs = modes.count("prefill") * modes.count("decode") > 1
    said: set[str] = set()
    for step in run.steps:
        table = slowest_table(step.slowest)
        if not table.rows:
            continue
        print_table(
            f"Slowest requests of {run.label} at {step.name} (ms)",
            ("Request", *(row.request for row in table.rows)),
            zip(("TTFT", *table.phases.values()), *(row.times for row in table.rows), strict=True),
        )
        ids = [(row.index, row.prompt_tokens, row.rid, row.room) for row in table.rows]
        print_table("", ("Request", "Tokens", "rid", "Room"), ids)
        if several_pairs and table.has_pairs:
            pairs = [(row.index, row.pair) for row in table.rows]
            print_table("", ("Request", "Prefill → decode"), pairs)
        for note in table.notes:
            if note not in said:
                stdout.print(note, end="\n\n")
        said.update(table.notes)


def _print_accounts(run: "RunSummary") -> None:
    names = ["planned", "done", "failed", "timed_out", "unsent"]
    if run.counts.unrecorded:
        names.append("unrecorded")
    print_table(
        f"Every request of {run.label}",
        ("Step", "Ending", *(name.replace("_", " ").capitalize() for name in names)),
        [
            (step.name, step.ending.replace("_", " "), *(getattr(step.counts, n) for n in names))
            for step in run.steps
        ],
    )
    for step in run.steps:
        print_causes(f"Not done at {step.name}", step.causes)
        if step.diagnosis:
            print_diagnosis(step.diagnosis)
