"""Has each prefill rank time its links to decode ranks, and finds the links that stand out."""

import statistics
import time
from collections.abc import Callable, Iterator

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.topology import RankRecord, Topology
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, skipped, warned
from sgl_disagg_ext.transfer.control.dialing import M, ask

NAME, PULLS = "Links", "Pulls"
# A link is slow if it has less than this share of the median speed, or far more latency.
_SLOW_SHARE = 1 / 3
_LATENCY_FACTOR, _LATENCY_FLOOR_SECONDS = 10, 0.005
_LINKS_NAMED = 4
# A link for pulls opens after its counterpart. This is longer than a rank waits for a connection.
_OPENING_SECONDS, _NAP_SECONDS = 8.0, 0.1


class Link(msgspec.Struct, kw_only=True):
    """From one prefill rank to one decode rank. If a rank cannot list its links, it has one."""

    prefill: str
    prefill_rank: str
    decode: str | None = None
    decode_rank: str | None = None
    bytes_per_second: float | None = None
    latency_seconds: float | None = None
    slow: bool = False
    error: str | None = None
    # Both are None if prefill has no reuse.
    can_pull: bool | None = None
    pull_error: str | None = None

    def __str__(self) -> str:
        return self.prefill_rank + (f" → {self.decode_rank}" if self.decode_rank else "")


def measure_links(
    topologies: dict[str, Topology], token: str, seconds: float, announce: Callable[[str], None]
) -> list[Link]:
    """One link is timed at a time, so that the tests disturb neither each other nor the fleet."""
    links: list[Link] = []
    for url, topology in topologies.items():
        for rank in topology.ranks:
            announce(f"Timing the links of {rank.name}")
            links += _links_of(url, rank, token, seconds)
    mark_slow(links)
    return links


def mark_slow(links: list[Link]) -> None:
    speeds = [x.bytes_per_second for x in links if x.bytes_per_second is not None]
    latencies = [x.latency_seconds for x in links if x.latency_seconds is not None]
    if not speeds:
        return
    # With an even count the better half decides, so that one bad link of two stands out.
    least_speed = statistics.median_high(speeds) * _SLOW_SHARE
    most_latency = max(statistics.median_low(latencies) * _LATENCY_FACTOR, _LATENCY_FLOOR_SECONDS)
    for link in links:
        if link.bytes_per_second is not None and link.latency_seconds is not None:
            link.slow = link.bytes_per_second < least_speed or link.latency_seconds > most_latency


def check_links(links: list[Link]) -> Check:
    if not links:
        return skipped(NAME, "no prefill rank has a link to a decode rank")
    if broken := [f"{link}: {link.error}" for link in links if link.error]:
        return failed(NAME, _some_of(broken), "Read the logs of the ranks named.")
    if slow := [str(link) for link in links if link.slow]:
        detail = f"{len(slow)} of {len(links)} are much slower than the rest: {_some_of(slow)}"
        fix = "Check the adapters, cables and switch ports of those ranks, and their other traffic."
        return warned(NAME, detail, fix)
    return passed(NAME, f"{len(links)} timed, and none stands out")


def check_pulls(links: list[Link]) -> list[Check]:
    """It is only a warning, because prefill computes what it cannot pull."""
    if blocked := [f"{link}: {link.pull_error}" for link in links if link.pull_error]:
        fix = "Set SGL_DISAGG_REUSE on decode, and let prefill reach decode's control ports."
        return [warned(PULLS, f"prefill cannot pull back over {_some_of(blocked)}", fix)]
    if ready := sum(bool(link.can_pull) for link in links):
        return [passed(PULLS, f"prefill can pull back over {ready} of {len(links)} links")]
    return []


def _list_links(rank: RankRecord, token: str, seconds: float) -> tuple[m.Linked, ...]:
    deadline = time.monotonic() + min(seconds, _OPENING_SECONDS)
    while True:
        listed = _ask(rank, token, m.Measure(), m.Links, seconds).links
        if all(each.pulls != "opening" for each in listed) or time.monotonic() > deadline:
            return listed
        time.sleep(_NAP_SECONDS)


def _links_of(url: str, rank: RankRecord, token: str, seconds: float) -> Iterator[Link]:
    try:
        listed = _list_links(rank, token, seconds)
    except DisaggError as error:
        yield Link(prefill=url, prefill_rank=rank.name, error=str(error))
        return
    for each in sorted(listed, key=lambda each: (each.server, each.name)):
        link = Link(prefill=url, prefill_rank=rank.name, decode=each.server, decode_rank=each.name)
        if each.pulls != "off":
            link.can_pull = each.pulls == "ready"
            link.pull_error = None if link.can_pull else each.obstacle or "it is still connecting"
        try:
            speed = _ask(rank, token, m.Measure(each.epoch), m.Speed, seconds)
            link.bytes_per_second, link.latency_seconds = speed.size / speed.seconds, speed.latency
        except DisaggError as error:
            link.error = str(error)
        yield link


def _ask(rank: RankRecord, token: str, question: m.Measure, kind: type[M], seconds: float) -> M:
    try:
        return ask(rank, token, seconds, question, kind)
    except TimeoutError:
        raise DisaggError(f"no answer in {seconds:g} s") from None
    except (OSError, UnicodeError) as error:
        raise DisaggError(f"cannot connect: {error}") from None


def _some_of(texts: list[str]) -> str:
    more = f"; and {len(texts) - _LINKS_NAMED} more" if len(texts) > _LINKS_NAMED else ""
    return "; ".join(texts[:_LINKS_NAMED]) + more
