"""`python -m bench.against_release`: `make bench`'s cases, on this tree and on a commit."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from bench.command import run
from bench.rig.driver import REPOSITORY, Rig, Servers
from bench.rig.shapes import Request
from bench.transfer.cells import CHECKSUM, DEFAULT, OURS, Series, matching
from bench.transfer.measure import Timing
from bench.transfer.report import MIB, ratio
from sgl_disagg_ext.cli.output import print_table, stderr
from sgl_disagg_ext.errors import DisaggError

_OVER_TCP = {"SGL_DISAGG_TRANSPORT": "tcp"}


def main(
    commit: Annotated[str, typer.Option(help="What to compare this tree with.")] = "HEAD",
    only: Annotated[str, typer.Option(help="Only cases with all these words in their name.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 9,
) -> None:
    """Alternate two versions of the backend over TCP, so that both see the same noise."""
    cases = matching(DEFAULT, only)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="bench-ranks-", delete=False))
        stderr.print(f"Importing SGLang twice. The ranks log to {log.name}")
        checkouts = REPOSITORY, _export(commit, folder)
        rigs = [stack.enter_context(Rig(log, env=_OVER_TCP, checkout=each)) for each in checkouts]
        rows = [row for case in cases for row in _compare(rigs, case, rounds)]
    print_table(
        "TCP on host memory, in MiB/s: median ± half the interquartile range",
        ["Case", "Tokens", "Today", commit, f"÷ {commit}", "Checksums on ÷ off", f"At {commit}"],
        rows,
    )


def _export(commit: str, folder: Path) -> Path:
    """The commit's ranks run its own rig, which knows its module names."""
    command = ["git", "archive", "--end-of-options", commit, "bench", "sgl_disagg_ext"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        raise DisaggError(
            f"Commit {commit} is not in this checkout ({archive.stderr.decode().strip()})",
            fix="Use a full clone, or run: git fetch --unshallow",
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def _compare(rigs: Sequence[Rig], case: Series, rounds: int) -> Iterator[list[object]]:
    stderr.print(case.name)
    sizes = (case.prefill_tp, case.decode_tp), (case.page_size,) * 2, max(case.tokens)
    with ExitStack() as stack:
        versions = [stack.enter_context(Servers(rig, case.shape, *sizes)) for rig in rigs]
        turns = [(servers, contender) for contender in (OURS, CHECKSUM) for servers in versions]
        for servers, contender in turns:
            servers.start(contender)
        for tokens in case.tokens:
            request = Request(tokens=tokens, shuffled=case.shuffled)
            (needed,) = {servers.assign(request) for servers in versions}
            timings = [Timing(tokens, needed, []) for _ in turns]
            for number in range(rounds + 1):
                for turn in range(number, number + len(turns)):
                    servers, contender = turns[turn % len(turns)]
                    seconds = servers.transfer(contender.name).seconds
                    if wrong := servers.wrong_buffers():
                        raise DisaggError(f"{contender.name} left wrong bytes in {wrong[0]}.")
                    # The first round only warms up.
                    timings[turn % len(turns)].seconds += [seconds] if number else []
            today, then, today_checked, then_checked = timings
            yield [
                *(case.name, tokens),
                *(f"{each.speed / MIB:,.0f} ±{each.spread:.0%}" for each in (today, then)),
                *(ratio(today.speed / then.speed), ratio(today_checked.speed / today.speed)),
                ratio(then_checked.speed / then.speed),
            ]


if __name__ == "__main__":
    run(main)
