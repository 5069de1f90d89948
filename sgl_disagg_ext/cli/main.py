"""Assembles the subcommands. None of them may import torch or SGLang at module level."""

import io
import sys
from typing import Annotated

import typer

from sgl_disagg_ext import __version__
from sgl_disagg_ext.cli.bootstrap import bootstrap
from sgl_disagg_ext.cli.check import check
from sgl_disagg_ext.cli.doctor import doctor
from sgl_disagg_ext.cli.drain import drain
from sgl_disagg_ext.cli.loadtest import loadtest
from sgl_disagg_ext.cli.output import print_error
from sgl_disagg_ext.cli.plan import plan
from sgl_disagg_ext.cli.report import report
from sgl_disagg_ext.cli.status import status
from sgl_disagg_ext.cli.up import up
from sgl_disagg_ext.cli.verify import verify
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.launch.hidden_flags import hide_own_secrets

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Plan, run, check and load-test SGLang servers that use the mooncake_ext backend."""


for command in (check, plan, doctor, up, bootstrap, status, drain, verify, loadtest, report):
    app.command()(command)


def main() -> None:
    hide_own_secrets()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except DisaggError as error:
        print_error(str(error))
        sys.exit(1)
