"""`python -m bench.transfer`, which `make bench` runs."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
from rich.progress import Progress

from bench.command import check_writable, run
from bench.rig.driver import Rig
from bench.transfer import cells as plan
from bench.transfer.chart import draw
from bench.transfer.measure import Cell, measure
from bench.transfer.report import print_report
from sgl_disagg_ext.cli.output import stderr

FORMAT_VERSION = 1


def main(
    grid: Annotated[bool, typer.Option("--grid", help="The whole grid. Takes hours.")] = False,
    only: Annotated[str, typer.Option(help="Only cases with all these words in their name.")] = "",
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=1 << 17, help="Request sizes to use instead.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    json: Annotated[Path | None, typer.Option(help="Write every timing here.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw an SVG chart here.")] = None,
    prefill_host: Annotated[str, typer.Option(help="This machine's address.")] = "127.0.0.1",
    decode_host: Annotated[str | None, typer.Option(help="Another machine's address.")] = None,
    device: Literal["cpu", "cuda"] = "cpu",
    protocol: Literal["tcp", "rdma"] = "tcp",
    ib_device: Annotated[str | None, typer.Option(help="As --disaggregation-ib-device.")] = None,
) -> None:
    """Time our two wires, SGLang's built-in backend and one plain write of the same bytes.

    Example: python -m bench.transfer --only "dense P1→D4" --json results.json
    """
    chosen = plan.matching(
        plan.GRID if grid else plan.DEFAULT + plan.DEPLOYED + plan.RARER_LAYOUTS, only
    )
    if tokens:
        chosen = [dataclasses.replace(each, tokens=tuple(sorted({*tokens}))) for each in chosen]
    check_writable(json, chart)
    env = {"MOONCAKE_PROTOCOL": protocol} | ({"MC_FORCE_TCP": "1"} if protocol == "tcp" else {})
    setting = f"{protocol.upper()} on {'host' if device == 'cpu' else 'GPU'} memory"
    results: list[Cell] = []

    def invite(command: str) -> None:
        stderr.print(f"In a checkout on {decode_host}, run:\n{command}", soft_wrap=True)

    with tempfile.NamedTemporaryFile(prefix="bench-ranks-", suffix=".log", delete=False) as log:
        stderr.print(f"Importing SGLang. The ranks log to {log.name}")
        hosts = prefill_host, decode_host or prefill_host
        with (
            Rig(log, *hosts, device, ib_device, env, invite) as rig,
            Progress(console=stderr) as bar,
        ):
            task = bar.add_task("", total=rounds * len(chosen))
            for series in chosen:
                bar.update(task, description=series.name)
                results += measure(rig, series, rounds, lambda: bar.advance(task))
                if json:
                    saved = {"format": FORMAT_VERSION, "setting": setting, "cells": results}
                    json.write_bytes(msgspec.json.encode(saved))
    print_report(results)
    if chart:
        rarer = {series.name for series in plan.RARER_LAYOUTS}
        shown = [cell for cell in results if cell.series not in rarer] or results
        chart.write_text(draw(shown, setting), encoding="utf-8")


if __name__ == "__main__":
    run(main)
