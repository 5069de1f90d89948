"""Asks each server what it holds, and whether its scheduler still runs."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import aiohttp
import msgspec

from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.http import HttpError, NoAnswer, fetch_of_server
from sgl_disagg_ext.tools.workload.reply import RequestFailed

PROBE_SECONDS = 5.0

# Our name for each queue, and the field of `/v1/loads` that counts it.
_SIDE_QUEUES = {
    "prefill": {
        "bootstrap": "prefill_bootstrap_queue_reqs",
        "transfer": "prefill_inflight_queue_reqs",
    },
    "decode": {
        "prealloc": "decode_prealloc_queue_reqs",
        "transfer": "decode_transfer_queue_reqs",
        "retracted": "decode_retracted_queue_reqs",
    },
}


class ServerReport(msgspec.Struct):
    role: str
    url: str
    state: Literal["answers", "no_answer", "scheduler_stuck", "no_report"]
    detail: str = ""
    queues: dict[str, int] = {}

    def __str__(self) -> str:
        queues = ", ".join(f"{name} {count}" for name, count in self.queues.items())
        return "; ".join(filter(None, (self.detail, queues)))


class _RankLoad(msgspec.Struct):
    timestamp: float = 0.0
    num_running_reqs: int = 0
    num_unreceived_reqs: int = 0
    queues: dict[str, int] = {}
    disaggregation: dict[str, float | str] = {}


class _Loads(msgspec.Struct):
    loads: list[_RankLoad]


async def probe_servers(client: Client) -> list[ServerReport]:
    servers = client.target.sides or [("server", str(client.target.url))]
    return list(await asyncio.gather(*(_probe(client.session, *server) for server in servers)))


async def _probe(session: aiohttp.ClientSession, role: str, url: str) -> ServerReport:
    try:
        ranks = await _read_loads(session, url)
        stuck = await _scheduler_is_stuck(session, url, ranks)
    except (HttpError, msgspec.DecodeError, UnicodeDecodeError):
        return ServerReport(role, url, "no_report", "answers, but does not report its queues")
    except RequestFailed as error:
        return ServerReport(role, url, "no_answer", str(error))
    queues = _count(ranks, [role])
    if stuck:
        detail = "its scheduler does not answer, and these counts are its last"
        return ServerReport(role, url, "scheduler_stuck", detail, dict(queues))
    return ServerReport(role, url, "answers", queues=dict(queues))


async def read_queues(session: aiohttp.ClientSession, url: str) -> Counter[str]:
    """Of a server in either role."""
    return _count(await _read_loads(session, url), _SIDE_QUEUES)


def _count(ranks: list[_RankLoad], roles: Iterable[str]) -> Counter[str]:
    queues: Counter[str] = Counter()
    for rank in ranks:
        for name, field in (each for x in roles for each in _SIDE_QUEUES.get(x, {}).items()):
            queues[name] += int(rank.disaggregation.get(field, 0))
        queues["waiting"] += rank.queues.get("waiting", 0) + rank.num_unreceived_reqs
        queues["running"] += rank.num_running_reqs
    return queues


async def _read_loads(session: aiohttp.ClientSession, url: str) -> list[_RankLoad]:
    payload = await fetch_of_server(session, url, "/v1/loads", PROBE_SECONDS)
    return msgspec.json.decode(payload, type=_Loads).loads


async def _scheduler_is_stuck(
    session: aiohttp.ClientSession, url: str, before: list[_RankLoad]
) -> bool:
    """`/v1/loads` is read from shared memory, so it answers for a frozen scheduler too.

    `/server_info` waits for every scheduler. If it hangs while some rank publishes nothing
    new, that rank has stopped.
    """
    try:
        await fetch_of_server(session, url, "/server_info", PROBE_SECONDS)
    except NoAnswer:
        after = await _read_loads(session, url)
        return any(old.timestamp == new.timestamp for old, new in zip(before, after, strict=False))
    return False
