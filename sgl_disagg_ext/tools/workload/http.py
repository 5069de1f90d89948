"""HTTP to SGLang servers. Every fault of a request becomes `RequestFailed`."""

import asyncio
import contextlib
import os
import resource
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import msgspec

from sgl_disagg_ext.bootstrap.drain import DYNAMO_PREFIX
from sgl_disagg_ext.tools.workload.openai_reply import OpenAiReplyReader
from sgl_disagg_ext.tools.workload.openai_request import GENERATE_PATH, endpoint_of
from sgl_disagg_ext.tools.workload.reply import Reply, RequestFailed, error_message, parse_reply

MAX_REPLY_BYTES = 64 * 2**20
# SGLang closes an idle connection after 5 s. Reusing one as it closes would fail a request.
_KEEP_ALIVE_SECONDS = 2


class NoAnswer(RequestFailed):
    """The server did not answer in time."""


class HttpError(RequestFailed):
    def __init__(self, status: int, payload: bytes) -> None:
        super().__init__(f"HTTP {status}: {error_message(payload)}", status)
        self.status = status


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    # A request to a pair holds two sockets, and the usual soft limit is 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def fetch(
    session: aiohttp.ClientSession,
    url: str,
    seconds: float,
    method: str = "GET",
    body: object = None,
) -> bytes:
    async with _exchange(session, method, url, seconds, json=msgspec.to_builtins(body)) as response:
        return await _read_body(response)


async def fetch_of_server(
    session: aiohttp.ClientSession, server: str, path: str, seconds: float, body: object = None
) -> bytes:
    """Asks an SGLang server, or a Dynamo worker, which has our routes under a prefix."""
    method = "GET" if body is None else "POST"
    try:
        return await fetch(session, server + path, seconds, method, body)
    except HttpError as error:
        if error.status == 404:
            with contextlib.suppress(HttpError):
                return await fetch(session, server + DYNAMO_PREFIX + path, seconds, method, body)
        raise


async def post_generate(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    on_reply: Callable[[Reply], None],
    headers: dict[str, str] | None = None,
) -> Reply:
    """The final reply. `on_reply` sees it too, and each stream event before it.

    A body with `messages` or a `prompt` goes to the chat or the completions endpoint.
    """
    last = None
    path = endpoint_of(body)
    parse = parse_reply if path == GENERATE_PATH else OpenAiReplyReader().read
    encoded = msgspec.json.encode(body)
    headers = {"Content-Type": "application/json", **(headers or {})}
    if "rid" in body:
        headers["X-Request-Id"] = body["rid"]  # Routers log this, and the servers log the field.
    async with _exchange(
        session, "POST", url + path, None, data=encoded, headers=headers
    ) as response:
        async for payload in _payloads(response, body.get("stream", False)):
            last = parse(payload)
            on_reply(last)
    if last is None or last.meta_info.finish_reason is None:
        raise RequestFailed("the reply ended before the request finished")
    return last


@contextlib.asynccontextmanager
async def _exchange(
    session: aiohttp.ClientSession, method: str, url: str, seconds: float | None, **content: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with session.request(
            method,
            url,
            timeout=aiohttp.ClientTimeout(total=seconds),
            allow_redirects=False,
            **content,
        ) as response:
            if response.status not in (200, 202):
                raise HttpError(response.status, await _read_body(response))
            yield response
    except asyncio.TimeoutError:
        raise NoAnswer(f"no answer in {seconds:g} s" if seconds else "no answer") from None
    except aiohttp.ClientConnectorError as error:
        plain = not isinstance(error, aiohttp.ClientSSLError) and (error.errno or 0) > 0
        reason = os.strerror(error.errno or 0) if plain else error.os_error
        raise RequestFailed(f"cannot connect: {reason}", "no_connection") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        raise RequestFailed(f"connection lost: {type(error).__name__}") from None


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        _check_size(body)
    return bytes(body)


async def _payloads(response: aiohttp.ClientResponse, stream: bool) -> AsyncIterator[bytes]:
    # A router may relabel a whole reply, so the content type alone does not tell.
    if not stream or response.content_type == "application/json":
        yield await _read_body(response)
        return
    # aiohttp's own line reader refuses long lines, and each event repeats the output so far.
    pending = b""
    async for chunk in response.content.iter_any():
        *lines, pending = (pending + chunk).split(b"\n")
        _check_size(pending)
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield payload


def _check_size(buffer: bytes | bytearray) -> None:
    if len(buffer) > MAX_REPLY_BYTES:
        raise RequestFailed(f"a reply is larger than {MAX_REPLY_BYTES // 2**20} MiB")
