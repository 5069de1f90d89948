"""The tables."""

from collections.abc import Sequence

from bench.floors.measure import BUILT_IN, PACKED, Result
from bench.floors.verdicts import Verdict
from bench.transfer.cells import MAPPED
from bench.transfer.report import ratio
from sgl_disagg_ext.cli.output import print_table, stdout
from sgl_disagg_ext.errors import DisaggError


def print_times(setting: str, results: Sequence[Result]) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.samples))
    print_table(
        f"{setting}: median ms, with decode idle / busy",
        ["Case", "Tokens", *(name.capitalize() for name in names)],
        ([r.series, r.tokens, *(_times(r, name) for name in names)] for r in results),
    )
    stdout.print("* Timed on a shorter request, and scaled by bytes.\n")
    print_table(
        f"{setting}: what a request costs the schedulers, ours / built-in / packed / mapped",
        ["Case", "Tokens", "Scheduler µs", "Busy loop's lost ms", "Without its polls"],
        (
            [
                *(result.series, result.tokens, _each(result, "scheduler_seconds", 1e6, 0)),
                *(_each(result, "seconds_lost", 1e3, 2), _each(result, "seconds_stopped", 1e3, 2)),
            ]
            for result in results
            if result.ours.seconds_lost
        ),
    )


def print_verdicts(setting: str, verdicts: Sequence[Verdict]) -> None:
    print_table(
        f"{setting}: floors",
        ["Measure", "Case", "Tokens", "Ratio", "Floor", ""],
        (
            [
                v.measure,
                v.case,
                v.tokens or "",
                ratio(v.value),
                v.floor,
                "met" if v.met else "MISSED",
            ]
            for v in sorted(verdicts, key=lambda verdict: verdict.measure)
        ),
    )


def require_floors(verdicts: Sequence[Verdict]) -> None:
    if missed := sum(not verdict.met for verdict in verdicts):
        raise DisaggError(f"{missed} of {len(verdicts)} floors are missed.")


def _times(result: Result, name: str) -> str:
    if (samples := result.samples.get(name)) is None:
        return ""
    times = (result.ours.bytes / samples.speed(condition) for condition in ("idle", "busy"))
    shorter = " *" if samples.bytes != result.ours.bytes else ""
    return " / ".join(f"{seconds * 1e3:,.2f}" for seconds in times) + shorter


def _each(result: Result, name: str, scale: float, digits: int) -> str:
    sides = (
        result.ours,
        result.samples.get(BUILT_IN),
        *map(result.samples.get, (PACKED.name, MAPPED.name)),
    )
    return " / ".join(f"{side.median(name) * scale:.{digits}f}" for side in sides if side)
