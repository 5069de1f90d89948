"""Times the contenders in turn, and checks the bytes after every transfer."""

import statistics
from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct

from bench.rig.driver import Contender, Outcome, Rig, Servers, call
from bench.rig.shapes import Request
from bench.transfer.cells import CHECKSUM, MAPPED, OURS, Series
from bench.transfer.plain import PlainWrites
from sgl_disagg_ext.errors import DisaggError

_TRIALS = 3
_TRIAL_TOKENS = 32
# The rank's commands for the two limits.
_PLAIN_WRITE, _PLAIN_COPY = "write_raw", "copy_raw"


class Timing(Struct):
    tokens: int
    bytes: int
    seconds: list[float]
    scheduler_seconds: list[float] = []

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def speed(self) -> float:
        return self.bytes / self.median

    @property
    def spread(self) -> float:
        """Half the interquartile range, over the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds)
        return (high - low) / 2 / self.median


class BusyLoop(Struct):
    """For one request's bytes: the seconds of counting that decode's main thread lost."""

    seconds_lost: list[float]
    transfer_seconds: list[float]


class Cell(Struct):
    series: str
    tokens: int
    ours: Timing
    checksum: Timing
    built_in: Timing
    limit: Timing
    built_in_setting: str
    wire_over_needed: float
    staging_bytes: int
    busy_loop: dict[str, BusyLoop] = {}
    # Only in host memory on one machine: the mapped wire, and one copy into the peer's memory.
    mapped: Timing | None = None
    copy: Timing | None = None


def measure(rig: Rig, series: Series, rounds: int, on_round: Callable[[], None]) -> list[Cell]:
    tp_sizes, page_sizes = (series.prefill_tp, series.decode_tp), (series.page_size,) * 2
    with Servers(rig, series.shape, tp_sizes, page_sizes, max(series.tokens)) as servers:
        can_map = rig.device == "cpu" and len(set(rig.hosts.values())) == 1
        return _Run(servers, series, can_map).cells(rounds, on_round)


class _Run:
    def __init__(self, servers: Servers, series: Series, can_map: bool) -> None:
        self._servers, self._series = servers, series
        self._tokens = self._needed = 0
        self._timings: dict[tuple[str, int], Timing] = {}
        for contender in (OURS, CHECKSUM, *series.built_in_settings()):
            servers.start(contender)
        self._plain = PlainWrites(servers)
        self._mapped: list[Contender | str] = [MAPPED, _PLAIN_COPY] if can_map else []
        if can_map:
            servers.start(MAPPED)
            self._plain.map_peers()

    def cells(self, rounds: int, on_round: Callable[[], None]) -> list[Cell]:
        series, servers = self._series, self._servers
        built_in = {tokens: self._best_built_in(tokens) for tokens in series.tokens[:1]}
        for tokens in series.tokens[1:]:
            capped = series.built_in_cap
            built_in[tokens] = built_in[series.tokens[0]] if capped else self._best_built_in(tokens)
        turns: dict[int, list[Contender | str]] = defaultdict(list)
        for tokens in series.tokens:
            turns[tokens] += [OURS, CHECKSUM, _PLAIN_WRITE, *self._mapped]
            if built_in[tokens] not in (rivals := turns[series.built_in_tokens(tokens)]):
                rivals.append(built_in[tokens])
        wire = {tokens: self._warm_up(tokens) for tokens in series.tokens}
        for number in range(rounds):
            for tokens, contenders in turns.items():
                self._assign(tokens)
                first = number % len(contenders)
                for contender in contenders[first:] + contenders[:first]:
                    self._record(contender)
            on_round()
        cells = [
            Cell(
                series.name,
                tokens,
                self._timings[OURS.name, tokens],
                self._timings[CHECKSUM.name, tokens],
                self._timings[built_in[tokens].name, series.built_in_tokens(tokens)],
                self._timings[_PLAIN_WRITE, tokens],
                built_in[tokens].name,
                wire[tokens],
                max(call(servers.ranks, "staging_bytes", name=OURS.name)),
                mapped=self._timings.get((MAPPED.name, tokens)),
                copy=self._timings.get((_PLAIN_COPY, tokens)),
            )
            for tokens in series.tokens
        ]
        if series.busy_loop:
            cells[-1].busy_loop = self._busy_loop(cells[-1], built_in[series.tokens[-1]], rounds)
        return cells

    def _assign(self, tokens: int) -> None:
        if tokens != self._tokens:
            request = Request(tokens=tokens, shuffled=self._series.shuffled)
            self._tokens, self._needed = tokens, self._servers.assign(request)

    def _transfer(self, contender: Contender, busy: bool = False) -> Outcome:
        outcome = self._servers.transfer(contender.name, busy)
        if wrong := self._servers.wrong_buffers():
            raise DisaggError(f"{contender.name} left wrong bytes in {', '.join(wrong[:3])}.")
        return outcome

    def _best_built_in(self, tokens: int) -> Contender:
        self._assign(_TRIAL_TOKENS if self._series.built_in_cap else min(tokens, 2048))
        settings = self._series.built_in_settings()
        trials = [[self._transfer(each).seconds for each in settings] for _ in range(_TRIALS)]
        best = [min(times) for times in zip(*trials, strict=True)]
        return settings[best.index(min(best))]

    def _warm_up(self, tokens: int) -> float:
        """Returns the bytes that prefill handed to Mooncake, over those that decode needs."""
        self._assign(tokens)
        before = sum(call(self._servers.prefill, "bytes_counted", name=OURS.name))
        self._transfer(OURS)
        after = sum(call(self._servers.prefill, "bytes_counted", name=OURS.name))
        if tokens == self._series.tokens[0]:
            self._transfer(CHECKSUM)
            self._plain.time(self._needed)
        if self._mapped:
            # The first touch of each mapped page is a page fault.
            self._transfer(MAPPED)
            self._plain.time(self._needed, command=_PLAIN_COPY)
        return float((after - before) / self._needed)

    def _record(self, contender: Contender | str) -> None:
        key = (contender if isinstance(contender, str) else contender.name, self._tokens)
        timing = self._timings.setdefault(key, Timing(self._tokens, self._needed, []))
        if isinstance(contender, str):
            timing.seconds.append(self._plain.time(self._needed, command=contender))
        else:
            outcome = self._transfer(contender)
            timing.seconds.append(outcome.seconds)
            timing.scheduler_seconds.append(outcome.scheduler_seconds)

    def _busy_loop(self, cell: Cell, built_in: Contender, rounds: int) -> dict[str, BusyLoop]:
        contenders = {"ours": OURS, "built-in": built_in} | (
            {"mapped": MAPPED} if self._mapped else {}
        )
        results = {name: BusyLoop([], []) for name in contenders}
        self._assign(cell.tokens)
        for _ in range(rounds):
            for result, contender in zip(results.values(), contenders.values(), strict=True):
                outcome = self._transfer(contender, busy=True)
                result.seconds_lost.append(outcome.seconds_lost)
                result.transfer_seconds.append(outcome.seconds)
        return results
