"""Progress of a run: a bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from sgl_disagg_ext.tools.workload.diagnosis import Tally

_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def show_progress(console: Console, title: str, total: int) -> Iterator[Callable[[Tally], None]]:
    if console.is_terminal:
        columns = (title, BarColumn(), TextColumn("{task.description}"))
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("", total=total)
            yield lambda tally: bar.update(task, completed=tally.finished, description=str(tally))
        return

    console.print(f"{title}: {total} to send", soft_wrap=True)
    logged = time.monotonic()

    def log(tally: Tally) -> None:
        nonlocal logged
        if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            console.print(f"{title}: {tally}", soft_wrap=True)

    yield log
