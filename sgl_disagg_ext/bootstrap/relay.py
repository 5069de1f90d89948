"""Carries a recompute from a prefill's bootstrap service to one of that server's tokenizers.

With several tokenizer workers, those are other processes. So the way is a Unix socket without a
file, on which the first tokenizer listens. A call is a header line and a body, and its answer is
the reason for a refusal, or nothing.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

from sgl_disagg_ext.bootstrap.registry import Refusal
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.proofs import are_equal, prove

# It gets a recompute's name and its body. An empty body withdraws the recompute.
Handler = Callable[[str, bytes], None]

_SECONDS = 8.0


def _address(key: str) -> str:
    return f"\0sgl-disagg-{prove(key, 'relay address')}"


async def pass_on(key: str, name: str, body: bytes) -> None:
    async def call() -> bytes:
        stream.connect(_address(key))
        reader, writer = await asyncio.open_unix_connection(sock=stream)
        with contextlib.closing(writer):
            writer.write(f"{prove(key, 'relay', name)} {name}\n".encode() + body)
            writer.write_eof()
            return await reader.read()

    stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        refusal = await asyncio.wait_for(call(), _SECONDS)
    except asyncio.TimeoutError:
        # A long tokenization blocks that process. It will still find the call in its socket.
        return
    except OSError as error:
        stream.close()
        raise Refusal(503, f"this server's tokenizer cannot be reached: {error}") from None
    if refusal:
        raise Refusal(429, refusal.decode())


def listen(key: str, handle: Handler) -> "asyncio.Task[asyncio.Server] | None":
    """Returns None if another process of this server listens already."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            proof, name = (await reader.readline()).decode().split()
            if are_equal(proof, prove(key, "relay", name)):
                try:
                    handle(name, await reader.read())
                except DisaggError as error:
                    writer.write(str(error).encode())

    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address(key))
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    listener.listen(socket.SOMAXCONN)
    serve = asyncio.start_unix_server(answer, sock=listener, backlog=socket.SOMAXCONN)
    return asyncio.create_task(serve)
