"""Asks a router which servers stand behind it."""

from typing import TypeVar

import aiohttp
import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.http import fetch
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.tools.workload.target import base_url

_Answer = TypeVar("_Answer")


class _Worker(msgspec.Struct):
    url: str
    worker_type: str = ""


class _Workers(msgspec.Struct):
    workers: list[_Worker]


async def servers_behind(session: aiohttp.ClientSession, router: str) -> dict[str, str | None]:
    """The role of each server, by its URL. Raises `RequestFailed` if the router names none."""
    url = f"{router}/workers"
    workers = (await ask(session, url, _Workers)).workers
    if not workers:
        raise RequestFailed(f"{url} lists no servers")
    try:
        # With --dp-aware, the router lists a server once for each rank, as URL@RANK.
        return {base_url(worker.url.partition("@")[0]): worker.worker_type for worker in workers}
    except DisaggError as error:
        raise RequestFailed(f"{url}: {error}") from None


async def ask(
    session: aiohttp.ClientSession, url: str, kind: type[_Answer], seconds: float = 30
) -> _Answer:
    try:
        return msgspec.json.decode(await fetch(session, url, seconds), type=kind)
    except (RequestFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestFailed(f"{url}: {error}") from None
