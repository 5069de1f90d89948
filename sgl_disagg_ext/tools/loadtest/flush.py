"""Empties the servers' prefix caches, but never that of a decode that a flush may deadlock.

That happens to a decode server with more than one pipeline stage, under SGLang's own backends.
"""

import msgspec
from rich.console import Console

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.http import fetch
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.tools.workload.workers import ask, servers_behind

_FLUSH_SECONDS = 30
# A plain server calls itself "null", and a router calls it "regular".
_NOT_DECODE = ("prefill", "null", "regular")


class _Flags(msgspec.Struct):
    """The fields of `/server_info` that decide whether a decode server is flushed."""

    pp_size: int = 1
    disaggregation_transfer_backend: str | None = None
    disaggregation_decode_enable_radix_cache: bool = False


async def choose_flushed(client: Client, console: Console) -> list[str]:
    """The URLs to flush. A router passes a flush on to all of its servers."""
    given = [server.url for server in client.servers]
    try:
        roles = {server.url: server.disaggregation_mode for server in client.servers}
        if client.has_gateway and not client.target.sides:
            roles = await servers_behind(client.session, given[0])
        decodes = [url for url, role in roles.items() if role not in _NOT_DECODE]
        flags = {url: await ask(client.session, f"{url}/server_info", _Flags) for url in decodes}
    except RequestFailed as error:
        raise DisaggError(
            "--flush-cache deadlocks a built-in backend's decode with --pp-size above 1, and "
            f"cannot tell whether there is one: {error}. Name the servers with --prefill and "
            "--decode, or leave it out: each step starts cold without it"
        ) from None
    pipelined = [
        url
        for url, own in flags.items()
        if own.pp_size > 1 and own.disaggregation_transfer_backend != BACKEND_NAME
    ]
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
