"""Empties the servers' prefix caches, but not that of a decode known to be pipelined.

SGLang deadlocks a decode server with more than one pipeline stage when it is told to flush.
"""

from typing import TypeVar

import aiohttp
import msgspec
from rich.console import Console

from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.http import fetch
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.tools.workload.target import base_url

_FLUSH_SECONDS = 30
_ASK_SECONDS = 30

_Answer = TypeVar("_Answer")


class _Flags(msgspec.Struct):
    """The fields of `/server_info` that decide whether a decode server is flushed."""

    pp_size: int = 1
    disaggregation_decode_enable_radix_cache: bool = False


class _Worker(msgspec.Struct):
    url: str
    worker_type: str = ""


class _Workers(msgspec.Struct):
    workers: list[_Worker]


async def choose_flushed(client: Client, console: Console) -> list[str]:
    """The URLs to flush. A router passes a flush on to all of its servers."""
    given = [server.url for server in client.servers]
    try:
        roles = {server.url: server.disaggregation_mode for server in client.servers}
        if None in roles.values():
            roles = await _servers_behind(client.session, given[0])
        decodes = [url for url, role in roles.items() if role == "decode"]
        flags = {url: await _ask(client.session, f"{url}/server_info", _Flags) for url in decodes}
    except RequestFailed as error:
        console.print(
            "--flush-cache deadlocks a decode server with --pp-size above 1, and cannot tell "
            f"whether there is one: {str(error)!r}. If there is, name the servers with --prefill "
            "and --decode.",
            soft_wrap=True,
        )
        return given
    pipelined = [url for url in decodes if flags[url].pp_size > 1]
    for url in pipelined:
        outcome = "It has no prefix cache, so the results do not change."
        if flags[url].disaggregation_decode_enable_radix_cache:
            outcome = "It keeps its prefix cache, so repeated prompts may transfer less."
        reason = f"--flush-cache leaves out {url!r}, because a flush deadlocks a pipelined decode."
        console.print(f"{reason} {outcome}", soft_wrap=True)
    return [url for url in roles if url not in pipelined] if pipelined else given


async def flush_caches(client: Client, urls: list[str], console: Console) -> bool:
    """A failure is reported, not raised: the steps before it still need their report."""
    for url in urls:
        try:
            # The server waits this long to become idle, which a flush needs.
            flush_url = f"{url}/flush_cache?timeout={_FLUSH_SECONDS}"
            await fetch(client.session, flush_url, _FLUSH_SECONDS + 5, "POST")
        except RequestFailed as error:
            console.print(f"--flush-cache failed on {url}: {str(error)!r}", soft_wrap=True)
            return False
    return True


async def _servers_behind(session: aiohttp.ClientSession, router: str) -> dict[str, str | None]:
    """The role of each server, by its URL."""
    listed = await _ask(session, f"{router}/workers", _Workers)
    # With --dp-aware, the router lists a server once for each rank, as URL@RANK.
    return {base_url(worker.url.partition("@")[0]): worker.worker_type for worker in listed.workers}


async def _ask(session: aiohttp.ClientSession, url: str, kind: type[_Answer]) -> _Answer:
    try:
        return msgspec.json.decode(await fetch(session, url, _ASK_SECONDS), type=kind)
    except (RequestFailed, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestFailed(f"{url}: {error}") from None
