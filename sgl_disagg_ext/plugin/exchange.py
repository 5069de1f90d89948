"""Gives a request that fails before its first token an HTTP 5xx, which a router tries again.

SGLang's routes begin a stream with status 200, and some send events, before they know whether the
KV has arrived. So a stream's beginning is held back until the tokenizer has the first result.
"""

from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_STREAMS = ("text/event-stream", "application/x-ndjson")

_current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


class Exchange:
    """One HTTP request and its response."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._held: list[Message] = []
        self._has_result = self.has_begun = self.is_over = False
        self.failure: tuple[int, str] | None = None

    def note_result(self, status: int = 200, reason: str = "") -> None:
        """Only the first counts. An error below 500 is left to the route, as on one server."""
        if not self._has_result and status >= 500:
            self.failure = status, reason
        self._has_result = True

    async def hang_up(self) -> None:
        """Returns once the client has gone. Call it only after the body has been read."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def send(self, message: Message) -> None:
        if self.has_begun:
            await self._send(message)
            return
        self._held.append(message)
        if self._may_begin():
            self.has_begun = True
            while self._held:
                await self._send(self._held.pop(0))

    def _may_begin(self) -> bool:
        start, latest = self._held[0], self._held[-1]
        if self.failure is not None:
            return bool(start["status"] >= 500)
        is_stream = Headers(raw=start["headers"]).get("content-type", "").startswith(_STREAMS)
        has_ended = latest is not start and not latest.get("more_body")
        return self._has_result or has_ended or not is_stream


def current() -> Exchange | None:
    """A task that outlives a request still has that request's context."""
    exchange = _current.get()
    return None if exchange is None or exchange.is_over else exchange


async def serve(route: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    exchange = Exchange(receive, send)
    _current.set(exchange)
    try:
        await route(scope, receive, exchange.send)
    except Exception:
        if exchange.failure is None or exchange.has_begun:
            raise
    finally:
        exchange.is_over = True
    if exchange.failure is not None and not exchange.has_begun:
        status, reason = exchange.failure
        # Both OpenAI's and Anthropic's clients read this.
        body = {"type": "error", "error": {"type": "api_error", "message": reason, "code": status}}
        await JSONResponse(body, status)(scope, receive, send)
