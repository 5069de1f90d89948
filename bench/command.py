"""Runs a benchmark's `main` as a command."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import typer

from sgl_disagg_ext.cli.output import print_error, stdout
from sgl_disagg_ext.errors import DisaggError


def check_writable(*outputs: Path | None) -> None:
    """Before a long run, not after it."""
    for output in filter(None, outputs):
        if output.is_dir() or not os.access(output.parent, os.W_OK):
            raise DisaggError(f"Cannot write {output}.")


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
