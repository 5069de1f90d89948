"""Has each prefill rank time its links to decode ranks, and finds the links that stand out."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import zmq

from sgl_disagg_ext.addresses import is_ipv6, join_address
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import FROM_PREFILL_TO_DOCTOR, Channel, lone_frame
from sgl_disagg_ext.protocol.topology import RankRecord, Topology
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, skipped, warned

NAME = "Links"
# A link is slow if it has less than this share of the median speed, or far more latency.
_SLOW_SHARE = 1 / 3
_LATENCY_FACTOR, _LATENCY_FLOOR_SECONDS = 10, 0.005
_LINKS_NAMED = 4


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


def _links_of(url: str, rank: RankRecord, token: str, seconds: float) -> Iterator[Link]:
    try:
        listed = _ask(rank, m.Measure(token), m.Links, seconds).links
    except DisaggError as error:
        yield Link(prefill=url, prefill_rank=rank.name, error=str(error))
        return
    for each in sorted(listed, key=lambda each: (each.server, each.name)):
        link = Link(prefill=url, prefill_rank=rank.name, decode=each.server, decode_rank=each.name)
        try:
            speed = _ask(rank, m.Measure(token, each.epoch), m.Speed, seconds)
            link.bytes_per_second, link.latency_seconds = speed.size / speed.seconds, speed.latency
        except DisaggError as error:
            link.error = str(error)
        yield link


def _ask(rank: RankRecord, question: m.Measure, kind: type, seconds: float) -> Any:
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.setsockopt(zmq.LINGER, 0)
        dealer.setsockopt(zmq.IPV6, is_ipv6(rank.host))
        try:
            dealer.connect(f"tcp://{join_address(rank.host, rank.port)}")
            dealer.send(lone_frame(question), zmq.NOBLOCK)
        except zmq.ZMQError as error:
            raise DisaggError(f"cannot connect: {error}") from None
        if not dealer.poll(int(seconds * 1000)):
            raise DisaggError(f"no answer in {seconds:g} s")
        answer = next(iter(Channel(FROM_PREFILL_TO_DOCTOR).open(dealer.recv())), None)
    if isinstance(answer, kind):
        return answer
    raise DisaggError(answer.failure.detail if isinstance(answer, m.Refuse) else "a wrong answer")


def _some_of(texts: list[str]) -> str:
    more = f"; and {len(texts) - _LINKS_NAMED} more" if len(texts) > _LINKS_NAMED else ""
    return "; ".join(texts[:_LINKS_NAMED]) + more
