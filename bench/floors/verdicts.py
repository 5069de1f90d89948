"""Holds results against the floors."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from bench.floors.cases import LONG, SHORT
from bench.floors.measure import BUILT_IN, STAGED, Result
from bench.rig import deployed
from bench.transfer.cells import MAPPED

CONDITIONS = ("idle", "busy")
MOST_STAGING_BYTES = 1 << 30

_OF_THE_WIRE = {"idle": 0.8, "busy": 0.5}
_ORDINARY_PAGE = 64


class Verdict(Struct):
    """Every measure is a ratio that is better when it is larger."""

    measure: str
    case: str
    tokens: int | None
    value: float
    floor: float

    @property
    def met(self) -> bool:
        return self.value >= self.floor


def judge(results: Sequence[Result], wire_bytes_per_second: float | None = None) -> list[Verdict]:
    """With a rate, the speeds of long requests are also held against that wire's."""
    return [
        Verdict(measure, result.series, result.tokens, value, floor)
        for result in results
        for measure, value, floor in _measures(result, results, wire_bytes_per_second)
    ]


def judge_staging(size: int) -> Verdict:
    return Verdict("1 GiB ÷ staging", "default settings", None, MOST_STAGING_BYTES / size, 1)


def _measures(
    result: Result, results: Sequence[Result], wire: float | None
) -> Iterator[tuple[str, float, float]]:
    ours, rivals = result.ours, result.samples
    if result.shape in deployed.NAMES:
        yield from _of_a_deployed_model(result)
    elif result.prefill_tp != result.decode_tp:
        yield from _against_equal_tp(result, results)
    elif result.page_size == _ORDINARY_PAGE:
        theirs, floor = rivals[BUILT_IN], 0.9 if result.tokens == SHORT else 1.0
        for condition in CONDITIONS:
            yield f"÷ built-in, {condition}", ours.speed(condition) / theirs.speed(condition), floor
        if result.tokens != SHORT:
            yield from _costs_to_the_scheduler(result)
    else:
        yield "÷ built-in, idle", ours.speed("idle") / rivals[BUILT_IN].speed("idle"), 10
    if STAGED in rivals:
        yield f"÷ {STAGED}, idle", ours.speed("idle") / rivals[STAGED].speed("idle"), 1
    if wire is not None and result.tokens == LONG:
        adapters = min(result.prefill_tp, result.decode_tp)
        for condition, floor in _OF_THE_WIRE.items():
            yield f"÷ wire, {condition}", ours.speed(condition) / (wire * adapters), floor


def _of_a_deployed_model(result: Result) -> Iterator[tuple[str, float, float]]:
    theirs, mapped = result.samples[BUILT_IN], result.samples.get(MAPPED.name)
    floor = 5 if result.shuffled and result.tokens == deployed.LONG_PROMPT else 1.2
    for condition in CONDITIONS:
        rival = theirs.speed(condition)
        yield f"Mooncake ÷ built-in, {condition}", result.ours.speed(condition) / rival, 0.95
        if mapped is not None:
            yield f"mapped ÷ built-in, {condition}", mapped.speed(condition) / rival, floor
    if mapped is not None:
        lost = theirs.median("seconds_lost") / mapped.median("seconds_lost")
        yield "built-in's loop time lost ÷ mapped", lost, 1


def _against_equal_tp(
    result: Result, results: Sequence[Result]
) -> Iterator[tuple[str, float, float]]:
    wanted = result.shape, 1, 1, _ORDINARY_PAGE, result.tokens
    for other in results:
        if (
            other.shape,
            other.prefill_tp,
            other.decode_tp,
            other.page_size,
            other.tokens,
        ) == wanted:
            equal_tp = other.samples[BUILT_IN].speed("idle")
            yield "÷ built-in at equal TP, idle", result.ours.speed("idle") / equal_tp, 1


def _costs_to_the_scheduler(result: Result) -> Iterator[tuple[str, float, float]]:
    ours, theirs = result.ours, result.samples[BUILT_IN]
    for title, name in (
        ("scheduler time", "scheduler_seconds"),
        ("loop time lost", "seconds_lost"),
    ):
        yield f"built-in's {title} ÷ ours", theirs.median(name) / ours.median(name), 1
