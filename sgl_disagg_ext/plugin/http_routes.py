"""What we add to SGLang's HTTP server, and what we put in front of its routes."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from sglang.srt.runtime_context import get_serving
from starlette.types import ASGIApp, Receive, Scope, Send

from sgl_disagg_ext.addresses import is_loopback, plain_host
from sgl_disagg_ext.bootstrap.drain import DRAIN_PATH, ROUTING_HEALTH_PATH, DrainOrder
from sgl_disagg_ext.plugin import draining, exchange, health
from sgl_disagg_ext.plugin.release import release

_HEALTH_PATHS = ("/health", "/health_generate", "/ready", ROUTING_HEALTH_PATH)


def extend(original: Callable[..., Any], tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    # An embedded engine, such as Dynamo's, has no HTTP server of SGLang's.
    if (server := sys.modules.get("sglang.srt.entrypoints.http_server")) is not None:
        _add_routes(server, tokenizer)
        for route in server.app.routes:
            if getattr(route, "path", "") in _HEALTH_PATHS:
                route.app = partial(_fail_if_unfit, route.app)
            elif "POST" in (getattr(route, "methods", None) or ()):
                route.app = partial(exchange.serve, route.app)
    return original(tokenizer, *args, **kwargs)


def _add_routes(server: Any, tokenizer: Any) -> None:
    async def routing_health(request: Request) -> Any:
        """Only SGLang's own check can say that a server has started, or has recovered."""
        is_up = tokenizer.server_status.name == "Up" and not tokenizer.gracefully_exit
        return Response() if is_up else await server.health_generate(request)

    async def drain(request: Request) -> Response:
        serving, caller = get_serving(), plain_host(request.client.host if request.client else "")
        is_local = is_loopback(caller) or caller == plain_host(request.scope["server"][0])
        if not (serving.api_key or serving.admin_api_key or is_local):
            raise HTTPException(403, "a server without a key can be drained only from its own host")
        try:
            order = msgspec.json.decode(await request.body(), type=DrainOrder)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise HTTPException(400, str(error)) from None
        status = msgspec.json.encode(draining.obey(tokenizer, order))
        return Response(status, media_type="application/json")

    server.app.get(ROUTING_HEALTH_PATH, response_model=None)(routing_health)
    server.app.post(DRAIN_PATH)(drain)
    release().ask_for_admin_key(DRAIN_PATH, drain)
    # Each router asks every second.
    logging.getLogger("uvicorn.access").addFilter(
        lambda record: ROUTING_HEALTH_PATH not in (record.args or ())
    )


async def _fail_if_unfit(route: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    reason = health.complaint() if draining.state() == "serving" else "the server is draining"
    if reason is not None:
        raise HTTPException(503, reason)
    await route(scope, receive, send)
