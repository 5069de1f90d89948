"""The tables."""

import statistics
from collections.abc import Sequence

from bench.transfer.measure import Cell, Timing
from sgl_disagg_ext.cli.output import format_bytes, print_table, stdout

MIB = 1 << 20


def ratio(value: float) -> str:
    return f"{value:.0f}×" if value >= 10 else f"{value:.2f}×"


def print_report(cells: Sequence[Cell]) -> None:
    print_table(
        "Throughput in MiB/s: median ± half the interquartile range",
        ["Case", "Tokens", "Ours", "Built-in", "Limit", "÷ built-in", "÷ limit"],
        (
            [
                *(cell.series, cell.tokens, _speed(cell.ours)),
                _speed(cell.built_in) + ("" if cell.built_in.tokens == cell.tokens else " *"),
                _speed(cell.limit),
                *(ratio(cell.ours.speed / other.speed) for other in (cell.built_in, cell.limit)),
            ]
            for cell in cells
        ),
    )
    stdout.print(
        "* Timed on a shorter request: 512 tokens when it slices heads, otherwise 2,048.\n"
    )
    if mapped := [(cell, cell.mapped, cell.copy) for cell in cells if cell.mapped and cell.copy]:
        print_table(
            "The mapped wire, in MiB/s",
            ["Case", "Tokens", "Mapped", "One plain copy", "÷ built-in", "÷ copy"],
            (
                [
                    *(cell.series, cell.tokens, _speed(ours), _speed(copy)),
                    *(ratio(ours.speed / other.speed) for other in (cell.built_in, copy)),
                ]
                for cell, ours, copy in mapped
            ),
        )
    print_table(
        "Costs. Scheduler time is prefill's plus decode's",
        [
            "Case",
            "Tokens",
            "Checksums on ÷ off",
            "Wire ÷ needed",
            "Scheduler µs",
            "Built-in's",
            "Staging",
        ],
        (
            [
                *(cell.series, cell.tokens, ratio(cell.checksum.speed / cell.ours.speed)),
                f"{cell.wire_over_needed:.3f}",
                *(_microseconds(timing) for timing in (cell.ours, cell.built_in)),
                format_bytes(cell.staging_bytes),
            ]
            for cell in cells
        ),
    )
    if busy := [(cell, name, loop) for cell in cells for name, loop in cell.busy_loop.items()]:
        print_table(
            "A busy Python loop on decode's main thread, during one request",
            ["Case", "Tokens", "Backend", "Loop time lost, ms", "Transfer, ms"],
            (
                [
                    *(cell.series, cell.tokens, name),
                    f"{statistics.median(loop.seconds_lost) * 1e3:.1f}",
                    f"{statistics.median(loop.transfer_seconds) * 1e3:.1f}",
                ]
                for cell, name, loop in busy
            ),
        )
    for short in cells:
        for long in cells:
            if long.series == short.series and long.tokens == 10 * short.tokens:
                growth = long.ours.median / short.ours.median
                stdout.print(f"{long.series}: ten times the tokens take {growth:.1f}× the time.")


def _speed(timing: Timing) -> str:
    digits = 1 if timing.speed < 100 * MIB else 0
    return f"{timing.speed / MIB:,.{digits}f} ±{timing.spread:.0%}"


def _microseconds(timing: Timing) -> str:
    return f"{statistics.median(timing.scheduler_seconds) * 1e6:.0f}"
