"""How every command prints: results on stdout, progress and errors on stderr."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sgl_disagg_ext.tools.json_text import encode_json

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

# Markup is off so that brackets in a user's text stay text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(value: object) -> str:
    """`value` as text, with terminal control characters spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    stdout.print(table)


def print_json(value: object) -> None:
    """In ASCII, so that it is valid in every locale."""
    print(json.dumps(json.loads(encode_json(value)), indent=2))


def print_error(message: str) -> None:
    stderr.print(Text.assemble(("Error: ", "bold red"), printable(message)), soft_wrap=True)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
