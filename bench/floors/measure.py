"""Times the contenders in turn, with decode's main thread idle and with it busy in Python."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from bench.rig.driver import Contender, Outcome, Rig, Servers
from bench.rig.shapes import Request
from bench.transfer.cells import OURS, Series
from bench.transfer.plain import PlainWrites

BUILT_IN, STAGED, ONE_WRITE = "built-in", "built-in with staging", "one write"
PACKED = Contender("ours, packed", env={"SGL_DISAGG_PATH": "packed"})

_TRIALS = 3

# Runs one transfer, given a contender's name and whether decode is busy, and checks it.
Transfer = Callable[[Servers, str, bool], Outcome]


class Samples(Struct):
    """One contender's rounds. Each list has an entry for each round, or none."""

    bytes: int
    idle: list[float] = []
    busy: list[float] = []
    scheduler_seconds: list[float] = []
    # Only where decode is one rank: the time that its busy loop lost, and that without its polls.
    seconds_lost: list[float] = []
    seconds_stopped: list[float] = []

    def median(self, name: str) -> float:
        return float(statistics.median(getattr(self, name)))

    def speed(self, condition: str) -> float:
        return self.bytes / self.median(condition)


class Result(Struct):
    series: str
    shape: str
    prefill_tp: int
    decode_tp: int
    page_size: int
    tokens: int
    samples: dict[str, Samples]
    shuffled: bool = True
    # For each rival, the fastest of its settings, which is the one that was timed.
    settings: dict[str, str] = {}

    @property
    def ours(self) -> Samples:
        return self.samples[OURS.name]


def measure(
    rig: Rig,
    series: Series,
    rivals: Mapping[str, Sequence[Contender]],
    rounds: int,
    transfer: Transfer,
    env: Mapping[str, str],
) -> list[Result]:
    """Each rival runs with whichever of its settings wins a short trial."""
    if series.prefill_tp == series.decode_tp and series.page_size > 1:
        # Here we may choose the direct path, so show what the other one would give and cost.
        rivals = {**rivals, PACKED.name: [PACKED]}
    tp_sizes, page_sizes = (series.prefill_tp, series.decode_tp), (series.page_size,) * 2
    with Servers(rig, series.shape, tp_sizes, page_sizes, max(series.tokens), env) as servers:
        for contender in (OURS, *(each for settings in rivals.values() for each in settings)):
            servers.start(contender)
        run = _Run(servers, series, transfer)
        results, chosen = [], {}
        for tokens in series.tokens:
            # A capped request is the same at every size, and can take minutes.
            if not (chosen and series.built_in_cap):
                chosen = {name: run.fastest(name, each, tokens) for name, each in rivals.items()}
            results.append(run.result(tokens, {OURS.name: OURS} | chosen, rounds))
        return results


class _Run:
    def __init__(self, servers: Servers, series: Series, transfer: Transfer) -> None:
        self._servers, self._series, self._transfer = servers, series, transfer
        self._plain = PlainWrites(servers)
        self._tokens = 0

    def fastest(self, name: str, settings: Sequence[Contender], tokens: int) -> Contender:
        def best_time(contender: Contender) -> float:
            times = (self._transfer(self._servers, contender.name, False) for _ in range(_TRIALS))
            return min(outcome.seconds for outcome in times)

        self._assign(name, tokens)
        return settings[0] if len(settings) == 1 else min(settings, key=best_time)

    def result(self, tokens: int, contenders: dict[str, Contender], rounds: int) -> Result:
        series, names = self._series, [*contenders, ONE_WRITE]
        # The first round only warms up.
        for number in range(rounds + 1):
            if number <= 1:
                samples = {name: Samples(self._assign(name, tokens)) for name in names}
            for name in names[number % len(names) :] + names[: number % len(names)]:
                needed = self._assign(name, tokens)
                if name == ONE_WRITE:
                    samples[name].idle.append(self._plain.time(needed))
                    samples[name].busy.append(self._plain.time(needed, busy=True))
                else:
                    self._record(contenders[name], samples[name])
        sizes = series.prefill_tp, series.decode_tp, series.page_size, tokens
        settings = {name: contender.name for name, contender in contenders.items()}
        return Result(series.name, series.shape.name, *sizes, samples, series.shuffled, settings)

    def _assign(self, name: str, tokens: int) -> int:
        """Returns the bytes that decode needs. Some requests take the built-in backend minutes."""
        tokens = self._series.built_in_tokens(tokens) if name == BUILT_IN else tokens
        if tokens != self._tokens:
            self._tokens = tokens
            self._servers.assign(Request(tokens=tokens, shuffled=self._series.shuffled))
        return self._servers.needed

    def _record(self, contender: Contender, samples: Samples) -> None:
        servers = self._servers
        idle = self._transfer(servers, contender.name, False)
        samples.idle.append(idle.seconds)
        samples.scheduler_seconds.append(idle.scheduler_seconds)
        busy = self._transfer(servers, contender.name, True)
        samples.busy.append(busy.seconds)
        if len(servers.decode) == 1:
            samples.seconds_lost.append(busy.seconds_lost)
            samples.seconds_stopped.append(busy.stopped_seconds)
