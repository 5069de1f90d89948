"""Shows timed links as a matrix of prefill servers by decode servers."""

from collections import defaultdict

from rich.text import Text

from sgl_disagg_ext.cli.output import format_bytes, print_table, stdout
from sgl_disagg_ext.tools.doctor.links import Link

_CELL_WIDTH = 30


def print_matrix(links: list[Link]) -> None:
    cells: defaultdict[tuple[str, str | None], list[Link]] = defaultdict(list)
    for link in links:
        cells[link.prefill, link.decode].append(link)
    prefills = list(dict.fromkeys(link.prefill for link in links))
    decodes = sorted({link.decode for link in links if link.decode})
    at_once = max(1, stdout.width // _CELL_WIDTH - 1)
    for first in range(0, len(decodes), at_once):
        shown = decodes[first : first + at_once]
        rows = ([row, *(_cell(cells[row, column]) for column in shown)] for row in prefills)
        print_table("The slowest link of each pair", ["Prefill \\ decode", *shown], rows)
    if marked := [link for link in links if link.slow or link.error]:
        rows = ([str(link), link.error or _figures(link)] for link in marked)
        print_table("Links that stand out", ["From rank to rank", "Found"], rows)


def _cell(links: list[Link]) -> Text:
    if not links:
        return Text("no link", "dim")
    worst = min(links, key=lambda link: (not link.error, not link.slow, link.bytes_per_second or 0))
    if worst.error:
        return Text("FAILED", "bold red")
    return Text(f"{_figures(worst)} SLOW", "bold yellow") if worst.slow else Text(_figures(worst))


def _figures(link: Link) -> str:
    speed, latency = link.bytes_per_second or 0, link.latency_seconds or 0
    return f"{format_bytes(speed)}/s, {latency * 1000:.2f} ms"
