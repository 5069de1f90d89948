"""`sgl-disagg check`."""

import os
from typing import Annotated

import typer

from sgl_disagg_ext.cli.output import JsonFlag, print_json, printable, stdout
from sgl_disagg_ext.tools.check.verdict import judge


def check(
    line: Annotated[
        list[str],
        typer.Argument(help="After --, one server's variables and flags, as in its launch script."),
    ],
    json: JsonFlag = False,
) -> None:
    """Say whether a server would start on this backend. Needs no GPU, weights or SGLang.

    Exits with 1 if anything is refused.
    """
    verdict = judge(line, os.environ)
    if json:
        print_json(verdict)
    else:
        lines = [f"Refused: {each.problem}.\n  {each.remedy}" for each in verdict.refusals]
        lines += [f"Note: {note}" for note in verdict.notes]
        lines += [] if verdict.refusals else ["Accepted."]
        stdout.print(printable("\n".join(lines)), soft_wrap=True)
    if verdict.refusals:
        raise typer.Exit(1)
