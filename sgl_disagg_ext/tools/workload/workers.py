"""Asks a router which servers stand behind it."""

from typing import TypeVar

import aiohttp
import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.http import fetch
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.tools.workload.target import base_url

_Answer = TypeVar("_Answer")


class Worker(msgspec.Struct):
    url: str
    worker_type: str = ""
    id: str = ""
    is_healthy: bool = True
    status: str = ""

    @property
    def server_url(self) -> str:
        """With --dp-aware, the router lists a server once for each rank, as URL@RANK."""
        return self.url.partition("@")[0]


class _Workers(msgspec.Struct):
    workers: list[Worker]


async def workers_of(session: aiohttp.ClientSession, router: str) -> list[Worker]:
    return (await ask(session, f"{router}/workers", _Workers)).workers


async def servers_behind(session: aiohttp.ClientSession, router: str) -> dict[str, str | None]:
    """The role of each server, by its URL. Raises `RequestFailed` if the router names none."""
    url, workers = f"{router}/workers", await workers_of(session, router)
    if not workers:
        raise RequestFailed(f"{url} lists no servers")
    try:
        return {base_url(worker.server_url): worker.worker_type for worker in workers}
    except DisaggError as error:
        raise RequestFailed(f"{url}: {error}") from None


async def ask(
    session: aiohttp.ClientSession, url: str, kind: type[_Answer], seconds: float = 30
) -> _Answer:
    try:
        return msgspec.json.decode(await fetch(session, url, seconds), type=kind)
    except (RequestFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestFailed(f"{url}: {error}") from None
