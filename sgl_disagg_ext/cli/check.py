"""`sgl-disagg check`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from sgl_disagg_ext.cli.output import JsonFlag, print_json, printable, stdout
from sgl_disagg_ext.errors import DisaggError

if TYPE_CHECKING:
    from sgl_disagg_ext.tools.check.verdict import Verdict

_EXIT_CODES = {"accepted": 0, "refused": 1, "could not tell": 2}
_MAX_SERVERS_SHOWN = 4


def check(
    line: Annotated[
        list[str],
        typer.Argument(
            metavar="DEPLOYMENT...",
            help="Shell scripts, manifests or recipes, or - for standard input. Or, after --, "
            "each server's launch line with -- between them.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(help="A config.json, folder or name to use in place of the servers' model."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say whether a deployment would start on this backend. Needs no GPU, weights or SGLang.

    Exits with 0 if it is accepted, 1 if it is refused, and 2 if check could not tell.
    """
    from sgl_disagg_ext.tools.check.verdict import judge, without_verdict

    try:
        verdict = judge(line, os.environ, model)
    except DisaggError as error:
        verdict = without_verdict(error)
    if json:
        print_json(verdict)
    else:
        stdout.print(printable("\n".join(_lines(verdict))), soft_wrap=True)
    raise typer.Exit(_EXIT_CODES[verdict.verdict])


def _lines(verdict: "Verdict") -> Iterator[str]:
    kinds = {
        "Refused": verdict.refusals,
        "Not known" if verdict.servers else "Error": verdict.doubts,
        "Change": verdict.changes,
        "Hazard": verdict.hazards,
    }
    for kind, findings in kinds.items():
        for finding in findings:
            yield f"{kind}: {finding.problem}."
            if finding.remedy:
                yield f"  {finding.remedy}"
            if finding.servers and verdict.servers != ["server"]:
                yield f"  On {_listed(finding.servers)}."
    yield from (f"Note: {note}" for note in verdict.notes)
    if verdict.verdict == "could not tell" and verdict.servers:
        yield "Could not tell. Nothing that check could judge is refused."
    elif verdict.verdict == "accepted" and verdict.changes:
        yield "Accepted, once it is changed to load this backend."
    else:
        yield f"{verdict.verdict.capitalize()}."


def _listed(servers: list[str]) -> str:
    more = len(servers) - _MAX_SERVERS_SHOWN
    return ", ".join(servers[:_MAX_SERVERS_SHOWN]) + (f" and {more} more" if more > 0 else "")
