"""Runs a benchmark's `main` as a command."""

import sys
from collections.abc import Callable

import typer

from sgl_disagg_ext.cli.output import print_error, stdout
from sgl_disagg_ext.errors import DisaggError


def run(main: Callable[..., None]) -> None:
    if not stdout.is_terminal:
        stdout.width = 130
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    try:
        app()
    except DisaggError as error:
        print_error(str(error))
        sys.exit(1)
